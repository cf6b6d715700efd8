"""Decodes each output layout of a detector into boxes, in pixels of the model's input."""

import functools
from collections.abc import Callable

import numpy as np

from edgenet.bundle.decoding import Size
from edgenet.model.tasks.boxes import Array

# The boxes' edges, scores and classes. Most layouts already leave out the boxes under the minimum score.
Found = tuple[Array, Array, Array]
STRIDES = (8, 16, 32, 64)


def _edges_of(centred: Array) -> Array:
    return np.concatenate([centred[:, :2] - centred[:, 2:4] / 2, centred[:, :2] + centred[:, 2:4] / 2], axis=1)


def _best(centred: Array, scores: Array, least: float) -> Found:
    """Returns each box with its likeliest class, if that class scores at least `least`."""
    kept = np.flatnonzero(scores.max(axis=1) >= least)
    scores = scores[kept]
    return _edges_of(centred[kept]), scores.max(axis=1), scores.argmax(axis=1)


def _rows(output: Array) -> Array:
    return output.reshape(-1, output.shape[-1])


def cell_count(size: Size, levels: int) -> int:
    return sum(-(-size[0] // stride) * -(-size[1] // stride) for stride in STRIDES[:levels])


@functools.lru_cache(64)
def _cells(size: Size) -> Array:
    """Each cell's column, row and stride, from the finest grid to the coarsest."""
    grids = [np.indices((-(-size[1] // step), -(-size[0] // step))).reshape(2, -1) for step in STRIDES]
    return np.concatenate(
        [np.column_stack([x, y, np.full_like(x, step)]) for (y, x), step in zip(grids, STRIDES, strict=True)]
    )


def yolov5(size: Size, least: float, output: Array) -> Found:
    """A row for each box: its centre and size, its objectness, and each class's probability given an object."""
    rows = (rows := _rows(output))[rows[:, 4] >= least]
    return _best(rows, rows[:, 5:] * rows[:, 4:5], least)


def yolox(size: Size, least: float, output: Array) -> Found:
    """Like `yolov5`, but a centre is an offset from its cell, and a size is a logarithm. Both count in strides."""
    kept = np.flatnonzero((rows := _rows(output))[:, 4] >= least)
    rows, cells = rows[kept], _cells(size)[kept]
    centred = np.concatenate([rows[:, :2] + cells[:, :2], np.exp(rows[:, 2:4].clip(None, 20))], axis=1) * cells[:, 2:]
    return _best(centred, rows[:, 5:] * rows[:, 4:5], least)


def yolov8(size: Size, least: float, output: Array) -> Found:
    """A column for each box: its centre and size, and a score for each class."""
    rows = _rows(output).T
    return _best(rows, rows[:, 4:], least)


def corners(size: Size, least: float, output: Array) -> Found:
    """A row for each object: its edges, its score and its class."""
    rows = _rows(output)
    return rows[:, :4], rows[:, 4], rows[:, 5]


def yolov7(size: Size, least: float, output: Array) -> Found:
    """A row for each object: its picture's number, its edges, its class and its score."""
    rows = _rows(output)
    return rows[:, 1:5], rows[:, 6], rows[:, 5]


def detr(size: Size, least: float, logits: Array, boxes: Array) -> Found:
    """Each query has logits, of which the last means no object, and a centre and size as shares of the input."""
    odds = np.exp((rows := _rows(logits)) - rows.max(axis=1, keepdims=True))
    return _best(_rows(boxes) * (size * 2), odds[:, :-1] / odds.sum(axis=1, keepdims=True), least)


def rtdetr(size: Size, least: float, logits: Array, boxes: Array) -> Found:
    """Like `detr`, but with a sigmoid for each class. A query may give an object for several classes."""
    scores = 1 / (1 + np.exp(-_rows(logits).clip(-50)))
    queries, classes = np.nonzero(scores >= least)
    return _edges_of(_rows(boxes)[queries] * (size * 2)), scores[queries, classes], classes


def rtdetr_scores(size: Size, least: float, output: Array) -> Found:
    """A row for each query: its centre and size as shares, and a score for each class."""
    rows = _rows(output)
    return _best(rows[:, :4] * (size * 2), rows[:, 4:], least)


def rtdetr_best(size: Size, least: float, output: Array) -> Found:
    """Like `rtdetr_scores`, but a row has only the best score and its class."""
    rows = _rows(output)
    return _edges_of(rows[:, :4] * (size * 2)), rows[:, 4], rows[:, 5]


def lists(size: Size, least: float, boxes: Array, scores: Array, classes: Array) -> Found:
    return boxes.reshape(-1, 4), scores.ravel(), classes.ravel()


def ssd(size: Size, least: float, boxes: Array, scores: Array, classes: Array, count: Array) -> Found:
    """Edges are top, left, bottom and right, as shares. Only the first `count` rows hold anything."""
    used = slice(max(0, int(count.item())))
    return boxes.reshape(-1, 4)[used, [1, 0, 3, 2]] * (size * 2), scores.ravel()[used], classes.ravel()[used]


LAYOUTS: dict[str, Callable[..., Found]] = {
    reader.__name__: reader
    for reader in (yolov5, yolox, yolov8, corners, yolov7, detr, rtdetr, rtdetr_scores, rtdetr_best, lists, ssd)
}
