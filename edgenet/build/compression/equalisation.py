"""Cross-layer equalisation, after Nagel et al., "Data-Free Quantization" (2019), here with data."""

from collections.abc import Iterable
from typing import Any

import networkx as nx
import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper, numpy_helper

from edgenet.build.compression.ranges import measure_ranges
from edgenet.fabric.wire.tensors import Tensors
from edgenet.model.cut.flow import Flow
from edgenet.model.cut.graft import PREFIX, Graft

# For the operators below, scaling an input channel by a positive factor scales that output channel equally.
_POOLS = ("AveragePool", "GlobalAveragePool")
_PROPORTIONAL = ("Relu", "MaxPool", "Add", *_POOLS)
MAX_FACTOR = 16.0
# At 1, every channel would fill the tensor's range, but the weights that read the tensor would round worse.
POWER = 0.75


class Convolutions:
    """Copies a model, and gives access to the convolutions whose weights no other node shares."""

    def __init__(self, model: ModelProto) -> None:
        self.graft = Graft(model)
        self.flow = Flow(self.graft.model)
        self._stored = {tensor.name: tensor for tensor in self.graft.model.graph.initializer}
        self.readers = self.flow.readers()
        self.nodes = {
            node.output[0]: node
            for node in self.flow.nodes
            if node.op_type == "Conv"
            and all(name in self._stored and len(self.readers[name]) == 1 for name in node.input[1:])
            and self.get(node.input[1]).ndim == 4
            and self.get(node.input[1]).dtype == np.float32
        }

    def get(self, name: str) -> NDArray[Any]:
        return numpy_helper.to_array(self._stored[name])

    def put(self, name: str, value: NDArray[Any]) -> None:
        self._stored[name].CopyFrom(numpy_helper.from_array(value.astype(np.float32), name))

    def per_weight(self, node: NodeProto, of_channel: NDArray[Any]) -> NDArray[Any]:
        """Spreads one value for each input channel over the convolution's weights."""
        outputs, inputs = self.get(node.input[1]).shape[:2]
        groups = of_channel.reshape(-1, inputs)
        return np.repeat(groups, outputs // len(groups), axis=0)[..., None, None]


def equalise(model: ModelProto, examples: Iterable[Tensors]) -> ModelProto:
    """Returns an equivalent model whose weak channels are amplified, since int8 has one scale for a whole tensor."""
    convs = Convolutions(model)
    tied: nx.Graph[str] = nx.Graph()
    tied.add_nodes_from(convs.nodes)
    through = {node.output[0]: node for node in convs.flow.nodes if node.op_type in _PROPORTIONAL}
    tied.add_edges_from((name, output) for output, node in through.items() for name in node.input)
    groups = [sorted(group) for group in nx.connected_components(tied) if _can_scale(group, convs, through)]
    ranges = measure_ranges(model, examples)
    for group in groups:
        peaks = [ranges[name].peak / (ranges[name].peak.max() + 1e-12) for name in group if name in ranges]
        if not peaks:
            continue
        factors = np.minimum(MAX_FACTOR, (np.max(peaks, axis=0) + 1e-12) ** -POWER)
        for name in group:
            for weights in convs.nodes[name].input[1:] if name in convs.nodes else []:
                convs.put(weights, (convs.get(weights).T * factors).T)
            for reader in convs.readers[name]:
                if reader.output[0] in convs.nodes:
                    convs.put(reader.input[1], convs.get(reader.input[1]) / convs.per_weight(reader, factors))
                elif reader.output[0] not in through:
                    _undo_before(reader, name, factors, convs.graft)
    return convs.graft.model


def _can_scale(group: set[str], convs: Convolutions, through: dict[str, NodeProto]) -> bool:
    """Whether convolutions of one width produce the group's tensors, and only convolutions read them.

    Another operator may read a pooled tensor, because the scaling is cheap to undo there.
    """
    widths = {len(convs.get(convs.nodes[name].input[1])) for name in group if name in convs.nodes}
    for name in group:
        is_pooled = name in through and through[name].op_type in _POOLS
        others = [
            node for node in convs.readers[name] if node.output[0] not in convs.nodes and node.output[0] not in through
        ]
        if name in convs.flow.outputs or not (name in convs.nodes or name in through):
            return False
        if any(not is_pooled or name not in node.input for node in others):
            return False
    return len(widths) == 1


def _undo_before(reader: NodeProto, name: str, factors: NDArray[Any], graft: Graft) -> None:
    nodes = graft.model.graph.node
    plain = f"{PREFIX}plain{len(nodes)}"
    place = next(place for place, node in enumerate(nodes) if node.output == reader.output)
    nodes[place].input[:] = [plain if one == name else one for one in nodes[place].input]
    nodes.insert(place, helper.make_node("Div", [name, graft.constant(factors[:, None, None])], [plain], plain))
