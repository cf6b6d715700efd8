"""Simulates the experiments of Colocrese (2023), appendix B, as tables and plots. docs/thesis.md has the method.

python benchmarks/thesis.py BUNDLE [BUNDLE] PICTURES [--count N] [--runs N] [--out DIR]

A bundle of four stages is set beside its ResNet-50 (tables B.IV to B.VI), and one of six beside its MobileNetV2.
"""

import argparse
import itertools
import random
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import thesis_tables as published
from harness import Bench
from thesis_tables import MOBILENET, RESNET, THRESHOLDS, Table

from edgenet.bundle.manifest import open_bundle
from edgenet.formats import plots
from edgenet.formats.tables import csv_text
from edgenet.research.lab.reports.intervals import half_width
from edgenet.research.lab.reports.summary import Summary

COUNT, RUNS = 3000, 2
# The thesis caps its queues only under Poisson arrivals.
UNCAPPED = [f"policy.queue.{queue}_queue_size=10000" for queue in ("input", "output")] + ["policy.give_up_s=3600"]
Cells = Mapping[tuple[str, float], list[Summary]]


@dataclass(frozen=True)
class Run:
    bench: Bench
    fleet: str
    settings: Sequence[str]
    count: int
    seed: int
    # The fixed part of the gap between inputs, and the mean of its random part. With neither, the source sets a pace.
    fixed_ms: float = 0.0
    random_ms: float = 0.0

    def __call__(self) -> Summary:
        name, alone = ("thesis-b", ["policy.scheduler=local"]) if self.fleet == "one" else (f"thesis-{self.fleet}", [])
        with tempfile.NamedTemporaryFile("w", suffix=".csv") as trace:
            chance = random.Random(self.seed)
            gaps_s = ((self.fixed_ms + self.random_ms * chance.expovariate(1)) / 1000 for _ in range(self.count))
            print("time_s", *(f"{at:.6f}" for at in itertools.accumulate(gaps_s)), sep="\n", file=trace, flush=True)
            feed = {"trace": trace.name} if self.fixed_ms or self.random_ms else {"count": self.count}
            return self.bench.run(name, [*self.settings, *alone], seed=self.seed, **feed)


