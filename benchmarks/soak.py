"""Memory at three times capacity, with a subscriber that never reads."""

import socket
import time
from collections.abc import Mapping

import psutil
from harness import EDGENET, EXITS_OFF, SHARED, Bench, as_options, running
from paho.mqtt import client as mqtt

from edgenet.transport.brokers.local import LocalBroker

NODES, MODEL_MS = ("cam1", "nano2", "nano3"), 100
MINUTES, SETTLED = 30, 3
RATE = 3 * len(NODES) * 1000 / MODEL_MS


def watch(bench: Bench, processes: Mapping[str, psutil.Process]) -> None:
    """Reads each one's memory every minute."""
    sizes = []
    for _ in range(MINUTES):
        time.sleep(60)
        sizes.append([process.memory_info().rss / 1e6 for process in processes.values()])
        if not all(sizes[-1]):
            raise SystemExit("A process has ended.")
    rows = [
        (name, *(f"{mb:.1f}" for mb in (own[SETTLED - 1], own[-1], max(own))))
        for name, own in zip(processes, zip(*sizes, strict=True), strict=True)
    ]
    bench.table("Soak", ("Resident memory, MB", f"Minute {SETTLED}", f"Minute {MINUTES}", "Most"), rows)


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
