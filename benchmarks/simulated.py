"""In the simulator, on every picture: the schedulers against the ceiling, top speed, and a weak newcomer."""

import itertools
import time
from pathlib import Path

import numpy as np
from harness import BOARDS, EXITS_OFF, FLEETS, MODEL_MS, RATES, SHARED, Bench, points

from edgenet.bundle.inputs import InputSet
from edgenet.bundle.manifest import open_bundle
from edgenet.lab.recording import Recording

MAX_LOSS = 0.02


class Ceiling:
    """The bundle's frontier, which was chosen on validation pictures, as it turns out on these."""

    def __init__(self, bench: Bench) -> None:
        bundle = open_bundle(bench.bundle)
        labels, recording = bundle.manifest.labels, Recording(bundle)
        inputs = InputSet(Path(bench.pictures), labels)
        self.stage_ms = recording.timings().slowed(MODEL_MS).stage_ms
        records = recording.records(inputs, inputs.names)
        confidence = np.array([[one.confidence for one in record.exact] for record in records.values()])
        right = np.array([[labels[one.label] == inputs.truth(name) for one in records[name].exact] for name in records])
        self._points = []
        for point in bundle.manifest.frontier:
            taken = (confidence > [*point.thresholds, -1]).argmax(axis=1)
            self._points.append((np.cumsum(self.stage_ms)[taken].mean(), right[np.arange(len(taken)), taken].mean()))

    def at(self, devices: int, rate: float, shared: bool) -> float:
        """What exceeds the compute is dropped. Codecs, links and bursts cost nothing."""
        most = np.inf if shared else 1000 / self.stage_ms[0]
        return max(accuracy * min(1, most / rate, devices * 1000 / ms / rate) for ms, accuracy in self._points)


def on_time(bench: Bench) -> None:
    ceiling, rows = Ceiling(bench), []
    bench.say(f"Emulated stages, ms: {', '.join(f'{ms:.1f}' for ms in ceiling.stage_ms)}.")
    for (devices, fleet), rate in itertools.product(FLEETS.items(), RATES):
        ways = (["policy.scheduler=queue", "policy.codec=bottleneck"], [], [SHARED])
        queue, kept, shared = (bench.run(fleet, [*BOARDS, *way], rate=rate).on_time_accuracy for way in ways)
        figures = (queue, kept, ceiling.at(devices, rate, False), shared, ceiling.at(devices, rate, True))
        rows.append((devices, rate, *map(points, figures)))
    header = ("Devices", "Inputs/s", "`queue`", "`deadline`", "Ceiling", "Inputs shared", "Ceiling")
    bench.table("On-time accuracy, simulated", header, rows)


def top_speed(bench: Bench) -> None:
    """At the cheapest thresholds that lose at most two points on the validation pictures."""
    frontier = open_bundle(bench.bundle).manifest.frontier
    point = next(one for one in frontier if one.accuracy >= frontier[-1].accuracy - MAX_LOSS)
    fixed = [*BOARDS, "policy.adapt=none", f"policy.threshold={list(point.thresholds)}"]
    rows, whole = [], bench.run("single", [*BOARDS, *EXITS_OFF])
    for name, settings in (("Shared", [*fixed, SHARED]), ("Not shared", fixed)):
        run, real = bench.run("mesh3", settings), bench.run("mesh3", settings, real=True, count=1000)
        ratios = (f"{one.throughput_per_s / whole.throughput_per_s:.2f}" for one in (run, real))
        rows.append((name, *ratios, points(whole.accuracy - run.accuracy)))
    header = ("Inputs", "Throughput, simulated", "Real processes", "Points lost")
    bench.table("Three emulated boards with exits, over one without", header, rows)


def newcomers(bench: Bench) -> None:
    kinds = {
        "Alike": f"model_ms={MODEL_MS}",
        "10 times slower": f"model_ms={10 * MODEL_MS}",
        "On 1 Mbit/s": "link_mbit=1",
    }
    rows = []
    for (devices, rate), way in itertools.product(((1, 20), (3, 20), (3, 50), (3, 100)), ([], [SHARED])):
        before, *afters = (
            bench.run(FLEETS[devices], [*BOARDS, *way, *added], rate=rate).on_time_accuracy
            for added in ([], *(["nodes.pi.role=worker", f"nodes.pi.emulate.{kind}"] for kind in kinds.values()))
        )
        rows.append((devices, rate, "yes" if way else "no", *(f"{100 * (after - before):+.1f}" for after in afters)))
    bench.table("Points from one more device, simulated", ("Devices", "Inputs/s", "Shared", *kinds), rows)


def measure(bench: Bench) -> None:
    on_time(bench)
    top_speed(bench)
    newcomers(bench)
    started, summary = time.perf_counter(), bench.run("mesh5", [*BOARDS, SHARED], rate=20)
    speed = summary.duration_s / (time.perf_counter() - started)
    bench.say(f"Five nodes at 20 inputs/s simulate at {speed:.0f} times real time.")
