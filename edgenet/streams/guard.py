"""Watches over a student on one stream, because a student is blind to whatever it never saw.

Where the picture is as it was when the detector last looked, the detector's boxes stand. Where it has changed, the
student's boxes must explain the change. If they do not, or a check is due, the frame goes on to the detector.
"""

import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from edgenet.fabric.wire.messages import MAX_BOXES, Box, Verdict
from edgenet.model.tasks.boxes import SAME_IOU, Array, class_overlaps, f1, matches, table_of
from edgenet.model.tasks.detection import COLUMNS, ROWS, Detection, frame_confidence
from edgenet.model.tasks.task import Task

# A cell of the thumbnail has changed if its brightness or its colour has by more than this, of 255.
CHANGE = 14
# How many changed cells may lie outside all boxes, with a margin of so many cells around each for its shadow.
MAX_UNEXPLAINED, MARGIN = 12, 2
# A box has changed if more than this share of its cells have.
CHANGED_SHARE = 0.2
# The detector sees a moving scene at least this often; and a still one.
CHECK_MS, STILL_CHECK_MS = 1000.0, 10_000.0
# Frames that have no time of their own are taken to be at least this far apart.
FRAME_MS = 100.0
# The student is distrusted when its F1 over so many checks is under the first figure, until it is over the second.
CHECKS, POOR_F1, GOOD_F1 = 8, 0.55, 0.75
# After so many checks without trust, the scene has changed for good.
LASTING_CHECKS = 20
# The confidence of a frame that should go on, while another is on its way already. Only a loaded node lets it leave.
WANTED = 0.02


def has_changed(cells: Array, before: Array) -> Array:
    """For each cell of a thumbnail in YCbCr. A red coat may be just as bright as the road behind it."""
    is_over = np.abs(cells - before) > CHANGE
    changed: Array = is_over[..., 0] | is_over[..., 1] | is_over[..., 2]
    return changed


@dataclass(frozen=True)
class _Frame:
    clock_ms: float
    cells: Array
    # The student's boxes, as a table.
    seen: Array
    is_check: bool


@dataclass(frozen=True)
class _Reference:
    """The newest frame that the detector has answered."""

    frame: _Frame
    verdict: Verdict
    table: Array
    # For each of its boxes, whether the student is blind to it: it lacks that class, or missed a clear object.
    is_foreign: Array


