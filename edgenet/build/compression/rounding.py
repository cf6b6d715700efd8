"""Rounds convolutions' weights for int8 so that their outputs change least.

The weights that are not yet rounded compensate for each rounding error, as far as their inputs are correlated. This is
the method of Frantar et al., "GPTQ" (2022). The bias absorbs the mean of the remaining error.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto
from torch import Tensor
from torch.nn import functional

from edgenet.build.backbones.survey import session_of, with_outputs
from edgenet.build.compression.equalisation import Convolutions
from edgenet.fabric.wire.tensors import Tensors
from edgenet.model.cut.flow import attributes
from edgenet.model.engine.quantise import WEIGHT_LEVELS

# Larger filters get plain rounding. They lie in deep layers, where errors matter least, and are slow to measure.
MAX_FILTER_VALUES = 1200
PATCHES_PER_PICTURE = 256
DAMPING = 0.01


class _Patches:
    """The mean and covariance of one convolution's input patches, for each of its groups."""

    def __init__(self, node: NodeProto, shape: tuple[int, ...]) -> None:
        given = attributes(node)
        self._window = shape[2:], given.get("dilations", 1), given.get("pads", [0, 0])[:2], given.get("strides", 1)
        self.groups, self._width = given.get("group", 1), int(np.prod(shape[1:]))
        self.count, self._total = 0, torch.zeros(self.groups, self._width, 1).double()
        kept = self._width if self._width <= MAX_FILTER_VALUES else 0
        self._products = torch.zeros(self.groups, kept, kept)
        self._origin: Tensor | None = None

    def add(self, tensor: NDArray[Any]) -> None:
        kernel, dilations, pads, strides = self._window
        # With uneven or automatic padding, a small feature map could be smaller than the kernel.
        pads = [
            max(pad, (side - length + 1) // 2) for pad, side, length in zip(pads, kernel, tensor.shape[2:], strict=True)
        ]
        columns = functional.unfold(torch.from_numpy(tensor), kernel, dilations, tuple(pads), strides)[0]
        # An odd step, so that the samples do not fall into a few columns of the map.
        step = (columns.shape[1] // PATCHES_PER_PICTURE) | 1
        columns = columns[:, self.count % step :: step].reshape(self.groups, self._width, -1)
        # Subtract the first picture's mean before summing, or float32 would lose a small variance beside a large mean.
        self._origin = columns.mean(2, keepdim=True) if self._origin is None else self._origin
        columns = columns - self._origin
        self.count += columns.shape[2]
        self._total += columns.sum(2, keepdim=True)
        if self._products.numel():
            self._products.baddbmm_(columns, columns.mT)

    @property
    def mean(self) -> Tensor:
        assert self._origin is not None, "no picture was added"
        return self._origin + (self._total / self.count).float()

    def spreading(self) -> Tensor | None:
        """Returns a matrix whose row i says how best to spread the error of weight i over the later weights."""
        if not self._products.numel():
            return None
        offset = self._total / self.count
        covariance = self._products.double() / self.count - offset @ offset.mT
        usual = covariance.diagonal(dim1=1, dim2=2).mean(1).view(-1, 1, 1) + 1e-20
        damped = covariance / usual + max(DAMPING, 0.1 * self._width / self.count) * torch.eye(self._width)
        root: Tensor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True)
        return (root / root.diagonal(dim1=1, dim2=2).unsqueeze(2)).float()


def round_weights(model: ModelProto, examples: Iterable[Tensors], per_channel: bool) -> ModelProto:
    """Returns a float model whose weights are already rounded, so that the quantiser keeps their values."""
    convs = Convolutions(model)
    nodes = [node for node in convs.nodes.values() if node.input[0] in convs.flow.activations]
    seen = [_Patches(node, convs.get(node.input[1]).shape) for node in nodes]
    session = session_of(with_outputs(model, sorted({node.input[0] for node in nodes}) or convs.flow.outputs))
    for example in examples:
        values = session.run(example)
        for node, patches in zip(nodes, seen, strict=True):
            patches.add(values[node.input[0]])
    for node, patches in zip(nodes, seen, strict=True):
        stored = convs.get(node.input[1])
        exact = torch.tensor(stored).view(patches.groups, len(stored) // patches.groups, -1)
        rounded = _rounded(exact, patches.spreading(), per_channel)
        convs.put(node.input[1], rounded.view(stored.shape).numpy())
        if len(node.input) > 2:
            convs.put(node.input[2], convs.get(node.input[2]) - ((rounded - exact) @ patches.mean).flatten().numpy())
    return convs.graft.model


def _rounded(exact: Tensor, spreading: Tensor | None, per_channel: bool) -> Tensor:
    """`exact` has the shape groups x filters x values."""
    peak = exact.abs().amax(2 if per_channel else (0, 1, 2), keepdim=True)
    step = peak / WEIGHT_LEVELS + 1e-20
    levels = exact / step
    if spreading is not None:
        # Leave the largest weight unchanged, because the quantiser derives the step from it.
        free = (exact.abs() < peak).float()
        first = levels.clone()
        for index in range(levels.shape[2]):
            wanted = levels[..., index].clone()
            chosen = (
                torch.lerp(first[..., index], wanted, free[..., index]).round().clamp(-WEIGHT_LEVELS, WEIGHT_LEVELS)
            )
            levels[..., index:].addcmul_((chosen - wanted).unsqueeze(2), spreading[:, index : index + 1, index:])
    return levels.round() * step
