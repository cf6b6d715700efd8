"""Turns what the detector found in regions into a frame's boxes: none doubled, none cut at a seam, and none lost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgenet.bundle.mosaic import Tile
from edgenet.fabric.wire.messages import MAX_BOXES
from edgenet.model.tasks.boxes import Array, overlaps, shares_inside
from edgenet.streams.gate.following import MOVING_S, FollowedBox
from edgenet.streams.gate.motion import Movement
from edgenet.streams.gate.regions import CLEAR_PX

# A box that comes so near to its region's edge, in pixels of the input, may show only a part of its object.
SEAM_PX = 3.0
# Boxes from two regions are one object if they overlap by this much, or if so much of one lies inside the other.
DOUBLE_IOU, INSIDE = 0.5, 0.85
# A found box continues a followed one that it overlaps by this much. With another label, it takes the second figure.
SAME_IOU, RELABEL_IOU = 0.25, 0.7
# Detectors flicker. A box is dropped after so many looks in a row that missed it: if it moves, and if it rests.
MOVING_MISSES, RESTING_MISSES = 2, 3
# A box whose pixels fit worse than this is dropped at the first miss.
POOR_FIT = 0.6
# The share of a box's score that comes from the looks before; and what a miss leaves of it, if it moves and if not.
EARLIER_SCORE, MOVING_DECAY, RESTING_DECAY = 0.3, 0.6, 0.85
# A well-known object with this score that passes behind another keeps its box for up to so long.
HIDDEN_SCORE, HIDDEN_S = 0.6, 0.8
# A box's pace follows the measured one within about this time. One object passes another at so many sizes a second.
PACE_S, PASSING = 0.5, 0.3


@dataclass(slots=True)
class Found:
    box: FollowedBox
    # Which region showed it, and whether that region's edge cuts it off.
    tile: Tile
    is_cut: bool


def found_in(tiles: Sequence[Tile], table: Array) -> list[Found]:
    """`table` has a row for each of an input's boxes: its label, its score, and its edges in the input's pixels."""
    found = []
    for label, score, left, top, right, bottom in table.tolist():
        x, y = (left + right) / 2, (top + bottom) / 2
        for tile in tiles:
            (start_x, start_y), (width, height) = tile.corner, tile.size
            if not (0 <= x - start_x < width and 0 <= y - start_y < height):
                continue
            own = np.array([left - start_x, top - start_y, right - start_x, bottom - start_y])
            gaps = np.array([own[0], own[1], width - own[2], height - own[3]])
            edges, scale = np.array(tile.edges), scale_of(tile)
            is_cut = bool(((gaps < SEAM_PX) & (edges != (0, 0, *tile.frame.size))).any())
            own = own.clip(0, tile.size * 2) * np.tile((edges[2:] - edges[:2]) / tile.size, 2) + np.tile(edges[:2], 2)
            if min(own[2:] - own[:2]) >= 1:
                box = FollowedBox(int(label), score, own, scale, found_at=(own[:2] + own[2:]) / 2)
                found.append(Found(box, tile, is_cut))
    return found


def scale_of(tile: Tile) -> float:
    return tile.size[0] / (tile.edges[2] - tile.edges[0])


def edges_of(boxes: Sequence[FollowedBox] | Sequence[Movement]) -> Array:
    return np.array([one.edges for one in boxes]).reshape(-1, 4)


def distinct(found: Sequence[Found]) -> list[Found]:
    """Regions overlap, so one object may be in several. A whole box goes before a cut one, and then the surer one."""
    ranked = sorted(found, key=lambda one: (one.is_cut, -one.box.score))
    edges = edges_of([one.box for one in ranked])
    is_double, is_inside, kept = (
        overlaps(edges, edges) >= DOUBLE_IOU,
        shares_inside(edges, edges) >= INSIDE,
        list[int](),
    )
    for place, one in enumerate(ranked):
        rivals = [at for at in kept if ranked[at].tile is not one.tile and ranked[at].box.label == one.box.label]
        if not (is_double[place, rivals].any() or (one.is_cut and is_inside[place, rivals].any())):
            kept.append(place)
    return [ranked[place] for place in kept]


@dataclass(slots=True)
class Merged:
    boxes: list[FollowedBox]
    # The boxes that the detector has just found; and those of them that continue no earlier box.
    seen: list[FollowedBox]
    new: list[FollowedBox]
    dropped: list[FollowedBox]
    # Parts of objects that no box covers. They need a wider region.
    cut: list[FollowedBox]


def merge(known: Sequence[FollowedBox], found: Sequence[Found], tiles: Sequence[Tile]) -> Merged:
    """`known` are the boxes so far, and `found` is what the detector saw in the tiles."""
    known_edges = edges_of(known).clip(0, tiles[0].frame.size * 2)
    _mark_parts(found, known, known_edges)
    found = distinct(found)
    fresh, parts = [one.box for one in found if not one.is_cut], [one.box for one in found if one.is_cut]
    is_alike = np.array([one.label for one in fresh])[:, None] == np.array([one.label for one in known])
    ratios = overlaps(edges_of(fresh), known_edges)
    pairs = _pairs(np.where(is_alike, ratios, np.where(ratios >= RELABEL_IOU, ratios / 2, 0)))
    for place, row in pairs.items():
        _continue(known[place], fresh[row])
    new = [one for row, one in enumerate(fresh) if row not in pairs.values()]
    is_replaced = _any((ratios >= np.where(is_alike, DOUBLE_IOU, RELABEL_IOU)).T)
    has_part = _any(shares_inside(edges_of(parts), known_edges).T > 0.5)
    is_doubled = _any(is_alike.T & (shares_inside(known_edges, edges_of(fresh)) > 0.6))
    kept, dropped = list[FollowedBox](), list[FollowedBox]()
    for place, (box, is_missed) in enumerate(zip(known, _should_have_seen(known, known_edges, tiles), strict=True)):
        if place in pairs:
            continue
        if (is_missed or is_replaced[place]) and _has_gone_behind(box, fresh):
            box.edges, box.is_hidden, box.debt_s = box.paced_edges, True, 0.0
        elif is_replaced[place]:
            continue
        elif is_missed and not has_part[place]:
            box.misses, box.debt_s = box.misses + 1, 0.0
            box.score *= MOVING_DECAY if box.moving_s else RESTING_DECAY
            if box.is_proven and not (box.has_moved or box.misfit):  # Only a whole frame can tell more.
                box.doubt = 0.0
        patience = (
            1 if (box.misfit > POOR_FIT or is_doubled[place]) else MOVING_MISSES if box.moving_s else RESTING_MISSES
        )
        (dropped if box.misses >= min(patience, box.hits + 1) else kept).append(box)
    boxes = sorted([*fresh, *kept], key=lambda one: -one.score)[:MAX_BOXES]
    is_covered = _any(shares_inside(edges_of(parts), edges_of(boxes)) > 0.6)
    return Merged(boxes, fresh, new, dropped, [one for place, one in enumerate(parts) if not is_covered[place]])


def _any(flags: Array) -> list[bool]:
    """For each row."""
    return list(map(bool, np.count_nonzero(flags, axis=1)))


def _pairs(merits: Array) -> dict[int, int]:
    """For the known boxes that a fresh one continues: by the known box's column, the fresh box's row."""
    pairs = {}
    while merits.size and merits.max() >= SAME_IOU:
        row, column = divmod(int(merits.argmax()), merits.shape[1])
        pairs[column], merits[row], merits[:, column] = row, 0, 0
    return pairs


def _has_gone_behind(box: FollowedBox, fresh: Sequence[FollowedBox]) -> bool:
    """A second box for one object has that object's pace, and so is not taken for a hidden object."""
    if box.hits < 3 or not box.has_moved or box.found_s > HIDDEN_S or box.score < HIDDEN_SCORE:
        return False
    covers = shares_inside(box.paced_edges[None], edges_of(fresh))[0].tolist()
    before = (one for one, share in zip(fresh, covers, strict=True) if share > 0.5 and one.hits > 1)
    return any(math.dist(one.pace, box.pace) > PASSING * box.size for one in before)


