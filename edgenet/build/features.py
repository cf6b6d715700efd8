"""What the frozen backbone gives at each tap for each picture, computed once and kept on disk."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from onnx import ModelProto

from edgenet.build.chain import BLOCK, Columns, run_blocks, step_of
from edgenet.build.data import DataSet, Indices
from edgenet.build.progress import say, track
from edgenet.build.replica import Replica, unsupported
from edgenet.build.rows import Rows
from edgenet.build.training import best_device
from edgenet.bundle.manifest import PICTURE_INPUT
from edgenet.cut.flow import Flow
from edgenet.errors import InputError

_TITLE = "Computing features"


def cache_features(model: ModelProto, lengths: Sequence[int], data: DataSet, rows: Indices, stem: Path) -> list[Rows]:
    """One file for each of the model's outputs, in which row i belongs to the picture `rows[i]`."""
    files = [Rows(Path(f"{stem}-{index}"), (length,), np.float16) for index, length in enumerate(lengths)]
    done = min(map(len, files))
    for file in files:
        file.truncate(done)
    if done < len(rows):
        for block in _compute(model, data, rows[done:]):
            if not all(np.abs(column).max() < np.finfo(np.float16).max for column in block):
                raise InputError(
                    "The backbone's values overflow on these pictures. Check its weights, --mean and --std."
                )
            for file, column in zip(files, block, strict=True):
                file.append(column)
    return files


def _compute(model: ModelProto, data: DataSet, rows: Indices) -> Iterator[Columns]:
    device = best_device()
    if device.type != "cpu":
        if not (lacking := unsupported(model)):
            return on_torch(model, data, rows, device)
        say(f"Computing features on the CPU, because the GPU path lacks {', '.join(lacking)}.")
    return run_blocks([step_of(model)], [tensor.name for tensor in model.graph.output], data, rows, _TITLE)


def on_torch(model: ModelProto, data: DataSet, rows: Indices, device: torch.device) -> Iterator[Columns]:
    flow = Flow(model)
    replica = Replica(flow, device)
    for start in track(range(0, len(rows), BLOCK), f"{_TITLE} on {device.type}"):
        images = torch.from_numpy(data.batch(rows[start : start + BLOCK])).to(device)
        yield [column.cpu().numpy() for column in replica({PICTURE_INPUT: images}, flow.outputs)]
