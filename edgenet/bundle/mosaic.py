"""Regions of frames, packed side by side into one input of a detector. Each region has a scale of its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image

from edgenet.bundle.decoding import Size
from edgenet.bundle.pictures import PADDING, Edges, Frame

# A detector whose axes are open gets no smaller input. Some of them keep their best 300 cells, and so need that many.
LEAST_SIDE = 128
# The grey gap between two regions, which keeps the detector from joining what they show.
GUTTER = 8
# How full an input can usually be packed with mosaics, and the least share of it that one mosaic counts for.
FILL, LEAST_LOAD = 0.7, 0.2


class Tile(NamedTuple):
    frame: Frame
    # In pixels of the frame.
    edges: Edges
    # Its top left corner and its size in the mosaic.
    corner: Size
    size: Size


class Mosaic(Frame):
    """A picture that is at the model's scale already, and so is padded and never resized. It is drawn when it runs."""

    def __init__(self, tiles: Sequence[Tile]) -> None:
        self.tiles = tiles
        self.size = extent([one.corner for one in tiles], [one.size for one in tiles])
        self.nbytes = 3 * math.prod(self.size)

    def picture(self, least: Size | None) -> Image.Image:
        canvas = Image.new("RGB", self.size, (PADDING,) * 3)
        for tile in self.tiles:
            canvas.paste(tile.frame.region(tile.edges, tile.size), tile.corner)
        return canvas


@dataclass(frozen=True)
class InputShape:
    """The sizes that a detector takes."""

    size: Size
    # If the model's axes are open, it also takes a smaller input whose sides are multiples of this. Otherwise 0.
    step: int = 0

    def around(self, size: Size) -> Size:
        """The smallest input that holds a picture of that size."""
        if not self.step:
            return self.size
        width, height = (max(LEAST_SIDE, math.ceil(side / self.step) * self.step) for side in size)
        return width, height

    def share(self, size: Size) -> float:
        """The time that a picture of that size takes, as a share of a whole input's time."""
        return math.prod(self.around(size)) / math.prod(self.size)

    def load(self, size: Size) -> float:
        """As `share`, on a busy node. A model with fixed axes is then given several pictures in one input."""
        if self.step:
            return self.share(size)
        return min(1.0, max(LEAST_LOAD, math.prod(size) / math.prod(self.size) / FILL))

    def pack(self, sizes: Sequence[Size]) -> list[Size] | None:
        """A corner for each picture, such that all of them take little room. None if they do not fit in one input."""
        widest, best, least_area = max(width for width, _ in sizes), None, math.inf
        for width in range(self.size[0], widest - 1, -(self.step or 64)):
            corners = _stacked(sizes, width)
            used = extent(corners, sizes)
            if used[1] > self.size[1]:
                break
            if (area := math.prod(self.around(used) if self.step else used)) < least_area:
                best, least_area = corners, area
        return best


def extent(corners: Sequence[Size], sizes: Sequence[Size]) -> Size:
    width, height = (max(at[axis] + size[axis] for at, size in zip(corners, sizes, strict=True)) for axis in (0, 1))
    return width, height


def _stacked(sizes: Sequence[Size], width: int) -> list[Size]:
    """Places the tallest picture first, each into the topmost free space that holds it."""
    corners, free = [(0, 0)] * len(sizes), [(0, 0, width + GUTTER, 1 << 30)]
    for place in sorted(range(len(sizes)), key=lambda place: -sizes[place][1]):
        across, down = sizes[place][0] + GUTTER, sizes[place][1] + GUTTER
        free.remove(space := min(one for one in free if one[2] >= across and one[3] >= down))
        top, left, room_across, room_down = space
        corners[place] = left, top
        free += [(top, left + across, room_across - across, down), (top + down, left, room_across, room_down - down)]
    return corners
