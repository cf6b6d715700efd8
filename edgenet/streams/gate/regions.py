"""Chooses the regions that the detector is shown: their places, their scales, and how they fill its inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgenet.bundle.decoding import Size
from edgenet.bundle.mosaic import InputShape, Mosaic, Tile
from edgenet.bundle.pictures import Edges, Frame
from edgenet.model.tasks.boxes import Array

# The size in the detector's input at which an object is shown, and the least at which a detector can be relied on.
OBJECT_PX, CLEAR_PX = 56.0, 36.0
# An object that is large in the whole frame is shrunk by less, as that keeps apart people who hide each other.
LARGE = 0.7
# The surroundings that are shown on each side of an object: a share of its size, and some pixels of the input.
MARGIN, MARGIN_PX = 0.25, 14.0
# The least side of a region in the input. With less of its surroundings, a pigeon is soon taken for a person.
LEAST_PX = 128.0
# Two regions become one if that takes at most so many times their room.
JOINING = 1.1
# A sweep for far objects zooms in up to so many times, if that is at least the second figure. Its regions overlap.
SWEEP_ZOOM, LEAST_SWEEP_ZOOM, SWEEP_OVERLAP = 2.5, 1.7, 0.12
# The usual size of objects is learnt for so many parts across the view, and as many down.
PARTS = 8


@dataclass(slots=True)
class Region:
    # In pixels of the frame.
    edges: Edges
    # Pixels of the input for each pixel of the frame.
    scale: float

    @property
    def size(self) -> Size:
        left, top, right, bottom = self.edges
        return max(1, round((right - left) * self.scale)), max(1, round((bottom - top) * self.scale))

    @property
    def area(self) -> int:
        return math.prod(self.size)


class Regions:
    """For one size of frame and one detector."""

    def __init__(self, frame: Size, shape: InputShape) -> None:
        self._frame, self.shape = frame, shape
        self.whole = Region((0, 0, *frame), min(side / own for side, own in zip(shape.size, frame, strict=True)))
        self._most_scale = max(1.0, self.whole.scale)
        # The logarithm of the usual size in each part. NaN where no object has been seen.
        self._usual = np.full((PARTS, PARTS), np.nan)

    def cost(self, region: Region) -> float:
        """As a share of a whole input's time, if other regions share the input."""
        return region.area / math.prod(self.shape.size) if self.shape.step else 1.0

    def saw(self, edges: Array, size: float) -> None:
        part = self._part_of(edges)
        before = self._usual[part]
        self._usual[part] = math.log(size) if math.isnan(before) else before + 0.1 * (math.log(size) - before)

    def _part_of(self, edges: Array) -> tuple[int, int]:
        column, row = (int(PARTS * (edges[axis] + edges[axis + 2]) / 2 / self._frame[axis]) for axis in (0, 1))
        return min(max(row, 0), PARTS - 1), min(max(column, 0), PARTS - 1)

    def around_movement(self, edges: Array, widening: float = 1.0, is_sharp: bool = False) -> Region:
        """The movement may be only a part of an object, so the region also holds an object of the usual size there."""
        usual = self._usual[self._part_of(edges)]
        centre, halves = (edges[:2] + edges[2:]) / 2, (edges[2:] - edges[:2]) / 2
        halves = widening * np.maximum(halves, 0 if math.isnan(usual) else math.exp(usual) / 2)
        return self.around(np.concatenate([centre - halves, centre + halves]), is_sharp, 1.5 * MARGIN)

    def around(self, edges: Array, is_sharp: bool = False, margin: float = MARGIN) -> Region:
        """With `is_sharp`, as after a look that found nothing, the scale is at least the whole frame's."""
        left, top, right, bottom = edges.tolist()
        size = math.sqrt((right - left) * (bottom - top))
        scale = min(max(OBJECT_PX / size, math.sqrt(LARGE * OBJECT_PX / size * self.whole.scale)), self._most_scale)
        scale = max(scale, self.whole.scale) if is_sharp else scale
        spare, spans = margin * size + MARGIN_PX / scale, []
        for low, high, side in ((left, right, self._frame[0]), (top, bottom, self._frame[1])):
            length = min(side, int(max(high - low + 2 * spare, LEAST_PX / scale)))
            start = min(max(0, round((low + high - length) / 2)), side - length)
            spans.append((start, start + length))
        (left, right), (top, bottom) = spans
        return self._fitted((left, top, right, bottom), scale)

    def holding(self, region: Region, boxes: Array) -> Region:
        """The region, widened so that it cuts none of those boxes."""
        spare = MARGIN_PX / region.scale
        left, top = np.minimum(region.edges[:2], boxes[:, :2].min(axis=0) - spare).clip(0).astype(int).tolist()
        right, bottom = (
            np.maximum(region.edges[2:], boxes[:, 2:].max(axis=0) + spare).clip(0, self._frame).astype(int).tolist()
        )
        return self._fitted((left, top, right, bottom), region.scale)

    def _fitted(self, edges: Edges, scale: float) -> Region:
        left, top, right, bottom = edges
        return Region(edges, min(scale, self.shape.size[0] / (right - left), self.shape.size[1] / (bottom - top)))

    def joined(self, regions: Sequence[Region]) -> list[Region]:
        """The regions keep their order, and one that is joined takes the earlier place."""
        kept: list[Region] = []
        for region in regions:
            place = len(kept)
            while partner := next(
                ((at, both) for at, one in enumerate(kept) if (both := self._both(one, region))), None
            ):
                place, region = min(place, partner[0]), partner[1]
                del kept[partner[0]]
            kept.insert(place, region)
        return kept

    def _both(self, one: Region, other: Region) -> Region | None:
        a, b, scale = one.edges, other.edges, max(one.scale, other.scale)
        if a[0] > b[2] or b[0] > a[2] or a[1] > b[3] or b[1] > a[3]:
            return None
        both = self._fitted((min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3])), scale)
        return both if both.area <= JOINING * (one.area + other.area) and both.scale > 0.8 * scale else None

    def sweep(self) -> list[Region]:
        """Regions that cover the view at a larger scale. There are none if the whole frame is shown large enough."""
        scale = min(1.0, SWEEP_ZOOM * self.whole.scale)
        if scale < LEAST_SWEEP_ZOOM * self.whole.scale:
            return []
        spans = []
        for side, room in zip(self._frame, self.shape.size, strict=True):
            count = max(1, math.ceil((side * scale / room - SWEEP_OVERLAP) / (1 - SWEEP_OVERLAP) - 0.2))
            length = side / (count - (count - 1) * SWEEP_OVERLAP)
            starts = [at * length * (1 - SWEEP_OVERLAP) for at in range(count)]
            spans.append([(round(start), round(start + length)) for start in starts])
        return [self._fitted((left, top, right, bottom), scale) for top, bottom in spans[1] for left, right in spans[0]]

    def packed(self, frame: Frame, needed: Sequence[Region], spare: Sequence[Region] = ()) -> list[Mosaic]:
        """Inputs that hold the needed regions, and as many of the spare ones as fit into them."""
        groups: list[tuple[list[Region], list[Size]]] = []
        if corners := self.shape.pack([one.size for one in needed]):
            groups, needed = [(list(needed), corners)], []
        for place, region in enumerate([*needed, *spare]):
            for at, (group, _) in enumerate(groups):
                if corners := self.shape.pack([one.size for one in (*group, region)]):
                    groups[at] = [*group, region], corners
                    break
            else:
                if place < len(needed):
                    groups.append(([region], [(0, 0)]))
        return [
            Mosaic([Tile(frame, one.edges, at, one.size) for one, at in zip(*group, strict=True)]) for group in groups
        ]
