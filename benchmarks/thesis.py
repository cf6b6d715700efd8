"""The experiments of Colocrese (2023), appendix B, under its rules and settings. Its figures follow ours in brackets.

A bundle with a bottleneck is set beside its ResNet-50 (tables B.IV to B.VI), any other beside its MobileNetV2.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from harness import Bench, points

from edgenet.bundle.manifest import open_bundle
from edgenet.lab.reports.summary import Summary

COUNT, REAL_COUNT = 2000, 600
THRESHOLDS = (0.6, 0.7, 0.8, 0.9, 1)
_ = None
Table = dict[str, Sequence[float | None]]


@dataclass(frozen=True)
class Published:
    tables: tuple[str, str, str]
    model_ms: float
    # At each of THRESHOLDS.
    interval_ms: Table
    accuracy: Table
    fixed_ms: Sequence[int]
    fixed: Table
    poisson_ms: Sequence[int]
    poisson: Table


MOBILENET = Published(
    ("B.I", "B.II", "B.III"),
    98.2,
    {
        "one": (59.4, 64.9, 69.5, 74.8, 98.2),
        "a": (38.7, 44.5, 57.6, 58.9, _),
        "b": (32.2, 35.1, 35.5, 35.9, 40.6),
        "c": (33.6, 36.1, 37.0, 41.8, 49.8),
    },
    dict.fromkeys(("one", "a", "b", "c"), (78.2, 81.9, 84.5, 85.5, 86.2)) | {"a": (78.2, 81.9, 84.5, 85.5, _)},
    (30, 35, 40, 55, 60, 65, 70),
    {
        "one": (_, _, _, 73.3, 77.8, 80.4, 83.2),
        "a": (_, 74.9, 76.0, 80.5, _, _, 85.2),
        "b": (80.7, 84.6, 85.0, 86.3, _, _, 85.4),
        "c": (_, _, 83.6, 84.9, _, _, 85.5),
    },
    (60, 50, 40, 30, 20, 10),
    {
        "one": (77.7, 67.9, 56.1, 43.9, 31.8, 19.7),
        "a": (78.6, 75.8, 71.2, 58.9, 49.3, 33.5),
        "b": (85.5, 85.2, 79.3, 63.3, 56.6, 39.4),
        "c": (82.9, 82.8, 79.6, 66.4, 35.6, 22.3),
        "d": (85.6, 85.4, 78.6, 64.7, 51.9, 36.5),
    },
)
RESNET = Published(
    ("B.IV", "B.V", "B.VI"),
    102,
    {
        "one": (29.9, 34.8, 42.1, 51.5, 102.0),
        "a": (17.1, 17.1, 20.3, 41.7, _),
        "b": (15.8, 15.8, 16.0, 16.3, 68.0),
        "c": (16.9, 17.1, 27.7, 29.4, 71.8),
    },
    dict.fromkeys("bc", (81.3, 82.9, 83.9, 84.2, 84.8))
    | {"one": (81.8, 83.6, 85.0, 86.1, 86.3), "a": (81.3, 82.9, 83.9, 84.2, _)},
    (15, 20, 25, 30, 35, 40, 45, 50, 55, 60),
    {
        "one": (_, _, 79.7, 81.7, 83.2, 84.1, 84.9, 85.3, 85.8, 85.8),
        "a": (78.8, 81.6, _, 82.1, _, 82.9, _, _, _, 83.9),
        "b": (78.8, 83.0, 83.6, _, _, 83.6, _, _, _, 83.8),
        "c": (_, _, _, _, 82.6, 83.3, _, _, _, 83.8),
    },
    (50, 40, 30, 20, 10),
    {
        "one": (84.3, 83.0, 80.7, 71.4, 47.1),
        "a": (83.1, 82.3, 80.4, 81.6, 62.4),
        "b": (83.2, 82.6, 81.2, 82.2, 64.6),
        "c": (83.0, 82.6, 81.2, 80.1, 60.8),
        "d": (83.8, 84.1, 83.9, 83.3, 82.3),
    },
)


def beside(ours: str, theirs: float | None) -> str:
    return ours if theirs is None else f"{ours} ({theirs})"


def measure(bench: Bench) -> None:
    is_resnet = any(stage.bottleneck for stage in open_bundle(bench.bundle).manifest.stages)
    thesis = RESNET if is_resnet else MOBILENET
    common = [f"emulate.model_ms={thesis.model_ms}", f"policy.codec={'bottleneck' if is_resnet else 'raw'}"]

    def run(fleet: str, *settings: str, real: bool = False, **feed: object) -> Summary:
        name, alone = ("thesis-b", ["policy.scheduler=local"]) if fleet == "one" else (f"thesis-{fleet}", [])
        return bench.run(name, [*common, *alone, *settings], real, count=REAL_COUNT if real else COUNT, **feed)

    def rows(table: Table, columns: Sequence[float], cell: Callable[[str, float], str]) -> Iterator[list[str]]:
        for fleet, theirs in table.items():
            yield [
                fleet,
                *(beside(cell(fleet, column), figure) for column, figure in zip(columns, theirs, strict=True)),
            ]

    paced = {
        (fleet, level): run(fleet, "policy.adapt=interval", f"policy.threshold={level}")
        for fleet in thesis.interval_ms
        for level in THRESHOLDS
    }
    title, header = f"Table {thesis.tables[0]}, fixed threshold, simulated", ("Topology", *THRESHOLDS)
    bench.table(
        f"{title}: interval, ms",
        header,
        rows(thesis.interval_ms, THRESHOLDS, lambda *at: f"{paced[at].interval_ms:.1f}"),
    )
    bench.table(f"{title}: accuracy", header, rows(thesis.accuracy, THRESHOLDS, lambda *at: points(paced[at].accuracy)))
    for number, arrivals, gaps, table in (
        (1, "fixed", thesis.fixed_ms, thesis.fixed),
        (2, "poisson", thesis.poisson_ms, thesis.poisson),
    ):
        cells = rows(
            table, gaps, lambda fleet, ms, how=arrivals: points(run(fleet, rate=1000 / ms, arrivals=how).accuracy)
        )
        title = f"Table {thesis.tables[number]}, {arrivals} arrivals, simulated: accuracy by interval in ms"
        bench.table(title, ("Topology", *gaps), cells)
    reduced = {fleet: [figures[thesis.poisson_ms.index(30)]] for fleet, figures in thesis.poisson.items()}
    cells = rows(reduced, [30], lambda fleet, ms: points(run(fleet, real=True, rate=1000 / ms).accuracy))
    bench.table(
        f"Table {thesis.tables[2]}, real processes on emulated boards, {REAL_COUNT} inputs", ("Topology", 30), cells
    )
