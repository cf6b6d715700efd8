"""Describes a placement as text and as charts."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from edgenet.formats import plots
from edgenet.research.plan.costs import Costs, Move, Objective, Placement, Resource
from edgenet.research.plan.profile import BROKER
from edgenet.research.plan.search.neurosurgeon import Point

MAX_STEPS = 15
_TRANSFER = "on links"


class Span(NamedTuple):
    where: str
    # The mean time over all inputs, and the time for an input that reaches this span.
    mean_ms: float
    ms: float
    text: str


def spans(costs: Costs, placement: Placement) -> Iterator[Span]:
    blocks, first, before = costs.profile.blocks, 0, costs.source
    for node, run in itertools.groupby(placement):
        end, reach = first + len(list(run)), float(costs.reach[first])
        if node != before:
            mean_ms = costs.move_ms(Move(first, before, node))
            sent = f"Send {_size(costs.sizes[first])} {_way(costs, before, node, costs.sizes[first])}"
            yield Span(
                _TRANSFER, mean_ms, mean_ms / reach, sent + (f", for {reach:.0%} of inputs" if reach < 1 else "")
            )
        times = costs.ms[first:end, node]
        what = blocks[first].name + (f" to {blocks[end - 1].name}" if end - first > 1 else "")
        yield Span(
            costs.names[node],
            float(times @ costs.reach[first:end]),
            float(times.sum()),
            f"Run {what} on {costs.names[node]}",
        )
        first, before = end, node
    if home_ms := float(costs.home_ms[list(placement)] @ costs.leaving):
        yield Span(_TRANSFER, home_ms, float(costs.home_ms[before]), f"Send the answer to {costs.profile.home}")


def longest_ms(costs: Costs, placement: Placement) -> float:
    """Returns the latency of an input that takes no early exit."""
    return sum(span.ms for span in spans(costs, placement))


def bottleneck(costs: Costs, placement: Placement) -> tuple[str, float]:
    """The busiest node or link, and its time for each input."""
    loads = costs.loads_ms(placement)
    busiest: Resource = max(loads, key=loads.__getitem__)
    ends = [name_of(costs, node) for node in busiest]
    return ends[0] if len(ends) == 1 else f"the link from {ends[0]} to {ends[1]}", loads[busiest]


def alternatives(costs: Costs, placement: Placement, objective: Objective) -> dict[str, Placement]:
    """Returns the placements with all blocks on the source, or on the best other node, if allowed and not the plan."""
    totals = costs.weights.sum(axis=0) + costs.routes.spread(costs.routes.only(costs.source), costs.sizes[0])
    others = sorted((node for node in costs.hosts if node != costs.source), key=totals.__getitem__)
    wholes = {f"All on {costs.names[node]}": costs.split(0, node) for node in (costs.source, *others[:1])}
    return {
        name: one for name, one in wholes.items() if one != list(placement) and costs.score(one, objective) < math.inf
    }


def reason(costs: Costs, placement: Placement, objective: Objective) -> list[str]:
    steps = [f"{span.text}: {span.mean_ms:,.1f} ms." for span in spans(costs, placement)]
    if len(steps) > MAX_STEPS:
        steps[MAX_STEPS - 2 : -1] = [f"And {len(steps) - MAX_STEPS + 1} more steps."]
    busiest, period_ms = bottleneck(costs, placement)
    mean = " on average" if costs.reach[-1] < 1 else ""
    lines = [*steps, f"One input takes {costs.latency_ms(placement):,.1f} ms{mean}."]
    lines += [f"In a stream, {busiest} sets the pace: {_pace(period_ms)}."] if period_ms else []
    for name, other in alternatives(costs, placement, objective).items():
        on_links_ms = sum(span.mean_ms for span in spans(costs, other) if span.where == _TRANSFER)
        on_links = f", {on_links_ms:,.1f} of them on links" if on_links_ms else ""
        pace = _pace(bottleneck(costs, other)[1])
        lines.append(f"{name} would take {costs.latency_ms(other):,.1f} ms{on_links}, and give {pace}.")
    if not costs.profile.share_inputs:
        lines.append(f"Inputs stay on {costs.profile.source}.")
    used_mb = costs.used_mb(placement)
    limited = [(name, used_mb[costs.routes.number[name]], mb) for name, mb in costs.profile.memory_mb.items()]
    return lines + [f"{name} holds {used:.4g} MB of its {mb:g}." for name, used, mb in limited[:MAX_STEPS]]


def timeline(costs: Costs, placement: Placement, objective: Objective) -> str:
    rows = {"The plan": placement} | alternatives(costs, placement, objective)
    bars = {title: [(span.where, span.mean_ms) for span in spans(costs, one)] for title, one in rows.items()}
    return plots.timelines(bars, "Milliseconds from the input's arrival", _TRANSFER)


def by_cut(points: list[Point]) -> str:
    points = sorted(points, key=lambda point: point.cut)
    series = {"predicted": [(one.cut, one.predicted_ms or one.cost_ms) for one in points]}
    if measured := [(one.cut, one.measured_ms) for one in points if one.measured_ms]:
        series["measured"] = measured
    return plots.Lines(series, "Blocks that stay on the source", "Milliseconds", max(1, points[-1].cut)).svg()


def name_of(costs: Costs, node: int) -> str:
    return "the broker" if costs.names[node] == BROKER else costs.names[node]


def _way(costs: Costs, start: int, end: int, size: float) -> str:
    relays = [name_of(costs, node) for node in costs.routes.between(start, end, size).nodes[1:-1]]
    return f"to {costs.names[end]}" + (f" by way of {', '.join(relays)}" if relays else "")


def _size(size: float) -> str:
    return f"{size / 1000:,.0f} KB" if size >= 10_000 else f"{size:,.0f} bytes"


def _pace(period_ms: float) -> str:
    return f"{1000 / period_ms:,.1f} answers a second" if period_ms else "any rate"
