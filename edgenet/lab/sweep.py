"""Several runs, each on a fleet of its own: every combination of the swept values, repeated with successive seeds."""

import csv
import io
import itertools
import math
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from edgenet.errors import InputError
from edgenet.lab.summary import Summary
from edgenet.wire.experiments import Feed

MAX_RUNS = 10_000
FIGURES = ("accuracy", "on_time_accuracy", "throughput_per_s", "interval_ms", "p50_ms", "p99_ms", "degraded", "dropped")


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
        return [f"{key}={value}" for key, value in self.values.items() if key not in _FEED_KEYS]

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
    for case in cases:
        if case.summaries:
            yield {**case.values, "mode": case.summaries[0].mode, "runs": len(case.summaries), **case.figures()}


def as_csv(cases: Sequence[Case]) -> str:
    text, rows = io.StringIO(), list(rows_of(cases))
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([map(_cell, line) for line in [list(rows[0]), *(row.values() for row in rows)]] if rows else [])
    return text.getvalue()


def _cell(value: object) -> object:
    """A spreadsheet would take such text for a formula."""
    is_formula = isinstance(value, str) and value[:1] in "=+-@" and not re.fullmatch(r"[+-][\d.]+", value)
    return f"'{value}" if is_formula else value
