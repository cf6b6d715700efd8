"""Finds where a view has changed since the detector last looked at it.

Each cell of a thumbnail learns how much it changes when nothing happens, which covers noise, leaves and water. A place
where the detector keeps finding nothing, such as a clock, has to wait longer and longer for its next look.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from edgenet.bundle.decoding import Size
from edgenet.model.tasks.boxes import Array

# A cell has changed if it differs by so many levels of 255, plus so many times its usual difference.
LEAST_CHANGE, DEVIATIONS = 9.0, 3.5
# Colour has a narrower range than brightness. A red coat may be just as bright as the road behind it.
COLOUR_WEIGHT = 1.5
# The time over which a cell learns its usual difference; and over which the reference follows slow changes of light.
DEVIATION_S, REFERENCE_S = 6.0, 3.0
# A change of light is taken to be even over a square of so many cells, and to be within this factor.
LIGHT_CELLS, MOST_GAIN = 16, 1.6
# If over this share of the cells have changed, the mount may be shaking. Over the second share, the view has changed.
SHAKE_SHARE, MUCH_SHARE = 0.04, 0.35
# Movement is grouped in blocks of so many cells across. A block moves if so many of its cells have changed.
BLOCK, LEAST_CELLS = 4, 2
# The time over which a block forgets the looks that found nothing there.
FORGET_S = 30.0

Polygon = Sequence[tuple[float, float]]


@dataclass(slots=True)
class Movement:
    """Neighbouring blocks that have changed."""

    # In pixels of the frame.
    edges: Array
    blocks: tuple[Array, Array]
    cells: int
    # How long it has waited for the detector.
    age_s: float
    # How many looks at this place have lately found nothing.
    false_alarms: float


class Motion:
    def __init__(self, cells: Array, cell_px: float, frame: Size, masks: Sequence[Polygon]) -> None:
        """`cells` is the first thumbnail: Y, Cb and Cr, each in rows and columns. No movement counts within `masks`."""
        self._cell_px, self._frame = cell_px, frame
        self._cells = _in_whole_squares(cells)
        self._reference = self._cells.copy()
        rows, columns = self._cells.shape[1:]
        self._deviation, self._learnt_s = np.zeros((rows, columns), np.float32), 0.0
        self.changed, self._is_explained = np.zeros((rows, columns), bool), np.zeros((rows, columns), bool)
        self._age_s, self._false_alarms = (np.zeros((rows // BLOCK, columns // BLOCK)) for _ in range(2))
        watched = Image.new("1", (columns, rows))
        pen, (across, down) = ImageDraw.Draw(watched), (side / cell_px for side in frame)
        pen.rectangle((0, 0, cells.shape[2] - 1, cells.shape[1] - 1), fill=1)
        for mask in masks:
            pen.polygon([(x * across, y * down) for x, y in mask], fill=0, outline=0)
        self._is_watched = np.array(watched)
        self._has_any = self.has_much_changed = False

    def compare(self, cells: Array, gap_s: float) -> None:
        """Takes the next thumbnail. `explain` and then `movements` follow, for the same frame."""
        previous, cells = self._cells, _in_whole_squares(cells)
        self._cells = cells
        self._gap_s, self._difference = gap_s, cells - self._reference
        distances = np.abs(self._difference)
        tolerance = DEVIATIONS * self._deviation + LEAST_CHANGE
        colour = COLOUR_WEIGHT * np.maximum(distances[1], distances[2])
        distance = np.maximum(distances[0], colour)
        changed = (distance > tolerance) & self._is_watched
        if np.count_nonzero(changed) > 4 * LEAST_CELLS:
            lit = self._relit_reference()
            distance = np.maximum(np.minimum(distances[0], np.abs(cells[0] - lit)), colour)
            changed &= distance > tolerance
            if np.count_nonzero(changed) > SHAKE_SHARE * changed.size:
                low, high = _nearby(lit, np.minimum), _nearby(lit, np.maximum)
                changed &= (np.maximum(low - cells[0], cells[0] - high) > tolerance) | (colour > 2 * tolerance)
        self.changed, self._has_any = changed, bool(changed.any())
        # A changed cell learns only from its flicker, or a visitor who stands still would become the usual thing. The
        # difference is cut off, so that an object that passes teaches a cell little.
        if self._has_any:
            np.abs(cells[0] - previous[0], out=distance, where=changed)
        self._usual = np.minimum(distance, tolerance if self._learnt_s > 1 else 3 * tolerance)
        self._is_explained[:] = False

    def _relit_reference(self) -> Array:
        """The reference's brightness in the present light, as under a cloud or after a jump of the exposure."""
        now, before = (_sums(one[0], LIGHT_CELLS) + LIGHT_CELLS**2 for one in (self._cells, self._reference))
        gains = (now / before).clip(1 / MOST_GAIN, MOST_GAIN)
        lit: Array = self._reference[0] * gains.repeat(LIGHT_CELLS, 0).repeat(LIGHT_CELLS, 1)
        return lit

    def changed_share(self, edges: Array) -> float:
        if not self._has_any:
            return 0.0
        inside = self.changed[self._slices(edges, self._cell_px)]
        count = np.count_nonzero(inside)
        return float(count / inside.size) if count >= LEAST_CELLS else 0.0

    def explain(self, edges: Array) -> None:
        """A known object moves here, so the change is no news."""
        self._is_explained[self._slices(edges, self._cell_px)] = True
        self._false_alarms[self._slices(edges, self._cell_px * BLOCK)] *= 0.7

    def movements(self) -> list[Movement]:
        """What has changed and has not been explained. This also learns from the frame."""
        gap_s, is_free = self._gap_s, ~self._is_explained
        self._learnt_s += gap_s
        rate = gap_s / min(self._learnt_s, max(gap_s, DEVIATION_S))
        self._deviation += np.float32(rate) * (self._usual - self._deviation) * is_free
        # A change stays a change until the detector has seen it, however long that takes.
        pull = np.float32(min(1.0, gap_s / REFERENCE_S)) * ~self.changed
        self._reference += self._difference * np.where(is_free, pull, np.float32(1))
        self._false_alarms *= math.exp(-gap_s / FORGET_S)
        self.changed &= is_free
        self.has_much_changed = int(np.count_nonzero(self.changed)) > MUCH_SHARE * self.changed.size
        before_s, self._age_s = self._age_s, np.zeros_like(self._age_s)
        if not self._has_any or self.has_much_changed:
            return []
        counts, found = _sums(self.changed.view(np.uint8), BLOCK), []
        # A movement keeps its age as it goes from block to block.
        before_s = _nearby(before_s, np.maximum)
        for rows, columns in _groups(counts >= LEAST_CELLS):
            self._age_s[rows, columns] = age_s = float(before_s[rows, columns].max()) + gap_s
            corners = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
            edges = np.minimum(corners * (self._cell_px * BLOCK), self._frame * 2)
            weights = counts[rows, columns]
            # The blocks that are seldom wrong count most, so that a person before a tree is not taken for the tree.
            trust = weights @ (1 / (1 + self._false_alarms[rows, columns])) / (cells := int(weights.sum()))
            found.append(Movement(edges, (rows, columns), cells, age_s, float(1 / trust - 1)))
        return found

    def looked_at(self, edges: Array) -> None:
        """The detector has seen this part of the present frame."""
        inside = (slice(None), *self._slices(edges, self._cell_px))
        self._reference[inside] = self._cells[inside]
        self._age_s[self._slices(edges, self._cell_px * BLOCK)] = 0

    def found_nothing(self, movement: Movement) -> None:
        is_near = np.zeros_like(self._false_alarms)
        is_near[movement.blocks] = 1
        self._false_alarms += (is_near + _nearby(is_near, np.maximum)) / 2

    @staticmethod
    def _slices(edges: Array, unit_px: float) -> tuple[slice, slice]:
        left, top, right, bottom = (max(0.0, edge / unit_px) for edge in edges.tolist())
        return slice(int(top), math.ceil(bottom)), slice(int(left), math.ceil(right))


