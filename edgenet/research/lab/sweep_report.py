"""A sweep's `report.html`: curves over the swept keys, and a table that links to each run."""

import math
import statistics
from collections.abc import Iterator, Sequence

from edgenet.bundle.inputs import printable
from edgenet.formats import plots
from edgenet.research.lab.reports.intervals import half_width
from edgenet.research.lab.reports.page import Link, figure, page, table
from edgenet.research.lab.reports.recorder import REPORT
from edgenet.research.lab.sweep import Case, folder_of

MAX_CURVES = 24
# For each figure: its title, its unit, and the factor to that unit.
SHOWN = {
    "accuracy": ("Accuracy", "%", 100),
    "on_time_accuracy": ("Right and on time", "%", 100),
    "throughput_per_s": ("Throughput", "answers a second", 1),
    "p50_ms": ("Median latency", "ms", 1),
    "p99_ms": ("99th percentile of latency", "ms", 1),
    "sent_bytes": ("Sent by all nodes", "MB", 1e-6),
    "busy_s": ("Busy time of all nodes", "s", 1),
    "joules_per_answer": ("Energy", "J for each answer", 1),
}


def render_sweep(cases: Sequence[Case], repeat: int) -> str:
    done = [case for case in cases if case.summaries]
    summaries, keys = [one for case in done for one in case.summaries], list(done[0].values)
    notes = [printable(text) for text in dict.fromkeys(text for one in summaries for text in one.warnings)][:10]
    if len(summaries) < len(cases) * repeat:
        notes.insert(0, f"The sweep was cut short, after {len(summaries)} of {len(cases) * repeat} runs.")
    figures = [name for name in SHOWN if any(case.each(name) for case in done)]
    method = f"Each figure is the mean of {repeat} runs, with its 95% confidence interval."
    parts = [f"<p>{method if repeat > 1 else 'Each case ran once. Add --repeat for confidence intervals.'}</p>"]
    if keys:
        along = max(keys, key=lambda key: (_are_numbers(done, key), len({case.values[key] for case in done})))
        curves: dict[str, list[Case]] = {}
        for case in done:
            others = " ".join(f"{key}={value}" for key, value in case.values.items() if key != along)
            curves.setdefault(printable(others) or summaries[0].name, []).append(case)
        if len(curves) > MAX_CURVES:
            notes.append(f"The charts have the first {MAX_CURVES} of {len(curves)} curves. The table has all.")
        shown = dict(list(curves.items())[:MAX_CURVES])
        parts += [figure(SHOWN[name][0], _chart(shown, along, name)) for name in figures]
    header = ["Case", *map(printable, keys), "Runs", *(", ".join(SHOWN[name][:2]) for name in figures)]
    parts.append(table("Cases", header, _rows(cases, figures)))
    names = ", ".join(dict.fromkeys(one.name for one in summaries))
    return page(printable(f"{names} ({summaries[0].mode}), sweep over {', '.join(keys) or 'seeds'}"), notes, parts)


def _are_numbers(cases: Sequence[Case], key: str) -> bool:
    try:
        return all(0 <= float(case.values[key]) < math.inf for case in cases)
    except ValueError:
        return False


def _estimate(case: Case, name: str) -> tuple[float | None, float | None]:
    values = [SHOWN[name][2] * value for value in case.each(name)]
    return statistics.fmean(values) if values else None, half_width(values)


def _chart(curves: dict[str, list[Case]], along: str, name: str) -> plots.Lines:
    cases = [case for own in curves.values() for case in own]
    texts, is_numeric = list(dict.fromkeys(case.values[along] for case in cases)), _are_numbers(cases, along)
    places = {text: float(text) if is_numeric else place + 0.5 for place, text in enumerate(texts)}
    series, errors = {}, {}
    for title, own in curves.items():
        points = sorted(((places[case.values[along]], *_estimate(case, name)) for case in own), key=lambda one: one[0])
        series[title], errors[title] = [(x, y) for x, y, _ in points], [half for *_, half in points]
    x_max, categories = (max(places.values()) or 1, []) if is_numeric else (len(texts), list(map(printable, texts)))
    unit = SHOWN[name][1]
    return plots.Lines(series, printable(along), unit, x_max, unit != "%", errors, True, categories)


def _rows(cases: Sequence[Case], figures: Sequence[str]) -> Iterator[list[str | list[Link]]]:
    for number, case in enumerate(cases, start=1):
        if runs := range(1, len(case.summaries) + 1):
            links = [Link(str(run), f"{folder_of(number, run)}/{REPORT}") for run in runs]
            estimates = (_estimate(case, name) for name in figures)
            cells = [
                "" if mean is None else _rounded(mean) + ("" if half is None else f" ± {_rounded(half)}")
                for mean, half in estimates
            ]
            yield [str(number), *map(printable, case.values.values()), links, *cells]


def _rounded(value: float) -> str:
    return f"{value:,.1f}" if value >= 1 else f"{value:.2g}"
