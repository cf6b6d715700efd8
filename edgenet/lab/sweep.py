"""Several runs, each on a fleet of its own: every combination of the swept values, repeated with successive seeds."""

import contextlib
import csv
import io
import itertools
import math
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from edgenet.bundle.manifest import Bundle
from edgenet.errors import InputError
from edgenet.lab.reports.recorder import FILES
from edgenet.lab.reports.summary import STATUSES, Summary
from edgenet.topology.fleet import Topology
from edgenet.topology.load import load_topology
from edgenet.wire.experiments import Feed

MAX_RUNS = 10_000
TOPOLOGY = "topology"
FIGURES = ("accuracy", "on_time_accuracy", "throughput_per_s", "interval_ms", "p50_ms", "p99_ms", *STATUSES)


def _count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(f"count is {text}, but must be 1 or more")
    return int(text)


def _arrivals(text: str) -> str:
    if text.lower() not in ("poisson", "fixed"):
        raise ValueError(f"arrivals is {text}, but must be poisson or fixed")
    return text.lower()


# The keys that belong to the feed. Any other is one of the topology's.
_FEED_KEYS: dict[str, Callable[[str], Any]] = {
    "rate": float,
    "count": _count,
    "trace": str,
    "inputs": str,
    "arrivals": _arrivals,
}


@dataclass
class Case:
    values: dict[str, str]
    summaries: list[Summary] = field(default_factory=list)

    @property
    def settings(self) -> list[str]:
        return [f"{key}={value}" for key, value in self.values.items() if key not in (*_FEED_KEYS, TOPOLOGY)]

    def load(self, topology: str, settings: Sequence[str]) -> tuple[Topology, Bundle]:
        return load_topology(self.values.get(TOPOLOGY, topology), [*settings, *self.settings])

    def feed(self, base: Feed, repeat: int) -> Feed:
        try:
            own = {key: _FEED_KEYS[key](value) for key, value in self.values.items() if key in _FEED_KEYS}
        except ValueError as error:
            raise InputError(f"--sweep: {error}.") from None
        return replace(base, seed=base.seed + repeat, **own)

    def figures(self) -> dict[str, float | None]:
        """The mean of each, and its sample deviation."""
        row: dict[str, float | None] = {}
        for name in FIGURES:
            each = [
                getattr(one.latency_ms, name[:3]) if name[0] == "p" else getattr(one, name) for one in self.summaries
            ]
            known = [value for value in each if value is not None]
            row[name] = round(statistics.fmean(known), 6) if known else None
            row[f"{name}_sd"] = round(statistics.stdev(known), 6) if len(known) > 1 else None
        return row


def cases_of(sweeps: Sequence[str], repeat: int) -> list[Case]:
    axes: dict[str, list[str]] = {}
    for text in sweeps:
        key, _, given = (part.strip() for part in text.partition("="))
        # A comma inside brackets belongs to a list.
        values = [value.strip() for value in re.split(r",(?![^\[]*\])", given)]
        if not key or not all(values) or key in axes:
            raise InputError(f"--sweep {text}: expected KEY=A,B, as in rate=20,50, and each key once.")
        axes[key] = values
    if (runs := repeat * math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise InputError(f"That is {runs:,} runs, but the limit is {MAX_RUNS:,}.")
    return [Case(dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())]


def rows_of(cases: Sequence[Case]) -> Iterator[dict[str, object]]:
    for number, case in enumerate(cases, start=1):
        if case.summaries:
            yield {
                "case": number,
                **case.values,
                "mode": case.summaries[0].mode,
                "runs": len(case.summaries),
                **case.figures(),
            }


def forget_earlier_runs(out: Path, kept: Path) -> None:
    """Or they would pass for this sweep's. Any other file in their folders stays."""
    for folder in set(out.glob("case[0-9]*-run[0-9]*")) - {kept}:
        with contextlib.suppress(OSError):
            for name in FILES:
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()


def as_csv(cases: Sequence[Case]) -> str:
    text, rows = io.StringIO(), list(rows_of(cases))
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([map(_cell, line) for line in [list(rows[0]), *(row.values() for row in rows)]] if rows else [])
    return text.getvalue()


def _cell(value: object) -> object:
    """A spreadsheet would take such text for a formula."""
    is_formula = isinstance(value, str) and value[:1] in "=+-@" and not re.fullmatch(r"[+-][\d.]+", value)
    return f"'{value}" if is_formula else value
