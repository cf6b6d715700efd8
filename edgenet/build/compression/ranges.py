"""Measures the range of each tensor of a float network, which the tensor's 8 bits must cover."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto

from edgenet.build.backbones.survey import showing_all
from edgenet.fabric.wire.tensors import Tensors
from edgenet.model.cut.flow import Flow

# The share of the pictures that a range covers. It is high, because clipping harms far more than coarser steps do.
COVERED = 0.99


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    # The largest magnitude in each channel of a feature map.
    peak: NDArray[Any]


def measure_ranges(model: ModelProto, examples: Iterable[Tensors], tapped: Iterable[str] = ()) -> dict[str, Range]:
    """Ignores values that a ReLU discards. A tensor that only a ReLU reads gets no range, unless it is `tapped`."""
    flow = Flow(onnx.shape_inference.infer_shapes(model))
    readers, session = flow.readers(), showing_all(flow)
    rectified = {name for name, nodes in readers.items() if [node.op_type for node in nodes] == ["Relu"]}
    rectified.difference_update(tapped)
    # A residual block's two branches may be far below zero. Their values matter only where their sum is positive.
    sum_of = {
        name: node.output[0]
        for node in flow.nodes
        if node.op_type == "Add" and node.output[0] in rectified
        for name in node.input
        if len(readers[name]) == 1
    }
    extremes = defaultdict(list)
    for example in examples:
        values = {**example, **session.run(example)}
        for name in flow.activations.intersection(values) - rectified:
            value = values[name]
            if isinstance(value, np.ndarray) and value.dtype == np.float32 and value.size:
                if name in sum_of and values[sum_of[name]].shape == value.shape:
                    value = value * (values[sum_of[name]] > 0)
                rows = value.reshape(value.shape[1] if value.ndim == 4 else 1, -1)
                extremes[name].append((rows.min(axis=1), rows.max(axis=1)))
    return {name: _covering(np.array(each)) for name, each in extremes.items() if np.isfinite(each).all()}


def _covering(extremes: NDArray[Any]) -> Range:
    """`extremes` holds each picture's minimum and maximum in each channel."""
    below, above = np.quantile([-extremes[:, 0].min(axis=1), extremes[:, 1].max(axis=1)], COVERED, axis=1)
    return Range(min(0.0, -float(below)), max(0.0, float(above)), np.abs(extremes).max(axis=(0, 1)))
