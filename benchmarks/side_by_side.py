"""Real processes on three emulated boards: edgenet, Ray Serve, and workers on an MQTT shared subscription.

The other two get the fixed thresholds that score best on each trace in `replicas.py`, or no exits at all.
"""

import itertools
import json
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from harness import BOARDS, HERE, MODEL_MS, REAL_SEEDS, SHARED, Bench, on_ray, running, with_interval
from replicas import Replicas
from workers import REPLICAS, SECONDS, Case, connected, play, schedule_of

from edgenet.fabric.transport.brokers.local import LocalBroker

# At lower rates, every contender answers nearly all that the model can.
RATES = (50, 100)


def shared_subscription(bench: Bench, cases: Sequence[Case]) -> Iterator[float]:
    replies: dict[int, tuple[str, float]] = {}

    def on_label(number: str, label: bytes) -> None:
        replies[int(number)] = (label.decode(), time.perf_counter())

    with LocalBroker("mosquitto") as broker:
        port = broker.address.port
        with running(*[[sys.executable, HERE / "workers.py", bench.bundle, port]] * REPLICAS) as workers:
            for worker in workers:
                worker.stdout.readline()
            client = connected(port, "label/+", on_label)
            for rate, seed, thresholds in cases:
                schedule = schedule_of(bench.bundle, bench.pictures, rate, seed)
                yield play(schedule, thresholds, lambda n, job: client.publish(f"picture/{n}", job), replies)
            client.disconnect()


def measure(bench: Bench) -> None:
    scores: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    ways = {
        "edgenet, not shared": ([], True),
        "edgenet, shared": ([SHARED], True),
        "Shared, simulated": ([SHARED], False),
    }
    tuned, in_turn, plain = [], [], []
    for rate, seed in itertools.product(RATES, REAL_SEEDS):
        feed = {"rate": rate, "count": rate * SECONDS, "seed": seed}
        for name, (settings, real) in ways.items():
            scores[name][rate].append(bench.run("mesh3", [*BOARDS, *settings], real, **feed).on_time_accuracy)
        replicas = Replicas(bench, [MODEL_MS] * REPLICAS, **feed)
        tuned.append((rate, seed, replicas.best_for_all()))
        in_turn.append((rate, seed, replicas.best_for_all(in_turn=True)))
        plain.append((rate, seed, None))
    peers = {
        "Ray Serve, tuned exits": lambda: on_ray("on_time", bench.bundle, bench.pictures, json.dumps(tuned)),
        "MQTT workers, tuned exits": lambda: shared_subscription(bench, in_turn),
        "MQTT workers, plain int8": lambda: shared_subscription(bench, plain),
    }
    for name, run in peers.items():
        for (rate, *_), share in zip(tuned, run(), strict=True):
            scores[name][rate].append(share)
    rows = [(rate, *(with_interval(column[rate]) for column in scores.values())) for rate in RATES]
    bench.table("Right and on time, real processes on three emulated boards", ("Inputs/s", *scores), rows)
    for rate in RATES:
        best = max(peers, key=lambda name, at=rate: sum(scores[name][at]))
        ours, theirs = (with_interval(scores[name][rate]) for name in ("edgenet, shared", best))
        bench.headline(f"Right and on time, %: three emulated boards at a steady {rate}/s", ours, best, theirs)
    series = {name: [(rate, 100 * sum(each) / len(each)) for rate, each in one.items()] for name, one in scores.items()}
    bench.plot("side-by-side", series, "Inputs a second, on three emulated boards", "Right on time, %")
