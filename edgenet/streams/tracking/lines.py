"""Finds the lines that an object crosses. As for a zone, an object's position is its feet."""

import math
from collections.abc import Mapping, Sequence

from edgenet.bundle.decoding import Size
from edgenet.fabric.wire.events import Crossing
from edgenet.streams.tracking.tracks import Sighting
from edgenet.streams.tracking.zones import Point

# A crossing counts once the object is clear of the line, by this many of its sizes or this share of the frame.
CLEAR_SIZES, CLEAR_SHARE = 0.25, 0.04
# The share of that distance which is enough where the object has no more room.
CRAMPED = 0.2


class LineState:
    """One object's side of each line. A box that lingers or jitters on a line stays on the side it came from."""

    def __init__(self, lines: Mapping[str, Sequence[Point]]) -> None:
        self._lines = lines
        # By line: whether the object was last clear of it on its right. And its last position, along and across the
        # line, with whether it last passed between the line's ends.
        self._is_right: dict[str, bool] = {}
        self._last: dict[str, tuple[float, float, bool]] = {}

    def see(self, sighting: Sighting, frame_size: Size) -> list[Crossing]:
        feet, crossings = (sighting.centre[0], sighting.box[3]), []
        margin = min(CLEAR_SIZES * sighting.size, CLEAR_SHARE * max(frame_size))
        for name, ends in self._lines.items():
            along, across = _place(feet, ends, frame_size)
            was_along, was_across, is_between = self._last.get(name, (along, across, False))
            if (across > 0) != (was_across > 0):
                is_between = 0 <= was_along + (along - was_along) * was_across / (was_across - across) <= 1
            self._last[name] = along, across, is_between
            # An object that is first seen near the line, or whose feet leave the frame there, cannot get any clearer.
            is_cramped = name not in self._is_right or feet[1] >= frame_size[1] - 2
            if abs(across) >= (CRAMPED if is_cramped else 1) * margin:
                if is_between and self._is_right.get(name, across > 0) != (across > 0):
                    crossings.append(Crossing(line=name, direction="in" if across > 0 else "out"))
                self._is_right[name] = across > 0
        return crossings


def _place(point: Point, ends: Sequence[Point], frame_size: Size) -> tuple[float, float]:
    """How far along the line the point is, from 0 to 1 between its ends; and how many pixels to the line's right."""
    (x0, y0), (x1, y1) = ((x * frame_size[0], y * frame_size[1]) for x, y in ends)
    across, down, x, y = x1 - x0, y1 - y0, point[0] - x0, point[1] - y0
    length = max(1e-6, math.hypot(across, down))
    return (x * across + y * down) / length**2, (across * y - down * x) / length
