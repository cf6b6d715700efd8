"""The accuracy floor: how often early answers agree with the last exit's, learnt with no labels from a few inputs."""

import math
from collections import deque
from collections.abc import Sequence

from edgenet.core.ladder import Ladder
from edgenet.wire.messages import Verdict

WINDOW, MIN_AUDITS, RECENT = 400, 40, 30
# The share of a busy node's time that audits get, so that the floor is still known under constant load.
BUSY_SHARE = 0.1


class Agreement:
    def __init__(self, ladder: Ladder, wanted: float) -> None:
        self._ladder, self._wanted = ladder, wanted
        # For each audited input, whether each rung's answer would have been the last exit's.
        self._audits: deque[list[bool]] = deque(maxlen=WINDOW)
        self._rung = len(ladder.rungs) - 1
        self.measured: float | None = None

    @property
    def floor(self) -> float:
        """The lowest height that keeps the agreement; the top until enough is known."""
        return self._ladder.heights[self._rung]

    @property
    def is_short(self) -> bool:
        """Even the topology's own thresholds agree too seldom, beyond doubt."""
        return self.measured is not None and self.measured + 2 * _error(self.measured, len(self._audits)) < self._wanted

    def add(self, verdicts: Sequence[Verdict | None]) -> bool:
        """Takes what every exit said of one input. True if the scene has changed, and the older audits are dropped."""
        self._audits.append([_agrees(verdicts, thresholds) for thresholds in self._ladder.rungs])
        has_changed = self._has_changed()
        if has_changed:
            self._audits = deque(list(self._audits)[-RECENT:], maxlen=WINDOW)
        count, self._rung, self.measured = len(self._audits), len(self._ladder.rungs) - 1, None
        if count >= MIN_AUDITS:
            shares = [sum(column) / count for column in zip(*self._audits, strict=True)]
            while self._rung and shares[self._rung - 1] - 2 * _error(shares[self._rung - 1], count) >= self._wanted:
                self._rung -= 1
            self.measured = shares[self._rung]
        return has_changed

    def _has_changed(self) -> bool:
        agreed = [audit[self._rung] for audit in self._audits]
        older, recent = agreed[:-RECENT], agreed[-RECENT:]
        if len(older) < MIN_AUDITS:
            return False
        share = sum(agreed) / len(agreed)
        error = math.hypot(_error(share, len(older)), _error(share, RECENT))
        return sum(older) / len(older) - sum(recent) / RECENT > 4 * error


def _agrees(verdicts: Sequence[Verdict | None], thresholds: Sequence[float]) -> bool:
    last = verdicts[-1]
    taken = next((one for one, high in zip(verdicts, thresholds, strict=False) if one and one.confidence > high), last)
    return taken is not None and last is not None and taken.label == last.label


def _error(share: float, count: int) -> float:
    return math.sqrt((share * (1 - share) + 1 / count) / count)
