"""Finds out whether a detector bears a change of scale. One that was trained on a single camera's frames may not."""

from collections.abc import Sequence

import numpy as np

from edgenet.bundle.mosaic import Tile
from edgenet.model.tasks.boxes import SAME_IOU, overlaps, shares_inside
from edgenet.streams.gate.following import FollowedBox
from edgenet.streams.gate.merging import Found, edges_of, scale_of

# A region whose scale differs from the whole frame's by this factor tries the detector.
OTHER_SCALE = 1.3
# Regions are given up after so many failures, if those are also so many times the successes; and for so long.
FAILURES, ODDS, DISTRUST_S = 3, 3, 600.0


class ZoomTrial:
    """A trial is the first region that shows a moving object, after a whole frame has found that object."""

    def __init__(self, whole_scale: float) -> None:
        self._whole_scale, self._untried = whole_scale, list[FollowedBox]()
        self._failures, self._successes, self._distrusted_until_s = 0, 0, 0.0

    def is_trusted(self, now_s: float) -> bool:
        return now_s >= self._distrusted_until_s

    def saw_whole(self, sure: Sequence[FollowedBox]) -> None:
        self._untried = list(sure)

    def judge(self, known: Sequence[FollowedBox], found: Sequence[Found], tiles: Sequence[Tile], now_s: float) -> bool:
        """Takes a look at regions, before its boxes are merged. Returns True if the trials mostly fail."""
        scaled = [one.edges for one in tiles if not 1 / OTHER_SCALE < scale_of(one) / self._whole_scale < OTHER_SCALE]
        self._untried = [box for box in self._untried if box in known]
        for box in [box for box in self._untried if box.moving_s] if scaled else ():
            if shares_inside(box.edges[None], np.array(scaled)).max() > 0.95:
                self._untried.remove(box)
                if (overlaps(box.edges[None], edges_of([one.box for one in found])) >= SAME_IOU).any():
                    self._successes += 1
                else:
                    self._failures += 1
        is_failing = self._failures > ODDS * self._successes
        if is_failing and self._failures >= FAILURES:
            self._failures, self._successes, self._distrusted_until_s = 0, 0, now_s + DISTRUST_S
        return is_failing
