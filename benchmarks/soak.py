"""Memory at three times capacity, with a subscriber that never reads."""

import socket
import time
from collections.abc import Mapping

import psutil
from harness import EDGENET, EXITS_OFF, SHARED, Bench, as_options, running
from paho.mqtt import client as mqtt

from edgenet.fabric.transport.brokers.local import LocalBroker

NODES, MODEL_MS = ("cam1", "nano2", "nano3"), 100
SHOWN = (3, 10, 20, 30)
RATE = 3 * len(NODES) * 1000 / MODEL_MS


def watch(bench: Bench, processes: Mapping[str, psutil.Process]) -> None:
    """Reads each one's memory every minute. A host takes back idle pages of files, which could hide a leak."""
    sizes = []
    for _ in range(SHOWN[-1]):
        time.sleep(60)
        sizes.append([process.memory_info() for process in processes.values()])
        if not all(one.rss for one in sizes[-1]):
            raise SystemExit("A process has ended.")
    rows = []
    for name, own in zip(processes, zip(*sizes, strict=True), strict=True):
        anonymous = [own[minute - 1].rss - own[minute - 1].shared for minute in SHOWN]
        rows.append((name, *(f"{size / 1e6:.1f}" for size in (max(one.rss for one in own), *anonymous))))
    header = ("Memory, MB", "Most resident", f"Anonymous, minute {SHOWN[0]}", *(f"Minute {one}" for one in SHOWN[1:]))
    bench.table("Soak", header, rows)


def measure(bench: Bench) -> None:
    with LocalBroker("mosquitto") as broker:
        (mosquitto,) = [child for child in psutil.Process().children(recursive=True) if child.name() == "mosquitto"]
        stalled = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        stalled.connect(broker.address.host, broker.address.port, keepalive=0)
        stalled.socket().setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.subscribe("#")
        where = as_options([f"brokers={broker.address}"])
        options = [*where, *as_options([f"emulate.model_ms={MODEL_MS}", SHARED, *EXITS_OFF])]
        commands = [[*EDGENET, "agent", "mesh3", "--node", node, *options] for node in NODES]
        with running(*commands, [*EDGENET, "replay", "mesh3", *where, "--rate", RATE, "--count", 10**9]) as started:
            agents = {f"`{node}`": psutil.Process(one.pid) for node, one in zip(NODES, started, strict=False)}
            watch(bench, agents | {"Mosquitto": mosquitto})
            if started[-1].poll() is not None:
                raise SystemExit("The replay ended early.")
