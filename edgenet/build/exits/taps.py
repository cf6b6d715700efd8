"""The places in a backbone where an exit could sit, and the features that a head reads there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto
from torch import Tensor

from edgenet.build.compression.layers import Activation, add_conv, as_float
from edgenet.build.recipe import Heads
from edgenet.bundle.manifest import Scale
from edgenet.errors import InputError, suggest
from edgenet.model.cut.flow import Flow
from edgenet.model.cut.graft import TO_NCHW, Graft
from edgenet.model.cut.points import Compute, Cut, find_cuts

# Exits are tried near these shares of the backbone's time. They are denser early on, where every picture passes.
CANDIDATE_DEPTHS = (0.06, 0.14, 0.24, 0.35, 0.47, 0.59, 0.72, 0.86)
# The most values that a head reads from one tap: into a fully connected layer, and into convolutions.
MAX_FLAT_FEATURES, MAX_MAP_FEATURES = 4096, 16_384

_LEVELS = (np.uint8, np.int8)


@dataclass(frozen=True)
class Tap:
    tensor: str
    shape: tuple[int, ...]
    # True for an 8-bit tensor of an already quantised backbone. A head standardises features, and so needs no scale.
    holds_levels: bool = False


def has_channels_last(shape: Sequence[int]) -> bool:
    """Whether the shape is a sequence of tokens, or a square map with its channels at the end."""
    return len(shape) == 3 or shape[1] == shape[2] != shape[3]


def as_map(tensor: Tensor, channels_last: bool) -> Tensor:
    """Returns the tensor as batch x channels x rows x columns. A sequence becomes one column."""
    tensor = tensor.movedim(-1, 1) if channels_last else tensor
    return tensor if tensor.ndim == 4 else tensor.unsqueeze(3)


def flat_grid(channels: int, sides: Sequence[int], max_grid: int) -> int:
    """Returns the number of cells along each side of a map that is pooled for a fully connected layer."""
    return max(1, min(max_grid, math.isqrt(MAX_FLAT_FEATURES // channels), *sides))


def _map_grid(channels: int, sides: Sequence[int], max_grid: int) -> int:
    """Like `flat_grid`, but for convolutions, which may start from twice `max_grid`."""
    grid = min(2 * max_grid, *sides)
    while grid > 1 and channels * grid**2 > MAX_MAP_FEATURES:
        grid //= 2
    return grid


def pooling(sides: Sequence[int], grid: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Returns the pooling kernel and strides that give `grid` cells along each side."""
    down, across = (side // grid for side in sides)
    return (sides[0] - (grid - 1) * down, sides[1] - (grid - 1) * across), (down, across)


def find_taps(flow: Flow, costs: Compute, named: Sequence[str]) -> list[Tap]:
    """Returns the named tensors, or else every possible place for an exit, and the backbone's last feature map."""
    # If only the layers' inputs are quantised, as for TensorRT, a block's float output exists anyway and can be cut.
    unfused = [
        name for name, nodes in flow.readers().items() if len({node.op_type == "QuantizeLinear" for node in nodes}) > 1
    ]
    usable: dict[str, Cut] = {}
    for cut in find_cuts(flow, costs, unfused):
        carried = [
            name for name in cut.tensors if costs.seen[name].dtype.kind == "f" or costs.seen[name].dtype in _LEVELS
        ]
        is_one_map = len(carried) == 1 and not cut.carries_input and _is_map(costs, carried[0])
        if is_one_map and cut.compute > 0.001 and (usable or costs.has_learnt(carried)):
            usable[carried[0]] = cut
    if not usable:
        raise InputError(
            "The backbone has no place for an exit: nowhere does all of it pass through one feature map. "
            "`edgenet model import` makes a bundle with no early exits."
        )
    *early, last = usable
    for name in named:
        if name not in costs.seen or not _is_map(costs, name, may_be_one_cell=True):
            raise InputError(f"exits: {name} is not a feature map of the backbone. {suggest(name, usable)}")
    # Among the cuts around one layer, take the last, so that the activation function stays with the layer.
    named = named or [
        name
        for name, after in zip(early, [*early, last][1:], strict=True)
        if usable[after].compute - usable[name].compute > 0.004
    ]
    names = sorted(dict.fromkeys([*named, last]), key=lambda name: costs.up_to([name]))
    return [Tap(name, costs.seen[name].shape, costs.seen[name].dtype in _LEVELS) for name in names]


def candidates(taps: Sequence[Tap], depths: Sequence[float]) -> list[Tap]:
    """Returns a few taps that are spread over the backbone's time, and the last tap."""
    nearest = {int(np.abs(np.subtract(depths, wanted)).argmin()) for wanted in CANDIDATE_DEPTHS}
    is_few = len(taps) <= len(CANDIDATE_DEPTHS) + 1
    return [tap for index, tap in enumerate(taps) if is_few or index in nearest or index == len(taps) - 1]


def _is_map(costs: Compute, name: str, may_be_one_cell: bool = False) -> bool:
    seen = costs.seen[name]
    is_batch = seen.dtype in (np.float32, *_LEVELS) and len(seen.shape) in (3, 4) and seen.shape[0] == 1
    return is_batch and (may_be_one_cell or seen.size > max(seen.shape))


def add_features(graft: Graft, tap: Tap, source: Activation, design: Heads, output: Scale | None = None) -> Activation:
    """Adds nodes that pool the tap to a small map. A quantised map stays quantised if `output` gives a scale."""
    shape = tap.shape
    if tap.holds_levels:
        source = Activation(graft.add("Cast", source.name, to=TensorProto.FLOAT))
    if len(shape) == 3:
        return Activation(_of_sequence(graft, as_float(graft, source), shape[2]))
    if has_channels_last(shape):
        source, shape = Activation(graft.transposed(as_float(graft, source), *TO_NCHW)), (1, shape[3], *shape[1:3])
    channels, sides = shape[1], shape[2:]
    kernel, strides = pooling(sides, (_map_grid if design.hidden else flat_grid)(channels, sides, design.grid))
    if source.scale is None or output is None:
        return Activation(graft.add("AveragePool", as_float(graft, source), kernel_shape=kernel, strides=strides))
    # ONNX Runtime's integer pooling goes through floats, and takes many times as long as this convolution.
    means = np.full((channels, 1, *kernel), 1 / math.prod(kernel))
    return add_conv(graft, source, means, np.zeros(channels), output, group=channels, strides=strides)


def _of_sequence(graft: Graft, tensor: str, width: int) -> str:
    """Joins the first token, which may be a class token, and the mean token. Square roots damp huge activations."""
    first = graft.add("Gather", tensor, graft.constant(0, np.int64), axis=1)
    mean = graft.add("Flatten", graft.add("GlobalAveragePool", graft.transposed(tensor, 0, 2, 1)))
    row = graft.add("Concat", first, mean, axis=1)
    tamed = graft.add("Mul", graft.add("Sign", row), graft.add("Sqrt", graft.add("Abs", row)))
    return graft.add("Reshape", tamed, graft.constant([-1, 2 * width, 1, 1], np.int64))
