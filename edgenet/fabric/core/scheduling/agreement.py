"""The accuracy floor. It measures, on a sample of unlabelled inputs, how often early answers match the last exit."""

import math
from collections import deque
from collections.abc import Sequence

from edgenet.fabric.core.scheduling.thresholds import ThresholdTable
from edgenet.fabric.wire.messages import Verdict
from edgenet.model.tasks.task import Task, leaves_at

WINDOW, MIN_AUDITS = 400, 40
# A change of scene is detected as a rise, by this factor, in the odds that an answer disagrees.
CHANGE = 2.5
# Levels of evidence for a change of scene, as log likelihood ratios. Above DOUBT, more inputs are audited. Above
# LIKELY, the floor follows the newest audits. Above CERTAIN, the older audits are dropped.
DOUBT, LIKELY, CERTAIN = 1.5, 3.5, 9.0


class Agreement:
    def __init__(self, table: ThresholdTable, wanted: float, task: Task) -> None:
        self._table, self._wanted, self._task = table, wanted, task
        # For each audited input and each row of thresholds: how well that row's answer agrees with the last exit.
        self._audits: deque[list[float]] = deque(maxlen=WINDOW)
        self._row = len(table.rows) - 1
        # The measured agreement at the floor's row. None until there are enough audits.
        self.measured: float | None = None
        # For each audited input that got an answer: how well that answer agrees with the last exit.
        self._given: deque[float] = deque(maxlen=WINDOW)
        self.is_in_doubt = True

    @property
    def floor(self) -> float:
        """The lowest height that keeps the wanted agreement, or the top height until there are enough audits."""
        return self._table.heights[self._row]

    @property
    def given(self) -> float | None:
        """The agreement of the answers that the source really gave, once enough of them have been audited."""
        return sum(self._given) / len(self._given) if len(self._given) >= MIN_AUDITS else None

    def add_answer(self, answer: Verdict, last: Verdict) -> None:
        self._given.append(self._task.agree(answer, last))

    @property
    def is_short(self) -> bool:
        """Whether the agreement is clearly too low, even at the topology's own thresholds."""
        return self.measured is not None and self.measured + 2 * _error(self.measured, len(self._audits)) < self._wanted

    def add(self, verdicts: Sequence[Verdict | None]) -> bool:
        """Adds every exit's verdict for one input. Returns True if a change of scene dropped the older audits."""
        self._audits.append([self._agrees(verdicts, thresholds) for thresholds in self._table.rows])
        audits = list(self._audits)
        self._row = self._lowest_row(audits)
        evidence, since = _change([audit[self._row] for audit in audits])
        if evidence > LIKELY:
            self._row = max(self._row, self._lowest_row(audits[-since:]))
        if evidence > CERTAIN:
            self._audits = deque(audits[-since:], maxlen=WINDOW)
            self._given = deque(list(self._given)[-since:], maxlen=WINDOW)
        is_known = len(self._audits) >= MIN_AUDITS
        self.measured = sum(audit[self._row] for audit in self._audits) / len(self._audits) if is_known else None
        self.is_in_doubt = not is_known or evidence > DOUBT
        return evidence > CERTAIN

    def _agrees(self, verdicts: Sequence[Verdict | None], thresholds: Sequence[float]) -> float:
        pairs, last = zip(verdicts, thresholds, strict=False), verdicts[-1]
        taken = next((one for one, threshold in pairs if leaves_at(self._task, one, threshold)), last)
        return self._task.agree(taken, last) if taken and last else 0.0

    def _lowest_row(self, audits: Sequence[list[float]]) -> int:
        count, row = len(audits), len(self._table.rows) - 1
        if count >= MIN_AUDITS:
            shares = [sum(column) / count for column in zip(*audits, strict=True)]
            while row and shares[row - 1] - 2 * _error(shares[row - 1], count) >= self._wanted:
                row -= 1
        return row


def _change(agreed: Sequence[float]) -> tuple[float, int]:
    """Page's CUSUM test. Compares each run of newest audits with the older audits.

    Returns the strongest evidence for a change, and the length of the run that gave it.
    """
    best, wrong, all_wrong = (0.0, 0), 0.0, len(agreed) - sum(agreed)
    for since in range(1, len(agreed) - MIN_AUDITS + 1):
        wrong += 1 - agreed[-since]
        older = len(agreed) - since
        usual = (all_wrong - wrong + 1) / (older + 2)
        # Add a standard error. Otherwise a lucky start would make all later audits look like a change.
        usual += _error(usual, older)
        best = max(best, (wrong * math.log(CHANGE) - since * math.log(1 + (CHANGE - 1) * usual), since))
    return best


def _error(share: float, count: int) -> float:
    return math.sqrt((share * (1 - share) + 1 / count) / count)
