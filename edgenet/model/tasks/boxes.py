"""The geometry of boxes. An array has a row for each box: left, top, right and bottom."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgenet.fabric.wire.messages import MAX_BOXES, Box

# Two boxes of one class are the same object if their intersection over union is at least this.
SAME_IOU = 0.5

Array = NDArray[Any]


def table_of(boxes: Sequence[Box]) -> Array:
    """Returns a table with a row for each box: its label, its score and its edges."""
    return np.array([(one.label, one.score, one.left, one.top, one.right, one.bottom) for one in boxes]).reshape(-1, 6)


def overlaps(some: Array, others: Array) -> Array:
    """The intersection over union of each pair."""
    sides = np.minimum(some[:, None, 2:], others[None, :, 2:]) - np.maximum(some[:, None, :2], others[None, :, :2])
    shared = np.maximum(sides[..., 0], 0) * np.maximum(sides[..., 1], 0)
    areas = [(one[:, 2] - one[:, 0]) * (one[:, 3] - one[:, 1]) for one in (some, others)]
    ratios: Array = shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-12)
    return ratios


def shares_inside(some: Array, others: Array) -> Array:
    """For each pair, the share of the first box that lies inside the second."""
    sides = np.minimum(some[:, None, 2:], others[None, :, 2:]) - np.maximum(some[:, None, :2], others[None, :, :2])
    shares: Array = sides.clip(0).prod(axis=2) / (some[:, 2:] - some[:, :2]).prod(axis=1)[:, None].clip(1e-9)
    return shares


def class_overlaps(some: Array, others: Array) -> Array:
    """Like `overlaps`, for tables from `table_of`. Boxes with different labels have an overlap of 0."""
    ratios: Array = overlaps(some[:, 2:], others[:, 2:]) * (some[:, :1] == others[:, 0])
    return ratios


def suppressed(edges: Array, classes: Array, iou: float) -> list[int]:
    """Returns the indices that non-maximum suppression keeps. The boxes must be sorted by descending score."""
    is_over = (overlaps(edges, edges) > iou) & (classes[:, None] == classes)
    is_gone, kept = np.zeros(len(edges), bool), list[int]()
    for place in range(len(edges)):
        if not is_gone[place] and len(kept) < MAX_BOXES:
            kept.append(place)
            is_gone |= is_over[place]
    return kept


def matches(found: Array, truth: Array) -> int:
    """Counts the boxes in the table `found` that match one in `truth`. The highest scores match first, as in COCO."""
    if not (len(found) and len(truth)):
        return 0
    ratios, count = class_overlaps(found[np.argsort(-found[:, 1], kind="stable")], truth), 0
    for row in ratios:
        if row[best := row.argmax()] >= SAME_IOU:
            ratios[:, best], count = 0, count + 1
    return count


def f1(matched: float, boxes: float) -> float:
    """`boxes` is the number of found boxes plus true boxes. With no boxes at all, the score is 1."""
    return 2 * matched / boxes if boxes else 1.0