class Study:
    def __init__(self, bench: Bench, count: int, runs: int) -> None:
        self._bench, self._count, self._seeds = bench, count, range(runs)
        stages = open_bundle(bench.bundle).manifest.stages
        if len(stages) not in (4, 6):
            raise SystemExit(f"{bench.bundle} has {len(stages)} stages. The thesis's networks have 4 and 6.")
        self._thesis = RESNET if len(stages) == 4 else MOBILENET
        codec = next((name for name in ("bottleneck_small", "bottleneck") if name in stages[1].bottlenecks), "raw")
        self._common = [f"policy.codec={codec}"]
        # One by one, because the first records every picture for those that follow.
        alone = [self._at("one", level, 0)() for level in THRESHOLDS]
        self._reach = [[sum(one.exits[stage:]) / count for stage in range(len(stages))] for one in alone]
        self._at("b", 1, 0)()
        self._stage_ms = (
            published.resnet_times()[0] if self._thesis is RESNET else published.mobilenet_times(self._reach)
        )
        self._common.append(f"emulate.stage_ms={self._stage_ms}")

    def _at(self, fleet: str, level: float, seed: int, *more: str) -> Run:
        """At a fixed threshold. The thesis's interval starts at 50 ms, and its feed adds to that too."""
        start_ms = 50 + self._thesis.feed_ms
        settings = ["policy.adapt=interval", f"policy.threshold={level}", f"policy.interval_start_ms={start_ms}"]
        return Run(self._bench, fleet, [*self._common, *UNCAPPED, *settings, *more], self._count, seed)

    def _fixed(self, fleet: str, ms: float, seed: int) -> Run:
        return Run(self._bench, fleet, [*self._common, *UNCAPPED], self._count, seed, ms + self._thesis.feed_ms)

    def _poisson(self, fleet: str, ms: float, seed: int) -> Run:
        return Run(self._bench, fleet, self._common, self._count, seed, self._thesis.feed_ms, ms)

    def _literal(self, fleet: str, ms: float, seed: int) -> Run:
        return Run(self._bench, fleet, self._common, self._count, seed, 0, ms)

    def _simulate(self, theirs: Table, columns: Sequence[float], run: Callable[[str, float, int], Run]) -> Cells:
        """The cells that the thesis has."""
        cells = [
            (fleet, at) for fleet, row in theirs.items() for at, figure in zip(columns, row, strict=True) if figure
        ]
        with ProcessPoolExecutor() as pool:
            futures = {cell: [pool.submit(run(*cell, seed)) for seed in self._seeds] for cell in cells}
            return {cell: [future.result() for future in each] for cell, each in futures.items()}

    def _interval_ms(self, summary: Summary) -> float:
        """As the thesis would state it. It goes by the answers, because the queues are still filling at the start."""
        return 1000 / summary.throughput_per_s - self._thesis.feed_ms

    def _write(
        self, title: str, axis: str, columns: Sequence[float], theirs: Table, ours: Cells, is_interval: bool = False
    ) -> None:
        unit = "interval, ms" if is_interval else "accuracy, %"
        values = {
            cell: [self._interval_ms(one) if is_interval else 100 * one.accuracy for one in runs]
            for cell, runs in ours.items()
        }
        rows, series, errors = [], {}, {}
        for fleet, figures in theirs.items():
            given = {at: figure for at, figure in zip(columns, figures, strict=True) if figure}
            rows.append(
                [fleet, *(f"{fmean(values[fleet, at]):.1f} ({given[at]})" if at in given else "" for at in columns)]
            )
            series[fleet], series[f"{fleet}, thesis"] = (
                [(at, fmean(values[fleet, at])) for at in given],
                list(given.items()),
            )
            errors[fleet] = [half_width(values[fleet, at]) for at in given]
        self._bench.table(f"{title}: {unit}, by {axis}", ("Topology", *columns), rows)
        chart = plots.Lines(series, axis, unit, max(columns), is_interval, errors, has_markers=True)
        name = "-".join(title.lower().replace(",", "").replace(".", "").split()) + ("-interval" if is_interval else "")
        self._bench.report.with_name(f"{name}.svg").write_text(chart.svg())
        self._bench.report.with_name(f"{name}.csv").write_text(csv_text(chart.rows()))
        self._bench.say(f"![{title}]({name}.svg)")

    def write(self) -> None:
        thesis, (first, second, third) = self._thesis, (f"Table {number}" for number in self._thesis.tables)
        self._bench.say(
            f"# Tables {', '.join(thesis.tables)}, simulated\n\nEach figure is the mean of {len(self._seeds)} runs of "
            f"{self._count:,} inputs, and the thesis's follows in brackets. Stages take {self._stage_ms} ms. "
            f"The feed adds {thesis.feed_ms} ms to each stated interval. "
            f"At the thresholds {THRESHOLDS}, the first exit takes "
            f"{', '.join(f'{1 - reach[1]:.0%}' for reach in self._reach)} of the inputs."
        )
        paced = self._simulate(thesis.interval_ms, THRESHOLDS, self._at)
        self._write(first, "threshold", THRESHOLDS, thesis.interval_ms, paced, is_interval=True)
        self._write(first, "threshold", THRESHOLDS, thesis.accuracy, paced)
        for title, columns, theirs, run in (
            (second, thesis.fixed_ms, thesis.fixed, self._fixed),
            (third, thesis.poisson_ms, thesis.poisson, self._poisson),
            (
                f"{third}, literally",
                thesis.poisson_ms[-1:],
                {name: row[-1:] for name, row in thesis.poisson.items()},
                self._literal,
            ),
        ):
            self._write(title, "stated interval, ms", columns, theirs, self._simulate(theirs, columns, run))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundles", nargs="+")
    parser.add_argument("pictures", help="class folders of pictures that the bundles were not built from")
    parser.add_argument("--count", type=int, default=COUNT, help="inputs in a run; the thesis has 10,000")
    parser.add_argument("--runs", type=int, default=RUNS, help="of each cell; the thesis has 5")
    parser.add_argument("--out", type=Path, default=Path("out/thesis"))
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    (report := given.out / "tables.md").unlink(missing_ok=True)
    for bundle in given.bundles:
        bench = Bench(str(Path(bundle).resolve()), str(Path(given.pictures).resolve()), report)
        Study(bench, given.count, given.runs).write()
