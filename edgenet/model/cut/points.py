"""Where a graph can be cut, what would cross each cut, and how much compute lies before it."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgenet.errors import names
from edgenet.model.cut.flow import Flow

# ONNX Runtime folds FUSED operators into the convolution or product before them. VIEWS move no data.
FUSED = frozenset({"BatchNormalization", "Relu", "Clip", "LeakyRelu", "HardSigmoid"})
VIEWS = frozenset({"Identity", "Dropout", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Shape"})
_LAYER = re.compile("Conv|MatMul|Gemm|Einsum")


class Seen(NamedTuple):
    """A tensor's type and shape in one run of the model."""

    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Cut:
    # The operator just before the cut.
    after: str
    tensors: tuple[str, ...]
    bytes: int
    # The share of the model's multiply-adds that come before the cut.
    compute: float
    # True if a model input crosses the cut, and so would leave its device.
    carries_input: bool

    def __str__(self) -> str:
        tensors = names(self.tensors, 4)
        note = " (carries an input)" if self.carries_input else ""
        return f"{self.bytes:>13,} bytes after {self.compute:6.1%} of the compute, at {self.after}: {tensors}{note}"


class Compute:
    """Counts multiply-adds for convolutions and matrix products, and one per output value for other operators."""

    def __init__(self, flow: Flow, seen: Mapping[str, Seen]) -> None:
        self._flow, self.seen = flow, seen
        shapes = {tensor.name: tuple(tensor.dims) for tensor in flow.model.graph.initializer}
        self.shapes = shapes | {name: one.shape for name, one in seen.items()}
        self.of_node = {index: self._count(index) for index in flow.active_nodes}

    def _count(self, index: int) -> int:
        node = self._flow.nodes[index]
        made = sum(math.prod(self.shapes.get(name, (0,))) for name in node.output)
        first, second, _, fourth = (self.shapes.get(name, (1,)) for name in [*node.input, "", "", "", ""][:4])
        if node.op_type == "QLinearConv":
            return made * math.prod(fourth[1:])
        if node.op_type in ("Conv", "ConvInteger"):
            return made * math.prod(second[1:])
        if node.op_type == "ConvTranspose":
            return math.prod(first) * math.prod(second[1:])
        if node.op_type in ("MatMul", "MatMulInteger", "Gemm", "QLinearMatMul", "QGemm") and first:
            return made * first[-1]
        return made

    def has_learnt(self, tensors: Iterable[str]) -> bool:
        """Whether a layer with weights precedes the tensors. If not, they are just the scaled or transposed picture."""
        return any(_LAYER.search(self._flow.nodes[index].op_type) for index in self._flow.ancestors(tensors))

    def up_to(self, tensors: Iterable[str]) -> int:
        return sum(self.of_node.get(index, 0) for index in self._flow.ancestors(tensors))


def find_cuts(flow: Flow, costs: Compute, unfused: Collection[str] = ()) -> list[Cut]:
    """Returns a cut between each two operators, wherever all live values are numeric tensors.

    The `unfused` tensors may cross a cut even beside a quantising operator.
    """
    needed = flow.ancestors(flow.outputs)
    order = [index for index in flow.active_nodes if index in needed]
    # Nodes that read only the inputs go first, so that no input stays alive just for a late Shape node.
    inner = flow.activations.difference(flow.inputs)
    order.sort(key=lambda index: not inner.isdisjoint(flow.reads[index]))
    last_read = {name: place for place, index in enumerate(order) for name in flow.reads[index]}
    last_read |= dict.fromkeys(flow.outputs, len(order))
    # Runtimes fuse DequantizeLinear, an operator and QuantizeLinear into one integer kernel.
    fused = {node.input[0] for node in flow.nodes if node.op_type == "QuantizeLinear"}
    fused |= {node.output[0] for node in flow.nodes if node.op_type == "DequantizeLinear"}
    fused -= {*flow.inputs, *flow.outputs, *unfused}
    total, done = max(1, sum(costs.of_node[index] for index in order)), 0
    alive, cuts = list(flow.inputs), []
    for place, index in enumerate(order[:-1]):
        node = flow.nodes[index]
        done += costs.of_node[index]
        alive = [name for name in (*alive, *node.output) if name and last_read.get(name, -1) > place]
        if all(name in costs.seen and name not in fused for name in alive):
            size = sum(costs.seen[name].size * costs.seen[name].dtype.itemsize for name in alive)
            cuts.append(Cut(node.op_type, tuple(alive), size, done / total, not inner.issuperset(alive)))
    return cuts


def balanced(cuts: Sequence[Cut], stages: int) -> list[Cut]:
    """Picks cuts for stages of about equal compute, preferring few bytes. Needs at least `stages - 1` cuts."""
    chosen, start = [], 0
    for number in range(1, stages):
        ideal = number / stages
        places = range(start, len(cuts) - (stages - 1 - number))
        reach = max(0.25 / stages, min(abs(cuts[place].compute - ideal) for place in places) + 0.01)
        near = [place for place in places if abs(cuts[place].compute - ideal) <= reach]
        # On a tie, take the later cut, which leaves an activation function fused with its layer.
        best = min(near, key=lambda place: (cuts[place].bytes, round(abs(cuts[place].compute - ideal), 2), -place))
        chosen.append(cuts[best])
        start = best + 1
    return chosen
