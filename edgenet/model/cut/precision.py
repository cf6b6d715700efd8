"""Converts a float16 model to float32. CPUs run float32 faster, and TensorRT converts back to float16 by itself."""

import numpy as np
from onnx import GraphProto, TensorProto, numpy_helper

from edgenet.model.cut.flow import subgraphs


def widen(graph: GraphProto) -> None:
    tensors = list(graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
            tensors += [attribute.t] if attribute.HasField("t") else []
        for inner in subgraphs(node):
            widen(inner)
    for tensor in tensors:
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for declared in (*graph.input, *graph.output, *graph.value_info):
        if declared.type.tensor_type.elem_type == TensorProto.FLOAT16:
            declared.type.tensor_type.elem_type = TensorProto.FLOAT
