"""Adds operators to a copy of an ONNX model."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from edgenet.model.cut.flow import subgraphs

PREFIX = "edgenet/"
# The orders of axes that move a feature map's channels to the end, and back.
TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


class Graft:
    def __init__(self, model: ModelProto) -> None:
        self.model = ModelProto()
        self.model.CopyFrom(model)
        self._graph = self.model.graph
        self._taken = {one.name for one in (*self._graph.initializer, *self._graph.node)}
        self._taken |= {name for node in self._graph.node for name in node.output}

    def _new_name(self, kind: str, first: int) -> str:
        """Returns an unused name. In a pruned model, the name that the node count suggests may be taken."""
        names = (f"{PREFIX}{kind}{number}" for number in itertools.count(first))
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        return name

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        name = self._new_name("weight", len(self._graph.initializer))
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        name = self._new_name(operator, len(self._graph.node))
        self._graph.node.append(helper.make_node(operator, inputs, [output or name], name, **attributes))
        return output or name

    def transposed(self, tensor: str, *order: int, output: str = "") -> str:
        return self.add("Transpose", tensor, perm=order, output=output)

    def giving(self, outputs: Sequence[str]) -> ModelProto:
        """The model, with these float32 matrices as its only outputs."""
        self._graph.value_info.extend(tensor for tensor in self._graph.output if tensor.name not in outputs)
        self._graph.ClearField("output")
        self._graph.output.extend(
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 2) for name in outputs
        )
        return self.model


def rename(graph: GraphProto, old: str, new: str) -> None:
    for tensor in (*graph.input, *graph.output, *graph.value_info):
        tensor.name = new if tensor.name == old else tensor.name
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
        for inner in subgraphs(node):
            rename(inner, old, new)