def _in_whole_squares(cells: Array) -> Array:
    _, rows, columns = cells.shape
    padded = np.zeros((3, rows + -rows % LIGHT_CELLS, columns + -columns % LIGHT_CELLS), np.float32)
    padded[:, :rows, :columns] = cells
    return padded


def _sums(values: Array, side: int) -> Array:
    """Of each square with that side."""
    rows, columns = values.shape
    sums: Array = values.reshape(-1, side, columns).sum(axis=1, dtype=np.float32).reshape(-1, side) @ np.ones(
        side, np.float32
    )
    return sums.reshape(rows // side, -1)


def _nearby(values: Array, choose: np.ufunc) -> Array:
    """The least or the greatest of each value and its eight neighbours."""
    for _ in range(2):
        wider = values.copy()
        choose(wider[1:], values[:-1], out=wider[1:])
        choose(wider[:-1], values[1:], out=wider[:-1])
        values = wider.T
    return values


def _groups(is_set: Array) -> Iterator[Array]:
    """The rows and the columns of each group of set places that touch each other."""
    left = set(map(tuple, np.argwhere(is_set).tolist()))
    while left:
        group = [left.pop()]
        for row, column in group:
            near = left.intersection([(row + down, column + across) for down in (-1, 0, 1) for across in (-1, 0, 1)])
            left -= near
            group += near
        yield np.array(group).T
