"""Adds layers to an ONNX graph. A layer is int8 if it reads a uint8 tensor, and float32 otherwise."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgenet.bundle.manifest import Scale
from edgenet.model.cut.graft import Graft
from edgenet.model.engine.quantise import WEIGHT_LEVELS

# The scale of a tensor whose uint8 levels are its real values.
WHOLE_NUMBERS = Scale(scale=1.0, zero_point=0)


@dataclass(frozen=True)
class Activation:
    name: str
    # None for float32.
    scale: Scale | None = None


def scale_over(low: float, high: float) -> Scale:
    low, high = min(low, 0.0), max(high, 0.0)
    step = float(np.float32(max(high - low, 1e-9) / 255))
    return Scale(scale=step, zero_point=round(-low / step))


def _constants(graft: Graft, scale: Scale) -> tuple[str, str]:
    return graft.constant(scale.scale), graft.constant(scale.zero_point, np.uint8)


def as_float(graft: Graft, tensor: Activation) -> str:
    return graft.add("DequantizeLinear", tensor.name, *_constants(graft, tensor.scale)) if tensor.scale else tensor.name


def as_levels(graft: Graft, tensor: Activation, scale: Scale) -> str:
    if tensor.scale:
        assert tensor.scale == scale, "it is in other levels already"
        return tensor.name
    return graft.add("QuantizeLinear", tensor.name, *_constants(graft, scale))


def add_conv(
    graft: Graft, tensor: Activation, weight: NDArray[Any], bias: NDArray[Any], output: Scale, **attributes: Any
) -> Activation:
    """In int8, the result has the `output` scale, and is clipped to its range."""
    if tensor.scale is None:
        return Activation(graft.add("Conv", tensor.name, graft.constant(weight), graft.constant(bias), **attributes))
    # Keep the step large enough that the bias fits 32 bits, even for a filter whose weights are nearly zero.
    steps = np.maximum(np.abs(weight).max(axis=(1, 2, 3)) / WEIGHT_LEVELS, np.abs(bias) / tensor.scale.scale / 2**30)
    steps = np.maximum(steps, 1e-20)
    inputs = (
        tensor.name,
        *_constants(graft, tensor.scale),
        graft.constant(np.rint(weight / steps.reshape(-1, 1, 1, 1)), np.int8),
        graft.constant(steps),
        graft.constant(np.zeros(len(steps)), np.int8),
        *_constants(graft, output),
        graft.constant(np.rint(bias / steps / tensor.scale.scale), np.int32),
    )
    return Activation(graft.add("QLinearConv", *inputs, **attributes), output)


def rounded(weight: NDArray[Any]) -> NDArray[Any]:
    """The weights that `add_conv` will use in int8, so that a bias can make up for the difference."""
    steps = np.maximum(np.abs(weight).max(axis=(1, 2, 3), keepdims=True) / WEIGHT_LEVELS, 1e-20)
    nearest: NDArray[Any] = np.rint(weight / steps) * steps
    return nearest
