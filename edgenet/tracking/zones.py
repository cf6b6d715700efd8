"""Which zones an object is in. It is where its feet are: at the middle of its box's lower edge."""

import math
from collections.abc import Mapping, Sequence

from edgenet.tracking.tracks import Sighting

Point = tuple[float, float]

# A change counts once it has lasted so long, and the object has moved by so many of its sizes since the last change.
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
        feet = sighting.centre[0], float(sighting.box[3])
        x, y = (min(1 - INSET, max(INSET, at / max(1, side))) for at, side in zip(feet, frame_size, strict=True))
        zones = tuple(name for name, polygon in self._polygons.items() if is_inside((x, y), polygon))
        self._differs_since_s = math.inf if zones == self.zones else min(self._differs_since_s, at_s)
        has_settled = at_s - self._differs_since_s >= SETTLE_S
        if self._changed_at is None or (has_settled and math.dist(feet, self._changed_at) > LEAST_STEP * sighting.size):
            self.zones, self._changed_at, self._differs_since_s = zones, feet, math.inf
