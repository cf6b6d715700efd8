"""Between the detector's looks, each box follows its own pixels.

A box keeps a small grid of samples of its object. In the next frame the box goes to where those samples fit best, near
the place that its speed predicts. All boxes are matched at once, as NumPy's calls cost more than their arithmetic.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from edgenet.model.tasks.boxes import Array

# The samples across a box, and how many samples' distance the search reaches to each side.
SAMPLES, REACH = 12, 7
# The sizes that a box may take from one frame to the next, as factors.
GROWTH = np.array([1 / 1.08, 1, 1.08], np.float32)
# The share of the measured growth that a box takes on. The measure is noisy.
GROWTH_GAIN = 0.8
# The share of the samples that each frame renews while the object moves.
RENEWAL = 0.5
# The cost of a place at the edge of the search, as a share of the object's contrast. It settles ties.
DETOUR = 0.25
# An object counts as moving for so long after it last went this share of its size.
MOVING_S, MOVED = 1.5, 0.1

_PROFILE = np.sin(np.pi * (np.arange(SAMPLES) + 1) / (SAMPLES + 1))
# The samples near the middle count most, as those near the edges often show the background.
_WEIGHTS = (np.outer(_PROFILE, _PROFILE).ravel() / _PROFILE.sum() ** 2).astype(np.float32)
_STEPS = np.arange(-REACH, REACH + 1)
_DETOURS = (DETOUR * (_STEPS[:, None] ** 2 + _STEPS**2) / REACH**2).astype(np.float32)


@dataclass(slots=True, eq=False)
class FollowedBox:
    label: int
    score: float
    # In pixels of the frame. The box may reach beyond the frame.
    edges: Array
    # The scale at which the detector last found it. A look at a much smaller scale may well miss it.
    scale: float
    samples: Array = field(default_factory=lambda: np.zeros(0))
    # In pixels a second.
    velocity: Array = field(default_factory=lambda: np.zeros(2))
    # How far the box is likely to have drifted off its object since the last look; and that summed over time.
    doubt: float = 0.0
    debt_s: float = 0.0
    # How badly the samples fitted in the last frame, as a share of their contrast.
    misfit: float = 0.0
    # The looks that have found it, and those since that should have.
    hits: int = 1
    misses: int = 0
    # Where it last rested, and for how much longer it counts as moving.
    rest: Array = field(default_factory=lambda: np.zeros(2))
    moving_s: float = 0.0
    has_moved: bool = False
    # Where and how long ago the detector last found it; and its velocity from look to look, which drifts less.
    found_at: Array = field(default_factory=lambda: np.zeros(2))
    found_s: float = 0.0
    pace: Array = field(default_factory=lambda: np.zeros(2))
    # It has gone behind another object, so it keeps its pace and does not follow the pixels.
    is_hidden: bool = False
    # It has moved, or it does not owe its finding to a zoom.
    is_proven: bool = False

    @property
    def size(self) -> float:
        """The side of a square of its area."""
        left, top, right, bottom = self.edges.tolist()
        return math.sqrt((right - left) * (bottom - top))

    @property
    def centre(self) -> Array:
        centre: Array = (self.edges[:2] + self.edges[2:]) / 2
        return centre

    @property
    def paced_edges(self) -> Array:
        """Where the box would be if it had kept its pace since the detector last found it."""
        edges: Array = self.edges + np.tile(self.found_at + self.pace * self.found_s - self.centre, 2)
        return edges


class Follower:
    """One frame's brightness, at a reduced size."""

    def __init__(self, grey: Array, pixel_px: float) -> None:
        self._grey, self._pixel_px = grey, pixel_px

    def start(self, boxes: Sequence[FollowedBox]) -> None:
        """Takes the samples of boxes that the detector has just found in this frame."""
        if boxes:
            centres, sides = _centres_and_sides(boxes)
            for box, samples in zip(boxes, self._sample(centres, sides, 0), strict=True):
                box.samples = samples.ravel()

    def follow(self, boxes: Sequence[FollowedBox], gap_s: float) -> None:
        """Moves the boxes from the last frame to this one."""
        if not boxes:
            return
        before, sides = _centres_and_sides(boxes)
        samples = np.array([one.samples for one in boxes])
        contrasts = np.abs(samples - (samples @ _WEIGHTS)[:, None]) @ _WEIGHTS + 4
        centres = before + np.array([one.velocity for one in boxes], np.float32) * gap_s
        windows = sliding_window_view(self._sample(centres, sides, REACH), (SAMPLES, SAMPLES), (1, 2))
        differences = windows.reshape(len(boxes), -1, SAMPLES**2) - samples[:, None]
        costs = (np.abs(differences, out=differences) @ _WEIGHTS).reshape(-1, *_DETOURS.shape)
        centres += (_lowest(costs / contrasts[:, None, None] + _DETOURS) - REACH) * sides / SAMPLES
        resized = self._sample(centres.repeat(3, 0), (sides[:, None] * GROWTH[:, None]).reshape(-1, 2), 0)
        resized = resized.reshape(len(boxes), 3, -1)
        misfits = np.abs(resized - samples[:, None]) @ _WEIGHTS / contrasts[:, None]
        # Any smaller box fits an object of one colour just as well, so another size must fit better.
        is_resized = misfits.min(axis=1) < misfits[:, 1] - 0.002
        growths = (GROWTH_GAIN * _vertex(*misfits.T) * is_resized)[:, None]
        halves = sides * GROWTH[2] ** growths / 2
        # The samples at the new size lie between those of the sizes that were tried.
        newest = resized[:, 1] + np.abs(growths) * (np.where(growths > 0, resized[:, 2], resized[:, 0]) - resized[:, 1])
        edges, steps = np.concatenate([centres - halves, centres + halves], axis=1), centres - before
        distances = np.abs(steps / sides).sum(axis=1).tolist()
        for place, box in enumerate(boxes):
            if box.is_hidden:
                box.edges, box.doubt = box.paced_edges, box.doubt + gap_s
                continue
            box.misfit, distance = float(misfits[place, 1]), distances[place]
            box.doubt += 0.5 * box.misfit * (distance + gap_s) + 0.1 * distance
            if not box.moving_s and distance < MOVED / 2:  # Something passes before it, or the light has changed.
                continue
            box.edges = edges[place].astype(float)
            box.velocity += 0.7 * (steps[place] / gap_s - box.velocity)
            box.samples = samples[place] + RENEWAL * (newest[place] - samples[place])
            if math.dist(centres[place], box.rest) > MOVED * box.size:
                box.rest, box.moving_s = centres[place], MOVING_S

    def _sample(self, centres: Array, sides: Array, margin: int) -> Array:
        """For each box, a grid of bilinear samples that reaches `margin` samples beyond the box."""
        offsets = (np.arange(-margin, SAMPLES + margin, dtype=np.float32) + 0.5) / SAMPLES - 0.5
        height, width = self._grey.shape
        places = (centres[:, :, None] + sides[:, :, None] * offsets) / self._pixel_px - 0.5
        places = places.clip(0, np.array([[width - 1.01], [height - 1.01]], np.float32))
        whole = places.astype(np.intp)
        parts = (places - whole).astype(np.float32)
        first, across, down = whole[:, 1, :, None] * width + whole[:, 0, None], parts[:, 0, None], parts[:, 1, :, None]
        flat = self._grey.ravel()
        upper, lower = (flat[at] * (1 - across) + flat[at + 1] * across for at in (first, first + width))
        sampled: Array = upper + (lower - upper) * down
        return sampled


def _centres_and_sides(boxes: Sequence[FollowedBox]) -> tuple[Array, Array]:
    edges = np.array([one.edges for one in boxes], np.float32)
    return (edges[:, :2] + edges[:, 2:]) / 2, edges[:, 2:] - edges[:, :2]


def _lowest(costs: Array) -> Array:
    """The column and the row of each table's lowest cost, to a fraction of a step."""
    count, side, _ = costs.shape
    rows, columns = (one.clip(1, side - 2) for one in np.divmod(costs.reshape(count, -1).argmin(axis=1), side))
    each, near = np.arange(count), np.array([[-1], [0], [1]])
    across, down = _vertex(*costs[each, rows, columns + near]), _vertex(*costs[each, rows + near, columns])
    return np.stack([columns + across, rows + down], axis=1).astype(np.float32)


def _vertex(before: Array, middle: Array, after: Array) -> Array:
    """Where a V through three costs has its tip, from -1 at the first cost to 1 at the last."""
    slopes = np.maximum(np.maximum(before, after) - middle, 1e-3)
    tips: Array = ((before - after) / (2 * slopes)).clip(-1, 1)
    return tips
