"""The peers' worker: the whole model on one emulated board, with edgenet's own runtime, stages and slowdown.

Run by itself, it serves an MQTT shared subscription: python workers.py BUNDLE PORT
"""

import queue
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence

from harness import MODEL_MS, ON_TIME_MS
from msgspec import msgpack
from paho.mqtt import client as mqtt
from replicas import plain_share

from edgenet.bundle.manifest import open_bundle
from edgenet.fabric.topology.schema import Emulate
from edgenet.fabric.wire.experiments import Feed
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.stages import Engine
from edgenet.model.engine.timings import recorded_timings
from edgenet.research.lab.feeds.schedule import Schedule

SECONDS, REPLICAS = 12, 3
# A rate, a seed, and the thresholds; None for the network with no exits.
Case = tuple[int, int, Sequence[float] | None]


class Worker:
    def __init__(self, folder: str) -> None:
        bundle = open_bundle(folder)
        self._engine, self._labels = Engine(bundle, Processor(["cpu"], threads=1)), bundle.manifest.labels
        self._stage_ms = recorded_timings(bundle).emulated(Emulate(model_ms=MODEL_MS)).stage_ms
        self._plain_ms = MODEL_MS * plain_share(bundle.manifest.about)
        self._free_s = 0.0

    def answer(self, job: bytes) -> str:
        """Skips a picture that might be late, so that no time goes into an answer that would not count."""
        picture, thresholds, sent_s = msgpack.decode(job)
        began_s = time.perf_counter()
        if 1000 * (began_s - sent_s) + MODEL_MS + 20 > ON_TIME_MS:
            return ""
        tensors = self._engine.prepare(picture)
        decode_s = time.perf_counter() - began_s
        _, verdict = self._engine.infer(tensors, thresholds or [1.0] * (len(self._stage_ms) - 1))
        work_ms = sum(self._stage_ms[: verdict.exit + 1]) if thresholds else self._plain_ms
        # As in an agent, a sleep that ends late does not slow the board.
        self._free_s = (self._free_s if began_s - self._free_s < 0.002 else began_s) + decode_s + work_ms / 1000
        time.sleep(max(0.0, self._free_s - time.perf_counter()))
        return self._labels[verdict.label]


def schedule_of(folder: str, pictures: str, rate: float, seed: int) -> Schedule:
    feed = Feed(inputs=pictures, rate=rate, count=int(rate * SECONDS), seed=seed)
    return Schedule(feed, open_bundle(folder).manifest, ["cam1"])


def play(
    schedule: Schedule,
    thresholds: Sequence[float] | None,
    send: Callable[[int, bytes], None],
    replies: "dict[int, tuple[str, float]]",
) -> float:
    """The on-time accuracy. `send` sees to it that `replies` gets each answer's label and time."""
    arrivals, start_s = list(schedule), time.perf_counter() + 0.1
    replies.clear()
    for number, arrival in enumerate(arrivals):
        picture = schedule.inputs.read(arrival.name)
        time.sleep(max(0.0, start_s + arrival.time_s - time.perf_counter()))
        # The clock is the machine's, so every worker can read this time.
        send(number, msgpack.encode((picture, thresholds, start_s + arrival.time_s)))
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
    worker, port, waiting = Worker(words[0]), int(words[1]), queue.SimpleQueue()
    client = connected(port, "$share/boards/picture/+", lambda *job: waiting.put(job))
    print("ready", flush=True)
    while True:
        number, job = waiting.get()
        client.publish(f"label/{number}", worker.answer(job))


if __name__ == "__main__":
    serve(sys.argv[1:])
