"""Memory at three times capacity, with a subscriber that never reads: python benchmarks/soak.py [MINUTES]"""

import socket
import sys
import time

import psutil
from harness import EDGENET, EXITS_OFF, SHARED, as_options, running
from paho.mqtt import client as mqtt

from edgenet.transport.brokers.local import LocalBroker

NODES, MODEL_MS = ("cam1", "nano2", "nano3"), 100
RATE = 3 * len(NODES) * 1000 / MODEL_MS


def main(minutes: float = 30) -> None:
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
            processes = [*(psutil.Process(one.pid) for one in started[:-1]), mosquitto]
            print("Minute", *NODES, "Mosquitto", "(resident MB)", sep="\t")
            for tenth in range(1, 11):
                time.sleep(6 * minutes)
                if any(one.poll() is not None for one in started):
                    raise SystemExit("A process has ended.")
                sizes = (f"{process.memory_info().rss / 1e6:.1f}" for process in processes)
                print(f"{tenth * minutes / 10:g}", *sizes, sep="\t", flush=True)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