class Guard:
    def __init__(self, min_score: float, known: Collection[int], last_exit: int) -> None:
        """`known` are the labels that the student has learnt."""
        self._min_score, self._known, self._last_exit = min_score, list(known), last_exit
        self._reference: _Reference | None = None
        # By number, the frames that have no result yet.
        self._open: dict[int, _Frame] = {}
        self._clock_ms, self._last_ms = 0.0, math.inf
        # Of the last checks: the boxes that matched, and all boxes.
        self._checks: deque[tuple[int, int]] = deque(maxlen=CHECKS)
        self._poor_checks = 0

    def review(self, verdict: Verdict, number: int, at_ms: float, is_timed: bool) -> Verdict:
        """The student's verdict as it may be given. Its confidence is 0 if the detector has to see the frame."""
        gap_ms = max(at_ms - self._last_ms, 0.0 if is_timed else FRAME_MS)
        self._clock_ms, self._last_ms = self._clock_ms + gap_ms, at_ms
        cells = np.frombuffer(verdict.thumbnail, np.uint8).reshape(ROWS, COLUMNS, 3).astype(np.int16)
        table, reference = table_of(verdict.boxes), self._reference
        is_sure = table[:, 1] >= self._min_score
        verdict, check_ms = replace(verdict, thumbnail=b""), CHECK_MS
        if reference is None or reference.verdict.frame_size != verdict.frame_size:
            verdict, is_wanted = replace(verdict, boxes=_chosen(verdict.boxes, is_sure)), True
        elif not (changed := has_changed(cells, reference.frame.cells)).any():
            verdict = replace(verdict, confidence=1.0, boxes=reference.verdict.boxes, reused=True)
            is_wanted, check_ms = False, STILL_CHECK_MS
        elif self._poor_checks:
            verdict, is_wanted, check_ms = replace(verdict, boxes=reference.verdict.boxes, reused=True), True, 0.0
        else:
            verdict, is_wanted = self._merged(verdict, table, changed, reference)
        checks = [frame.clock_ms for frame in self._open.values() if frame.is_check]
        last_ms = max([*checks, reference.frame.clock_ms if reference else -math.inf])
        # The next frame would be too late, even if it came a little early.
        is_check = self._clock_ms + 0.8 * gap_ms - last_ms >= check_ms or (is_wanted and not checks)
        self._open[number] = _Frame(self._clock_ms, cells, table[is_sure], is_check)
        return replace(
            verdict, confidence=0.0 if is_check else WANTED if is_wanted else max(verdict.confidence, WANTED)
        )

    def _merged(self, verdict: Verdict, table: Array, changed: Array, reference: _Reference) -> tuple[Verdict, bool]:
        """With whether something has happened that the student does not explain."""
        before, is_sure = reference.table, table[:, 1] >= self._min_score
        cells = _cells(np.concatenate([before, table]))
        is_changed = _shares(changed, cells) > CHANGED_SHARE
        is_stale, overlaps = is_changed[: len(before)], class_overlaps(table, before)
        stands = ~is_stale | reference.is_foreign
        is_news = is_changed[len(before) :] | (overlaps[:, ~stands] > SAME_IOU / 2).any(axis=1)
        is_news &= ~(overlaps[:, stands] >= SAME_IOU).any(axis=1)
        for left, top, right, bottom in cells[np.concatenate([np.ones(len(before), bool), is_sure])].tolist():
            changed[max(0, top - MARGIN) : bottom + MARGIN, max(0, left - MARGIN) : right + MARGIN] = False
        is_wanted = bool(np.count_nonzero(changed) > MAX_UNEXPLAINED or (is_stale & reference.is_foreign).any())
        boxes = (*_chosen(reference.verdict.boxes, stands), *_chosen(verdict.boxes, is_news & is_sure))
        confidence = frame_confidence(np.concatenate([np.ones(stands.sum()), table[is_news, 1]]), self._min_score)
        return replace(verdict, confidence=confidence, boxes=boxes[:MAX_BOXES]), is_wanted

    def learn(self, number: int, answer: Verdict | None) -> tuple[str, bool] | None:
        """Takes each frame's answer. Returns any news for the log, and whether that is a warning."""
        frame = self._open.pop(number, None)
        if not (frame and answer and answer.exit == self._last_exit):
            return None
        table = table_of(answer.boxes)
        if self._reference is None or frame.clock_ms >= self._reference.frame.clock_ms:
            is_seen = (class_overlaps(table, frame.seen) > SAME_IOU / 2).any(axis=1)
            is_clear = table[:, 1] > (1 + self._min_score) / 2
            self._reference = _Reference(
                frame, answer, table, ~np.isin(table[:, 0], self._known) | (is_clear & ~is_seen)
            )
        self._checks.append((matches(frame.seen, table), len(frame.seen) + len(table)))
        # Two matches are added, so that a scene with hardly any objects decides nothing.
        matched, boxes = (sum(column) for column in zip((2, 4), *self._checks, strict=True))
        was_lasting = self._poor_checks >= LASTING_CHECKS
        is_poor = f1(matched, boxes) < (GOOD_F1 if self._poor_checks else POOR_F1)
        self._poor_checks = self._poor_checks + 1 if is_poor else 0
        if self._poor_checks == LASTING_CHECKS:
            return (
                "has changed, so its student is no longer used. If it stays so, build the model from new frames.",
                True,
            )
        return ("is as it was, so its student is used again.", False) if was_lasting and not is_poor else None


def guard_for(task: Task) -> Guard | None:
    """A new guard for one camera, if the model is a cascade of detectors."""
    if not isinstance(task, Detection) or len(stages := task.manifest.stages) == 1 or not stages[0].detector:
        return None
    known = stages[0].classes or range(len(task.manifest.labels))
    return Guard(stages[0].detector.min_score, set(known), len(stages) - 1)


def _chosen(boxes: Sequence[Box], is_chosen: Array) -> tuple[Box, ...]:
    return tuple(box for box, is_in in zip(boxes, is_chosen.tolist(), strict=True) if is_in)


def _cells(table: Array) -> Array:
    """Each box's edges in whole cells, rounded outwards."""
    edges = table[:, 2:] * (COLUMNS, ROWS, COLUMNS, ROWS)
    return np.concatenate([np.floor(edges[:, :2]), np.ceil(edges[:, 2:])], axis=1).astype(np.int64)


def _shares(changed: Array, cells: Array) -> Array:
    """The share of each box's cells that have changed."""
    sums = np.zeros((ROWS + 1, COLUMNS + 1), np.int32)
    sums[1:, 1:] = changed.cumsum(axis=0, dtype=np.int32).cumsum(axis=1)
    left, top, right, bottom = cells.T
    inside = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    shares: Array = inside / np.maximum(1, (right - left) * (bottom - top))
    return shares
