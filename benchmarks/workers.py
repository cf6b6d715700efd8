"""The peers' worker: the whole model on one emulated board, with edgenet's own runtime, stages and slowdown.

Run by itself, it serves an MQTT shared subscription: python workers.py BUNDLE PORT exits|whole
"""

import queue
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence

from harness import MODEL_MS, ON_TIME_MS
from paho.mqtt import client as mqtt

from edgenet.bundle.manifest import Bundle, open_bundle
from edgenet.engine.sessions import Processor
from edgenet.engine.stages import Engine
from edgenet.engine.timings import recorded_timings
from edgenet.lab.feed import Schedule
from edgenet.wire.experiments import Feed

SECONDS = 12


class Worker:
    def __init__(self, folder: str, exits: bool) -> None:
        bundle = open_bundle(folder)
        self._engine, self._labels = Engine(bundle, Processor(["cpu"], threads=1)), bundle.manifest.labels
        self._stage_ms = recorded_timings(bundle).slowed(MODEL_MS).stage_ms
        self._thresholds = [threshold if exits else 1.0 for threshold in bundle.manifest.thresholds]
        self._free_s = 0.0

    def answer(self, picture: bytes) -> str:
        # As in an agent, a sleep that ends late does not slow the board.
        started_s = self._free_s if time.perf_counter() - self._free_s < 0.002 else time.perf_counter()
        _, verdict = self._engine.infer(self._engine.prepare(picture), self._thresholds)
        self._free_s = started_s + sum(self._stage_ms[: verdict.exit + 1]) / 1000
        time.sleep(max(0.0, self._free_s - time.perf_counter()))
        return self._labels[verdict.label]


def queue_limit(bundle: Bundle, exits: bool) -> int:
    """So many may wait at a board that the last is still on time, with a margin for a run of hard pictures."""
    manifest = bundle.manifest
    share = next((one.compute for one in manifest.frontier if one.thresholds == manifest.thresholds), 0.5)
    return int((ON_TIME_MS - MODEL_MS) / (MODEL_MS * (min(1, 1.5 * share) if exits else 1)))


def schedule_of(folder: str, pictures: str, rate: float) -> Schedule:
    feed = Feed(inputs=pictures, rate=rate, count=int(rate * SECONDS))
    return Schedule(feed, open_bundle(folder).manifest.labels, ["cam1"])


def play(schedule: Schedule, send: Callable[[int, bytes], None], replies: "dict[int, tuple[str, float]]") -> float:
    """The on-time accuracy. `send` sees to it that `replies` gets each answer's label and time."""
    arrivals, start_s = list(schedule), time.perf_counter() + 0.1
    replies.clear()
    for number, arrival in enumerate(arrivals):
        picture = schedule.inputs.read(arrival.name)
        time.sleep(max(0.0, start_s + arrival.time_s - time.perf_counter()))
        send(number, picture)
    time.sleep(3 * ON_TIME_MS / 1000)
    return sum(
        label == schedule.inputs.truth(arrivals[number].name)
        and 1000 * (at_s - start_s - arrivals[number].time_s) <= ON_TIME_MS
        for number, (label, at_s) in replies.items()
    ) / len(arrivals)


def connected(port: int, topic: str, on_message: Callable[[str, bytes], None]) -> mqtt.Client:
    client, subscribed = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2), threading.Event()
    client.on_message = lambda _, __, message: on_message(message.topic.rpartition("/")[2], message.payload)
    client.on_subscribe = lambda *_: subscribed.set()
    client.connect("127.0.0.1", port)
    client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client.subscribe(topic)
    client.loop_start()
    subscribed.wait(10)
    return client


def serve(words: Sequence[str]) -> None:
    folder, port, exits = words[0], int(words[1]), words[2] == "exits"
    worker, limit, waiting = Worker(folder, exits), queue_limit(open_bundle(folder), exits), queue.SimpleQueue()
    client = connected(port, "$share/boards/picture/+", lambda *job: waiting.qsize() < limit and waiting.put(job))
    print("ready", flush=True)
    while True:
        number, picture = waiting.get()
        client.publish(f"label/{number}", worker.answer(picture))


if __name__ == "__main__":
    serve(sys.argv[1:])
