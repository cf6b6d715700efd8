"""A layer's description for the random forest, and finding the layers of an ONNX model."""

import math
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from onnx import NodeProto

from edgenet.model.cut.flow import Flow
from edgenet.model.cut.points import FUSED, VIEWS, Compute


class LayerKind(IntEnum):
    """Calibrations store these numbers."""

    CONVOLUTION = 0
    DEPTHWISE = 1
    PRODUCT = 2
    MAX_POOL = 3
    MEAN_POOL = 4
    GLOBAL_POOL = 5
    # CHEAP and SMOOTH have one input, and SMOOTH needs an exponential. PAIR has two inputs. COPY only moves data.
    CHEAP = 6
    SMOOTH = 7
    PAIR = 8
    COPY = 9


class Layer(NamedTuple):
    kind: int
    channels_in: int
    channels_out: int
    # The side of the input, taken as a square. For a matrix product, the number of rows.
    side: int
    kernel: int = 1
    stride: int = 1
    groups: int = 1

    @property
    def places(self) -> int:
        """The number of output positions. The layer gives one value for each position and channel."""
        return self.side if self.kind == LayerKind.PRODUCT else math.ceil(self.side / self.stride) ** 2

    @property
    def weights(self) -> int:
        return (self.kind <= LayerKind.PRODUCT) * self.channels_in * self.channels_out * self.kernel**2 // self.groups

    @property
    def steps(self) -> int:
        return self.places * (self.weights or self.channels_out * self.kernel**2)

    @property
    def values(self) -> int:
        """The number of values that the layer reads and writes."""
        return self.channels_in * self.places * self.stride**2 + self.channels_out * self.places + self.weights


_KINDS = {
    **dict.fromkeys(
        ("Sigmoid", "Tanh", "Softmax", "LogSoftmax", "Erf", "Exp", "Gelu", "LayerNormalization"), LayerKind.SMOOTH
    ),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Sum"), LayerKind.PAIR),
    **dict.fromkeys(("Concat", "Transpose", "Slice", "Split", "Pad", "Gather", "Resize"), LayerKind.COPY),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool", "ReduceMean"), LayerKind.GLOBAL_POOL),
    **dict.fromkeys(("Gemm", "MatMul"), LayerKind.PRODUCT),
    **dict.fromkeys((*FUSED, "HardSwish", "Cast"), LayerKind.CHEAP),
    "Conv": LayerKind.CONVOLUTION,
    "MaxPool": LayerKind.MAX_POOL,
    "AveragePool": LayerKind.MEAN_POOL,
}


class Found(NamedTuple):
    layer: Layer
    # The layer's operator, followed by the operators that are fused into it.
    nodes: list[NodeProto]

    @property
    def is_known(self) -> bool:
        return self.nodes[0].op_type in _KINDS


def layers_of(flow: Flow, costs: Compute) -> list[Found]:
    readers = Counter([*(name for names in flow.reads for name in names), *flow.outputs])
    found: list[Found] = []
    # For each tensor with a single reader: the convolution or product into which that reader could be fused.
    open_ends: dict[str, Found] = {}
    for node in (flow.nodes[index] for index in flow.active_nodes):
        shapes = [costs.shapes.get(name, ()) for name in (*node.input, node.output[0])]
        fuses = node.op_type in FUSED or (node.op_type == "Add" and shapes[0] == shapes[1])
        host = next((open_ends[name] for name in node.input if name in open_ends), None) if fuses else None
        if host:
            host.nodes.append(node)
        elif node.op_type not in VIEWS and shapes[-1]:
            found.append(host := Found(_layer(node, shapes), [node]))
        if host and host.layer.kind <= LayerKind.PRODUCT and readers[node.output[0]] == 1:
            open_ends[node.output[0]] = host
    return found


def plain_layer(kind: LayerKind, shape: Sequence[int]) -> Layer:
    """Returns an element-wise layer whose output has this shape."""
    channels = max(1, math.prod(shape[:2]))
    return Layer(kind, channels, channels, _side(shape))


def _side(shape: Sequence[int]) -> int:
    return max(1, round(math.prod(shape[2:]) ** 0.5))


def _layer(node: NodeProto, shapes: list[tuple[int, ...]]) -> Layer:
    kind, taken, given = _KINDS.get(node.op_type, LayerKind.SMOOTH), shapes[0], shapes[-1]
    settings = {one.name: list(one.ints) or [one.i] for one in node.attribute}
    if kind == LayerKind.PRODUCT:
        return Layer(kind, taken[-1], given[-1], math.prod(given[:-1]))
    if kind > LayerKind.MEAN_POOL:
        return plain_layer(kind, taken if kind == LayerKind.GLOBAL_POOL else given)
    kernel = _side([1, 1, *settings.get("kernel_shape", shapes[1][2:])])
    stride, groups = settings.get("strides", [1])[0], settings.get("group", [1])[0]
    kind = LayerKind.DEPTHWISE if 1 < groups == taken[1] else kind
    # Derive the side from the output's size, which accounts for padding.
    return Layer(kind, taken[1], given[1], stride * _side([1, 1, given[0], *given[2:]]), kernel, stride, groups)
