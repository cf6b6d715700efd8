"""A graph as SVG: a row for each actor, data edges to the right and dashed controls to the left.

Safe cuts are green, and actors with findings are ringed in red.
"""

from collections.abc import Collection
from html import escape

import networkx as nx

from edgenet.research.dataflow.bridges import directed
from edgenet.research.dataflow.wiring import ActorKind, Channel, Wiring

BOX_WIDTH, BOX_HEIGHT, GAP, LANE, LABEL, MARGIN = 170, 30, 34, 14, 150, 20
FILLS = {ActorKind.STATIC: "#eeeeee", ActorKind.CONFIGURATION: "#ffe9b3", ActorKind.PROCESSING: "#d9ecff"}
DYNAMIC_FILL, FAULT, CUT = "#9fcdf5", "#d55e00", "#009e73"


def draw(wiring: Wiring, faulty: Collection[str], cuts: Collection[str]) -> str:
    row = {actor: place for place, actor in enumerate(_in_order(wiring))}
    steps = {row[one.source.actor]: one for one in wiring.edges if row[one.sink.actor] == row[one.source.actor] + 1}
    detours = [one for one in wiring.edges if steps.get(row[one.source.actor]) is not one]
    lanes, control_lanes = _lanes(detours, row), _lanes(wiring.controls, row)
    left = MARGIN + 70 + LANE * max(control_lanes.values(), default=0)
    right = left + BOX_WIDTH
    # A detour is an edge drawn beside the boxes. Each meets a box at its own height, and the box grows to fit.
    slots: dict[str, list[tuple[Channel, bool]]] = {actor: [] for actor in row}
    for one in detours:
        slots[one.sink.actor].insert(0, (one, False))
        slots[one.source.actor].append((one, True))
    top, bottom, height, marks = {}, {}, float(MARGIN), []
    for actor in row:
        top[actor], bottom[actor] = height, height + max(BOX_HEIGHT, LANE * (len(slots[actor]) + 1))
        height = bottom[actor] + GAP
        stroke = f'stroke="{FAULT}" stroke-width="3"' if actor in faulty else 'stroke="#555555"'
        kind, middle = wiring.kinds[actor], (top[actor] + bottom[actor]) / 2
        marks.append(
            f'<rect x="{left}" y="{top[actor]}" width="{BOX_WIDTH}" height="{bottom[actor] - top[actor]}" rx="5" '
            f'fill="{FILLS.get(kind, DYNAMIC_FILL)}" {stroke}><title>{kind.value}</title></rect>'
            f'<text x="{left + BOX_WIDTH / 2}" y="{middle + 4}" text-anchor="middle">{_text(actor)}</text>'
        )
    level = {slot: top[actor] + LANE * (place + 1) for actor, own in slots.items() for place, slot in enumerate(own)}
    for one in wiring.channels:
        source, sink = one.source.actor, one.sink.actor
        if one.is_control:
            start, end = bottom[source] - 8, top[sink] + BOX_HEIGHT / 2
            path, x, y = f"M{left} {start}H{left - 70 - LANE * control_lanes[one]}V{end}H{left}", left - 66, end - 3
        elif one in lanes:
            start, end = level[one, True], level[one, False]
            path, x, y = f"M{right} {start}H{right + LABEL + LANE * lanes[one]}V{end}H{right}", right + 12, start - 3
        else:
            x, y = left + BOX_WIDTH // 2 + 8, bottom[source] + GAP / 2 + 3
            path = f"M{x - 8} {bottom[source]}V{top[sink]}"
        style = f'stroke="{CUT}" stroke-width="3"' if str(one) in cuts else 'stroke="#555555"'
        if one.is_control:
            style += ' stroke-dasharray="5 4"'
        marks.append(
            f'<path d="{path}" fill="none" {style} marker-end="url(#tip)"><title>{_text(str(one))}</title></path>'
        )
        marks.append(f'<text x="{x}" y="{y}" font-size="10">{_text(_label(wiring, one))}</text>')
    width = right + LABEL + LANE * max(lanes.values(), default=0) + MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        'font-size="12"><marker id="tip" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="9" markerHeight="9" '
        'markerUnits="userSpaceOnUse" orient="auto"><path d="M0 0L8 4L0 8z" fill="#555555"/></marker>'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(marks)}</svg>\n'
    )


def _in_order(wiring: Wiring) -> list[str]:
    """Sorts actors by token flow, then by the order in which they were added. A cycle's delay edges point up."""
    forward, place = directed(wiring), {actor: place for place, actor in enumerate(wiring.graph.actors)}
    cycle_of = nx.condensation(forward).graph["mapping"]
    ends = [(one.source.actor, one.sink.actor) for one in wiring.channels if one.delay]
    forward.remove_edges_from([pair for pair in ends if cycle_of[pair[0]] == cycle_of[pair[1]]])
    groups = nx.condensation(forward)
    members = {group: sorted(groups.nodes[group]["members"], key=place.__getitem__) for group in groups}
    order = nx.lexicographical_topological_sort(groups, lambda group: place[members[group][0]])
    return [actor for group in order for actor in members[group]]


def _lanes(channels: list[Channel], row: dict[str, int]) -> dict[Channel, int]:
    """Gives each channel a lane. Two channels share one only if they span different rows or carry the same control."""
    lanes: dict[Channel, int] = {}
    last: list[tuple[int, Channel]] = []
    spans = {one: sorted((row[one.source.actor], row[one.sink.actor])) for one in channels}
    for one in sorted(channels, key=spans.__getitem__):
        first, final = spans[one]
        is_free = (end < first or (one.is_control and other.source == one.source) for end, other in last)
        lanes[one] = lane = next((lane for lane, free in enumerate(is_free) if free), len(last))
        last[lane : lane + 1] = [(max(final, last[lane][0] if lane < len(last) else 0), one)]
    return lanes


def _label(wiring: Wiring, channel: Channel) -> str:
    control = wiring.control_of.get(channel.source) or wiring.control_of.get(channel.sink)
    rate = "{}..{}".format(*control.rates) if control else (str(channel.rate) if channel.rate > 1 else "")
    return " ".join(filter(None, [channel.source.name[:12], rate, f"delay {channel.delay}" if channel.delay else ""]))


def _text(text: str) -> str:
    return escape("".join(filter(str.isprintable, text)))
