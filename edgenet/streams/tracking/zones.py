"""Which zones an object is in. It is where its feet are: at the middle of its box's lower edge."""

import math
from collections.abc import Mapping, Sequence

from edgenet.streams.tracking.tracks import Sighting

Point = tuple[float, float]

# A change counts at once if the object is clear of the border: by so many of its sizes, or this share of the frame.
CLEAR_SIZES, CLEAR_SHARE = 0.15, 0.015
# Otherwise it must have lasted so long, and the object have moved by so many of its sizes since the last change.
SETTLE_S, LEAST_STEP = 0.2, 0.3
# A box that the frame cuts off stands on the frame's very edge, which a zone that is drawn up to that edge must hold.
INSET = 0.005


def is_inside(point: Point, polygon: Sequence[Point]) -> bool:
    """A ray from a point inside crosses an odd number of sides."""
    x, y = point
    sides = zip(polygon, [*polygon[1:], polygon[0]], strict=True)
    return (
        sum(x < x0 + (y - y0) * (x1 - x0) / (y1 - y0) for (x0, y0), (x1, y1) in sides if (y0 > y) != (y1 > y)) % 2 == 1
    )


class Whereabouts:
    """One object's. A box that trembles on a border changes nothing."""

    def __init__(self, polygons: Mapping[str, Sequence[Point]]) -> None:
        self._polygons = polygons
        self.zones: tuple[str, ...] = ()
        self._changed_at: Point | None = None
        self._differs_since_s = math.inf

    def see(self, sighting: Sighting, frame_size: tuple[int, int], at_s: float) -> None:
        x, y = feet = sighting.centre[0], float(sighting.box[3])
        if (zones := self._zones_at(feet, frame_size)) == self.zones and self._changed_at:
            self._differs_since_s = math.inf
            return
        self._differs_since_s = min(self._differs_since_s, at_s)
        margin = min(CLEAR_SIZES * sighting.size, CLEAR_SHARE * max(frame_size))
        around = ((x - margin, y), (x + margin, y), (x, y - margin), (x, y + margin))
        has_settled = at_s - self._differs_since_s >= SETTLE_S
        if (
            self._changed_at is None
            or all(self._zones_at(point, frame_size) == zones for point in around)
            or (has_settled and math.dist(feet, self._changed_at) > LEAST_STEP * sighting.size)
        ):
            self.zones, self._changed_at, self._differs_since_s = zones, feet, math.inf

    def _zones_at(self, pixel: Point, frame_size: tuple[int, int]) -> tuple[str, ...]:
        x, y = (min(1 - INSET, max(INSET, at / max(1, side))) for at, side in zip(pixel, frame_size, strict=True))
        return tuple(name for name, polygon in self._polygons.items() if is_inside((x, y), polygon))
