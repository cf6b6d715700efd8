"""`report.html`: one page, with its plots inside it."""

from collections.abc import Mapping
from html import escape
from typing import NamedTuple

import numpy as np

from edgenet import plots
from edgenet.files import json_text
from edgenet.lab.reports.summary import NO_EXIT, Summary, Tally, headline

MAX_BUCKETS = 60
MAX_NODES_PLOTTED = len(plots.COLOURS)
SECONDS = "seconds into the run"

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: white; max-width: 900px; margin: 2em auto;
  padding: 0 1em }
h2 { font-size: 1.1em; margin: 1.6em 0 .4em } th { text-align: left; padding-right: 2em; font-weight: 500 }
.warning { background: #fff3cd; padding: .4em .8em } pre { overflow-x: auto; font-size: 13px }
"""


class Reading(NamedTuple):
    at_s: float
    queued: int
    threshold: float
    interval_ms: float | None


def render_report(summary: Summary, tally: Tally, readings: Mapping[str, list[Reading]]) -> str:
    title = escape(f"{summary.name} ({summary.mode})")
    notes = summary.warnings + ([] if summary.complete else ["The run was cut short."])
    rows = (f"<tr><th>{escape(key)}</th><td>{escape(value)}</td></tr>" for key, value in headline(summary).items())
    charts = (f"<h2>{name}</h2>{chart}" for name, chart in _charts(tally, readings).items())
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
            f"<title>edgenet: {title}</title><style>{_STYLE}</style><h1>{title}</h1>",
            *(f'<p class="warning">{escape(note)}</p>' for note in notes),
            "<table>",
            *rows,
            "</table>",
            *charts,
            "<h2>Settings and versions</h2><details><summary>summary.json</summary>",
            f"<pre>{escape(json_text(summary))}</pre></details></html>\n",
        ]
    )


def _charts(tally: Tally, readings: Mapping[str, list[Reading]]) -> dict[str, str]:
    arrival_s, latency_ms, exits = np.array(tally.arrival_s), np.array(tally.latency_ms), np.array(tally.exit)
    end_s = max(1e-3, float((arrival_s + np.where(exits == NO_EXIT, 0, latency_ms) / 1000).max()))
    count = min(MAX_BUCKETS, max(1, len(tally) // 10))
    width_s = end_s / count
    bucket = (arrival_s / width_s).astype(int).clip(0, count - 1)
    waits = [latency_ms[(bucket == index) & (exits != NO_EXIT)] for index in range(count)]
    latency = {
        f"p{rank}": [((i + 0.5) * width_s, float(np.percentile(ms, rank))) for i, ms in enumerate(waits) if len(ms)]
        for rank in (50, 99)
    }
    names = {exit: f"exit {exit}" for exit in range(tally.exit_count)} | {NO_EXIT: "no answer"}
    rates = {name: np.bincount(bucket[exits == exit], minlength=count) / width_s for exit, name in names.items()}
    charts = {"Latency, by time of arrival": plots.lines(latency, SECONDS, "ms", end_s)}

    stages_run = tally.stages_run()
    busiest = sorted(readings, key=lambda node: -stages_run[node])[:MAX_NODES_PLOTTED]
    which = f" of the {len(busiest)} busiest nodes" if len(busiest) < len(readings) else ""
    shown = {node: readings[node] for node in sorted(busiest)}
    for name, field, unit in (
        ("Queues", "queued", "tokens in both queues"),
        ("Thresholds", "threshold", "confidence needed to exit"),
        ("Input intervals", "interval_ms", "ms"),
    ):
        series = {
            node: [(reading.at_s, value) for reading in kept if (value := getattr(reading, field)) is not None]
            for node, kept in shown.items()
        }
        if any(series.values()):
            charts[name + which] = plots.lines(series, SECONDS, unit, end_s)
    stacked = {name: rate.tolist() for name, rate in rates.items()}
    return charts | {"Exits, by time of arrival": plots.stacks(stacked, SECONDS, "inputs a second", end_s)}
