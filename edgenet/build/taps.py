"""The places in a backbone where an exit could sit, and the features that a head reads there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgenet.cut.flow import Flow
from edgenet.cut.graft import Graft
from edgenet.cut.points import Compute, balanced, find_cuts
from edgenet.errors import InputError, suggest

CANDIDATES = 8
MAX_FEATURES = 4096


@dataclass(frozen=True)
class Tap:
    tensor: str
    shape: tuple[int, ...]
    # The share of the backbone's multiply-adds before it.
    depth: float


def has_channels_last(shape: Sequence[int]) -> bool:
    """A sequence of tokens, or a square map with its channels at the end."""
    return len(shape) == 3 or shape[1] == shape[2] != shape[3]


def pooling(channels: int, sides: Sequence[int], max_grid: int) -> tuple[int, tuple[int, int], tuple[int, int]]:
    """The cells along each side, and the kernel and strides that give them."""
    grid = max(1, min(max_grid, math.isqrt(MAX_FEATURES // channels), *sides))
    down, across = (side // grid for side in sides)
    return grid, (sides[0] - (grid - 1) * down, sides[1] - (grid - 1) * across), (down, across)


def find_taps(flow: Flow, costs: Compute, named: Sequence[str]) -> list[Tap]:
    """The named tensors, or else some spread over the compute; and after them the backbone's last feature map."""
    total = costs.up_to(flow.outputs)
    usable = {}
    for cut in find_cuts(flow, costs):
        floats = [name for name in cut.tensors if costs.seen[name].dtype.kind == "f"]
        if len(floats) == 1 and not cut.carries_input and cut.compute > 0.001 and _is_map(costs, floats[0]):
            usable[floats[0]] = cut
    if not usable:
        raise InputError("The backbone has no place for an exit: nowhere does all of it pass through one feature map.")
    *early, last = usable
    for name in named:
        if name not in costs.seen or not _is_map(costs, name):
            raise InputError(f"exits: {name} is not a feature map of the backbone. {suggest(name, usable)}")
    if not named:
        # Of the cuts around one layer, the last, so that its activation function stays with it.
        cuts = [
            usable[name]
            for name, after in zip(early, [*early, last][1:], strict=True)
            if usable[after].compute - usable[name].compute > 0.004
        ]
        chosen = balanced(cuts, min(CANDIDATES, len(cuts) + 1))
        named = [name for name in early if usable[name] in chosen]
    taps = [Tap(name, costs.seen[name].shape, costs.up_to([name]) / total) for name in dict.fromkeys([*named, last])]
    return sorted(taps, key=lambda tap: tap.depth)


def _is_map(costs: Compute, name: str) -> bool:
    seen = costs.seen[name]
    return seen.dtype == np.float32 and len(seen.shape) in (3, 4) and seen.shape[0] == 1 and seen.size > max(seen.shape)


def add_features(graft: Graft, tap: Tap, max_grid: int) -> tuple[str, int]:
    """A row of pooled values, and its length. Their square roots are taken, which tames a few large activations."""
    tensor, shape = tap.tensor, tap.shape
    if len(shape) == 3:  # The first token, which may be a class token, and the mean of all.
        first = graft.add("Gather", tensor, graft.constant(0, np.int64), axis=1)
        mean = graft.add("Flatten", graft.add("GlobalAveragePool", graft.add("Transpose", tensor, perm=[0, 2, 1])))
        row, length = graft.add("Concat", first, mean, axis=1), 2 * shape[2]
    else:
        if has_channels_last(shape):
            tensor, shape = graft.add("Transpose", tensor, perm=[0, 3, 1, 2]), (1, shape[3], *shape[1:3])
        grid, kernel, strides = pooling(shape[1], shape[2:], max_grid)
        row = graft.add("Flatten", graft.add("AveragePool", tensor, kernel_shape=kernel, strides=strides))
        length = shape[1] * grid * grid
    return graft.add("Mul", graft.add("Sign", row), graft.add("Sqrt", graft.add("Abs", row))), length
