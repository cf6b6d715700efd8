"""Computes the frozen backbone's features at each tap for each picture, and caches them on disk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from onnx import ModelProto
from torch import Tensor

from edgenet.build.backbones.chain import BLOCK, Columns, run_blocks, step_of
from edgenet.build.backbones.replica import Replica, unsupported
from edgenet.build.compression.layers import Activation
from edgenet.build.data.pictures import DataSet, Indices
from edgenet.build.data.rows import Rows, resume
from edgenet.build.exits.training import best_device
from edgenet.build.progress import say, track
from edgenet.bundle.manifest import PICTURE_INPUT, Scale
from edgenet.errors import InputError
from edgenet.model.cut.flow import Flow

_TITLE = "Computing features"


@dataclass(frozen=True)
class Features:
    file: Rows
    # The scale of the file's uint8 levels. None if the file holds floats.
    scale: Scale | None

    def read(self, rows: Indices, device: torch.device | str = "cpu") -> Tensor:
        values = torch.from_numpy(self.file.read(rows)).to(device)
        # The file has the channels last, which torch's convolutions are quickest on.
        values = values.movedim(-1, 1).float()
        if self.scale is None:
            return values
        return (values.sub_(self.scale.zero_point) if self.scale.zero_point else values).mul_(self.scale.scale)


def cache_features(
    model: ModelProto, outputs: Sequence[Activation], data: DataSet, rows: Indices, stem: Path
) -> list[Features]:
    """Writes one file for each of the model's outputs. Row i of a file belongs to the picture `rows[i]`."""
    example = step_of(model)({PICTURE_INPUT: data.batch(rows[:1])})
    shapes = [np.moveaxis(example[one.name], 1, -1).shape[1:] for one in outputs]
    files = [
        Rows(Path(f"{stem}-{index}"), shape, np.uint8 if one.scale else np.float16)
        for index, (one, shape) in enumerate(zip(outputs, shapes, strict=True))
    ]
    done = resume(files, len(rows), "the features")
    if done < len(rows):
        for block in _compute(model, data, rows[done:]):
            if not all(np.abs(column).max() < np.finfo(np.float16).max for column in block):
                raise InputError(
                    "The backbone's values overflow on these pictures. Check its weights, --mean and --std."
                )
            for file, column in zip(files, block, strict=True):
                file.append(np.moveaxis(column, 1, -1))
    return [Features(file, one.scale) for file, one in zip(files, outputs, strict=True)]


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
