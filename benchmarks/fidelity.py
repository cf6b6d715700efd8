"""The simulator against real processes on emulated boards, and its speed.

It uses the demo model, whose real stages are quick enough for five agents to share two cores.
"""

import time
from statistics import fmean

from harness import BOARDS, SHARED, Bench

SECONDS, SEEDS = 20, range(2)
FAILS = "nodes.nano2.emulate.changes=[{at_s=6, online=false}, {at_s=13, online=true}]"
SLOWS = "emulate.changes=[{at_s=6, slowdown=1.5, link_mbit=10}]"
JITTER = ["emulate.stage_jitter=0.2", "emulate.link_jitter_ms=5"]
ROWS = {
    "One board, 50/s": ("single", 50, BOARDS),
    "Three, 40/s": ("mesh3", 40, BOARDS),
    "Three, shared, 100/s": ("mesh3", 100, [*BOARDS, SHARED]),
    "Five, shared, 20/s": ("mesh5", 20, [*BOARDS, SHARED]),
    "`thesis-b`, 50/s": ("thesis-b", 50, ["policy.on_time_ms=60000"]),
    "Three, shared, 80/s; one fails for 7 s": ("mesh3", 80, [*BOARDS, SHARED, FAILS]),
    "Three, shared, 60/s; jitter, and all throttle": ("mesh3", 60, [*BOARDS, SHARED, SLOWS, *JITTER]),
}


def speed(bench: Bench, settings: list[str]) -> float:
    """Simulated time over real time, with the model's answers already recorded."""
    started = time.perf_counter()
    summary = bench.run("mesh5", settings, rate=20, count=2000)
    return summary.duration_s / (time.perf_counter() - started)


def measure(bench: Bench) -> None:
    bench, rows = Bench(report=bench.report), []
    for title, (fleet, rate, settings) in ROWS.items():
        kinds = [
            [bench.run(fleet, settings, real, rate=rate, count=rate * SECONDS, seed=seed) for seed in SEEDS]
            for real in (False, True)
        ]
        rates = [fmean(one.throughput_per_s for one in runs) for runs in kinds]
        scores = [100 * fmean(one.on_time_accuracy for one in runs) for runs in kinds]
        rows.append((title, *(f"{one:.1f}" for one in (*rates, *scores))))
    header = ("", "Answers a second: simulated", "Real", "Right on time: simulated", "Real")
    bench.table("The simulator against real processes", header, rows)
    rounds = [{"Inputs shared": speed(bench, [*BOARDS, SHARED]), "Not shared": speed(bench, BOARDS)} for _ in range(5)]
    bench.medians("Simulated time over real time", rounds)