def _should_have_seen(known: Sequence[FollowedBox], edges: Array, tiles: Sequence[Tile]) -> list[bool]:
    """For each box, whether a tile showed all of it, and large enough."""
    least_scales = np.array([min(0.8 * box.scale, CLEAR_PX / box.size) for box in known])
    is_sharp = np.array([scale_of(one) for one in tiles]) >= least_scales[:, None]
    is_shown = _any(is_sharp & (shares_inside(edges, np.array([one.edges for one in tiles])) > 0.95))
    # A region lacks the surroundings, so it proves nothing against a box that nobody has doubted.
    is_whole = any(one.edges == (0, 0, *one.frame.size) for one in tiles)
    return [flag and (is_whole or box.doubt > 0) for box, flag in zip(known, is_shown, strict=True)]


def _mark_parts(found: Sequence[Found], known: Sequence[FollowedBox], known_edges: Array) -> None:
    """A region that shows only a person's head and shoulders gives a box for those, which need not touch its edge."""
    boxes = [one.box for one in found]
    larger = [(one.label, one.edges) for one in (*known, *(one.box for one in found if not one.is_cut))]
    labels, edges = np.array([label for label, _ in larger]), np.array([own for _, own in larger]).reshape(-1, 4)
    edges[: len(known)] = known_edges
    is_hidden = shares_inside(edges, np.array([one.tile.edges for one in found], float).reshape(-1, 4)).T < 0.9
    is_alike = np.array([one.label for one in boxes])[:, None] == labels
    is_part = (is_alike & is_hidden & (shares_inside(edges_of(boxes), edges) > 0.7)).any(axis=1)
    for one, flag in zip(found, is_part.tolist(), strict=True):
        one.is_cut |= flag


def _continue(before: FollowedBox, now: FollowedBox) -> None:
    now.velocity, now.rest, now.moving_s, now.hits = (
        before.velocity,
        before.rest,
        before.moving_s,
        before.hits + now.hits,
    )
    now.is_proven, now.has_moved = before.is_proven, before.has_moved
    if before.found_s:
        weight = 1.0 if before.hits < 2 else 1 - math.exp(-before.found_s / PACE_S)
        now.pace = before.pace + weight * ((now.centre - before.found_at) / before.found_s - before.pace)
    if now.label == before.label:
        now.score += EARLIER_SCORE * (before.score - now.score)
    if np.hypot(*(now.centre - before.rest)) > 0.4 * now.size:  # The box was left behind by its object.
        now.rest, now.moving_s = now.centre, MOVING_S
