"""A run's `report.html`."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgenet.formats import plots
from edgenet.formats.files import json_text
from edgenet.research.lab.reports.page import figure, page, table
from edgenet.research.lab.reports.summary import NO_EXIT, Mark, Summary, Tally, headline

MAX_BUCKETS, INPUTS_PER_BUCKET = 60, 10
# Shorter spans would show a few inputs within one millisecond as a rate of thousands a second.
LEAST_AXIS_S, LEAST_BUCKET_S = 1.0, 0.1
# A node counts as offline where it has no reading within this many of its usual gaps between readings.
AWAY_GAPS = 2
MAX_POINTS = 500
MAX_NODES_PLOTTED = len(plots.COLOURS)
SECONDS = "seconds into the run"


class Reading(NamedTuple):
    at_s: float
    queued: int
    threshold: float
    interval_ms: float | None


def render_report(summary: Summary, tally: Tally, readings: Mapping[str, list[Reading]], case: str = "") -> str:
    notes = summary.warnings + ([] if summary.complete else ["The run was cut short."])
    rows = (f"<tr><th>{escape(key)}</th><td>{escape(value)}</td></tr>" for key, value in headline(summary).items())
    end_s = max(LEAST_AXIS_S, tally.end_s)
    charts = itertools.chain(_of_inputs(tally, end_s), _of_nodes(tally, readings, end_s))
    parts = [
        f"<table>{''.join(rows)}</table>",
        *itertools.starmap(figure, charts),
        table("Nodes", ("Node", "Stages", "Busy, s", "Sent, bytes", "Mean power, W"), _nodes(summary)),
        "<h2>Settings and versions</h2><details><summary>summary.json</summary>",
        f"<pre>{escape(json_text(summary))}</pre></details>",
    ]
    return page(f"{summary.name} ({summary.mode})" + (f", {case}" if case else ""), notes, parts)


def _nodes(summary: Summary) -> Iterator[list[str]]:
    for node in dict.fromkeys([*summary.busy_s, *summary.stages_run]):
        used = (column.get(node) for column in (summary.busy_s, summary.sent_bytes, summary.power_w))
        yield [node, f"{summary.stages_run.get(node, 0):,}", *("" if one is None else f"{one:,}" for one in used)]


def _of_inputs(tally: Tally, end_s: float) -> Iterator[tuple[str, plots.Chart]]:
    arrival_s, latency_ms = np.array(tally.arrival_s), np.array(tally.latency_ms)
    exits, marks = np.array(tally.exit), np.array(tally.marks)
    count = max(1, min(MAX_BUCKETS, len(tally) // INPUTS_PER_BUCKET, int(end_s / LEAST_BUCKET_S)))
    bucket = (arrival_s / end_s * count).astype(int).clip(0, count - 1)

    def line(
        values: NDArray[np.generic], among: NDArray[np.bool_], of: Callable[..., object], *more: int
    ) -> plots.Points:
        """Returns one point for each bucket. An empty bucket gives a gap in the line."""
        each = (among & (bucket == index) for index in range(count))
        return [
            (float(arrival_s[own].mean()), float(of(values[own], *more)))  # type: ignore[arg-type]
            if own.any()
            else ((index + 0.5) * end_s / count, None)
            for index, own in enumerate(each)
        ]

    if (labelled := marks != Mark.NONE).any():
        scores = {"right": marks >= Mark.LATE, f"right within {tally.on_time_ms:g} ms": marks == Mark.ON_TIME}
        accuracy = {name: line(100.0 * hits, labelled, np.mean) for name, hits in scores.items()}
        yield "Accuracy, by time of arrival", plots.Lines(accuracy, SECONDS, "% of inputs", end_s)
    if (answered := exits != NO_EXIT).any():
        latency = {f"p{rank}": line(latency_ms, answered, np.percentile, rank) for rank in (50, 99)}
        yield "Latency, by time of arrival", plots.Lines(latency, SECONDS, "ms", end_s)
    names = {exit: f"exit {exit}" for exit in range(tally.exit_count)} | {NO_EXIT: "no answer"}
    rates = {
        name: (np.bincount(bucket[exits == exit], minlength=count) * count / end_s).tolist()
        for exit, name in names.items()
    }
    yield "Exits, by time of arrival", plots.Stacks(rates, SECONDS, "inputs a second", end_s)


def _of_nodes(tally: Tally, readings: Mapping[str, list[Reading]], end_s: float) -> Iterator[tuple[str, plots.Chart]]:
    stages_run = tally.stages_run()
    busiest = sorted(sorted(readings, key=lambda node: -stages_run[node])[:MAX_NODES_PLOTTED])
    which = f" of the {len(busiest)} busiest nodes" if len(busiest) < len(readings) else ""
    gaps_s = [later.at_s - one.at_s for node in busiest for one, later in itertools.pairwise(readings[node])]
    # All nodes' lines have their points at the same times, so that equal lines look equal.
    count = min(MAX_POINTS, math.ceil(end_s / statistics.median(gaps_s or [end_s])))
    times_s = np.linspace(0, end_s, count + 1)
    for name, field, unit in (
        ("Queues", "queued", "tokens in both queues"),
        ("Thresholds", "threshold", "confidence needed to exit"),
        ("Input intervals", "interval_ms", "ms"),
    ):
        series = {node: _line(readings[node], field, times_s) for node in busiest}
        if shown := {node: points for node, points in series.items() if points}:
            yield name + which, plots.Lines(shown, SECONDS, unit, end_s)


def _line(readings: Sequence[Reading], field: str, times_s: NDArray[np.float64]) -> plots.Points:
    """Returns the nearest reading at each time, or a gap in the line if no reading is near."""
    if not (known := [(one.at_s, value) for one in readings if (value := getattr(one, field)) is not None]):
        return []
    at_s, values = np.array(known).T
    nearest = np.searchsorted((at_s[1:] + at_s[:-1]) / 2, times_s)
    reach_s = AWAY_GAPS * (np.median(np.diff(at_s)) if len(at_s) > 1 else times_s[-1])
    return [
        (float(time_s), float(values[place]) if abs(at_s[place] - time_s) <= reach_s else None)
        for time_s, place in zip(times_s, nearest, strict=True)
    ]
