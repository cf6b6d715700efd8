"""The data flow of an ONNX graph: which tensors depend on its inputs, and which nodes produce and read each tensor."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, numpy_helper

from edgenet.errors import InputError

# These operators' outputs differ from run to run, so they cannot be copied into each stage as weights are.
_RANDOM = ("RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", "Multinomial", "Bernoulli")


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield attribute.g
        yield from attribute.graphs


def attributes(node: NodeProto) -> dict[str, Any]:
    return {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}


def reads(node: NodeProto) -> list[str]:
    """Returns the node's inputs, and the outer tensors that an If, Loop or Scan body uses without declaring them."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {tensor.name for tensor in graph.input} | _weights(graph)
        own |= {name for inner in graph.node for name in inner.output}
        used = [name for inner in graph.node for name in reads(inner)] + [tensor.name for tensor in graph.output]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(names))


def _weights(graph: GraphProto) -> set[str]:
    return {tensor.name for tensor in graph.initializer} | {tensor.values.name for tensor in graph.sparse_initializer}


class Flow:
    """Nodes are identified by their index in the graph. ONNX requires that order to be topological."""

    def __init__(self, model: ModelProto) -> None:
        graph = model.graph
        self.model = model
        self.nodes = list(graph.node)
        self.reads = [reads(node) for node in self.nodes]
        self.producer = {name: index for index, node in enumerate(self.nodes) for name in node.output if name}
        weights = _weights(graph)
        self.inputs = [tensor.name for tensor in graph.input if tensor.name not in weights]
        self.outputs = [tensor.name for tensor in graph.output]
        self.types = {tensor.name: tensor for tensor in (*graph.value_info, *graph.output, *graph.input)}
        # Any other tensor is a weight or depends only on weights, and is copied into each stage that needs it.
        self.activations = set(self.inputs)
        self.active_nodes: list[int] = []
        defined = weights | self.activations
        for index, node in enumerate(self.nodes):
            if unknown := [name for name in self.reads[index] if name not in defined]:
                raise InputError(f"the graph is broken: {node.op_type} reads {unknown[0]} before anything makes it")
            defined.update(node.output)
            if node.op_type in _RANDOM or not self.activations.isdisjoint(self.reads[index]):
                self.activations.update(filter(None, node.output))
                self.active_nodes.append(index)

    def readers(self) -> defaultdict[str, list[NodeProto]]:
        """For each tensor, the nodes that read it."""
        found = defaultdict(list)
        for node, names in zip(self.nodes, self.reads, strict=True):
            for name in names:
                found[name].append(node)
        return found

    def constant(self, name: str) -> NDArray[Any] | None:
        """The value of a weight, or of a Constant node's output."""
        tensors = [tensor for tensor in self.model.graph.initializer if tensor.name == name]
        if name in self.producer and (node := self.nodes[self.producer[name]]).op_type == "Constant":
            tensors += [attribute.t for attribute in node.attribute if attribute.name == "value"]
        return numpy_helper.to_array(tensors[0]) if tensors else None

    def ancestors(self, names: Iterable[str], given: Iterable[str] = ()) -> set[int]:
        """The nodes that compute these tensors from the `given` ones."""
        found: set[int] = set()
        visited, pending = set(given), list(names)
        while pending:
            name = pending.pop()
            if name not in visited and name in self.producer:
                visited.add(name)
                found.add(self.producer[name])
                pending += self.reads[self.producer[name]]
        return found
