"""The track of one object, and the interface that trackers implement."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from edgenet.fabric.wire.results import PixelBox

# The time constant for smoothing the measured velocity.
SMOOTHING_S = 0.3
# An object has moved once it is this many of its own sizes from where it last rested.
MOVED = 0.25


class Sighting(NamedTuple):
    label: str
    score: float
    # A classifier gives no box.
    box: PixelBox = (0, 0, 0, 0)
    # False for a box that a gate has carried on from a single look. More frames with it are no more evidence.
    is_confirmed: bool = True

    @property
    def centre(self) -> tuple[float, float]:
        return (self.box[0] + self.box[2]) / 2, (self.box[1] + self.box[3]) / 2

    @property
    def size(self) -> float:
        """The side of a square with the same area as the box."""
        return math.sqrt(max(1, self.box[2] - self.box[0]) * max(1, self.box[3] - self.box[1]))


class Track:
    def __init__(self, number: int, first: Sighting, at_s: float) -> None:
        self.number, self.last = number, first
        self.first_s = self.seen_s = self.moved_s = at_s
        self._rest = first.centre
        # In pixels a second.
        self.velocity = np.zeros(2)
        # Counts of frames: with the object, with the object at `min_score` or more, and since it was last seen.
        self.hits = self.sure_hits = self.misses = 0
        self.is_confirmed = False
        # By label: the sum of the scores, and the best score.
        self.votes: defaultdict[str, float] = defaultdict(float)
        self.best: defaultdict[str, float] = defaultdict(float)

    def see(self, sighting: Sighting, at_s: float, is_sure: bool) -> None:
        if (gap_s := at_s - self.seen_s) > 0:
            measured = np.subtract(sighting.centre, self.last.centre) / gap_s
            self.velocity += (measured - self.velocity) * (1 if self.hits == 1 else 1 - math.exp(-gap_s / SMOOTHING_S))
        if math.dist(sighting.centre, self._rest) > MOVED * sighting.size:
            self._rest, self.moved_s = sighting.centre, at_s
        self.last, self.seen_s = sighting, at_s
        self.hits, self.misses = self.hits + 1, 0
        if is_sure:
            self.sure_hits += 1
        self.votes[sighting.label] += sighting.score
        self.best[sighting.label] = max(self.best[sighting.label], sighting.score)

    def has_stayed(self, least_s: float) -> bool:
        """Needs two confident frames, since one may be a false detection. If `least_s` is 0, one frame is enough."""
        return self.sure_hits >= (2 if least_s > 0 else 1) and self.seen_s - self.first_s >= least_s

    @property
    def label(self) -> str:
        return max(self.votes, key=self.votes.__getitem__)


class Tracker(Protocol):
    def update(self, sightings: Sequence[Sighting], at_s: float) -> tuple[Sequence[Track | None], list[Track]]:
        """Takes a frame's sightings, the surest first. Returns the track of each, and the tracks that have ended."""
