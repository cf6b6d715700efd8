"""Runs stages that are still in memory over many pictures, on every core."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from edgenet.build.backbones.survey import session_of
from edgenet.build.data.pictures import DataSet, Indices
from edgenet.build.progress import track
from edgenet.bundle.manifest import PICTURE_INPUT
from edgenet.fabric.wire.tensors import Tensors
from edgenet.model.engine.runtimes import Processor, usable_cores

BLOCK = 64

Step = Callable[[Tensors], Tensors]
Columns = list[NDArray[Any]]


def step_of(model: ModelProto) -> Step:
    """Runs the model on one thread. Giving each core its own picture is faster than sharing one picture."""
    return session_of(model, Processor(["cpu"], threads=1)).run


def run_blocks(
    steps: Sequence[Step], wanted: Sequence[str], data: DataSet, rows: Indices, title: str
) -> Iterator[Columns]:
    """Yields the `wanted` tensors, as batches, for each block of `rows`."""

    def run_one(row: int) -> Columns:
        known: dict[str, NDArray[Any]] = {PICTURE_INPUT: data.batch([row])}
        for step in steps:
            known.update(step(known))
        return [known[name] for name in wanted]

    starts = range(0, len(rows), BLOCK)
    with ThreadPoolExecutor(usable_cores()) as pool:
        for start in track(starts, title) if title else starts:
            yield [
                np.concatenate(column) for column in zip(*pool.map(run_one, rows[start : start + BLOCK]), strict=True)
            ]


def run_all(steps: Sequence[Step], wanted: Sequence[str], data: DataSet, rows: Indices, title: str = "") -> Columns:
    return [np.concatenate(column) for column in zip(*run_blocks(steps, wanted, data, rows, title), strict=True)]


def labels_given(steps: Sequence[Step], logits: str, data: DataSet, rows: Indices, title: str) -> Indices:
    return np.concatenate([scores.argmax(axis=1) for (scores,) in run_blocks(steps, [logits], data, rows, title)])
