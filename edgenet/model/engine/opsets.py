"""Lowers a model to the opset of a Jetson Nano's ONNX Runtime. This module needs the onnx package.

onnx's own converter cannot lower Pad, Resize or LayerNormalization, and torch exports nothing under opset 18.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    defs,
    helper,
    numpy_helper,
    shape_inference,
)

from edgenet.bundle.opsets import OLDEST_OPSET, opset_of

IR_VERSION = 8
# Later opsets only added types, attributes and trailing inputs to these operators. Nodes that use none are unchanged.
_EXTENDED = {
    *("AveragePool", "Cast", "CastLike", "Constant", "ConstantOfShape", "DequantizeLinear", "Equal", "GreaterOrEqual"),
    *("Identity", "If", "LeakyRelu", "LessOrEqual", "Loop", "LpPool", "Pad", "PRelu", "QuantizeLinear", "Reshape"),
    *("Resize", "ScatterElements", "ScatterND", "Shape", "Size", "Split", "Where"),
    *(f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")),
}

Constants = dict[str, TensorProto]
Shapes = dict[str, list[int]]


def save_stage(model: ModelProto, path: Path) -> int:
    """Saves the model, lowered if possible, and returns its opset."""
    onnx.save(model := lowered(model)[0], path)
    return opset_of(model)


def lowered(model: ModelProto) -> tuple[ModelProto, list[str]]:
    """Returns the lowered model, and the operators that prevent lowering. If any do, the model keeps its opset."""
    copy, obstacles, opset = ModelProto(), list[str](), opset_of(model)
    copy.CopyFrom(model)
    if opset > OLDEST_OPSET:
        obstacles += [function.name for function in model.functions]
        _lower(copy.graph, opset, {}, _shapes_in(model), obstacles)
    _drop_allowzero(list(_all_nodes(copy.graph)))
    # An old runtime refuses a domain of a later version even if nothing uses it.
    used = {node.domain for node in _all_nodes(copy.graph)} | {one.domain for one in model.functions}
    others = [
        entry
        for entry in model.opset_import
        if entry.domain not in ("", "ai.onnx") and (entry.domain in used or model.functions)
    ]
    copy.ClearField("opset_import")
    copy.opset_import.extend([helper.make_opsetid("", min(opset, OLDEST_OPSET)), *others])
    if opset > OLDEST_OPSET and not obstacles and not _has_sound_types(copy) and _has_sound_types(model):
        obstacles.append("a tensor's type")
    if obstacles:
        copy.CopyFrom(model)
    # Exporters write a newer IR version than the opset needs.
    copy.ir_version = min(
        copy.ir_version, {19: 9, 20: 9}.get(opset_of(copy), IR_VERSION if opset_of(copy) < 19 else 99)
    )
    return copy, sorted(set(obstacles))


def _has_sound_types(model: ModelProto) -> bool:
    try:
        shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (shape_inference.InferenceError, onnx.checker.ValidationError):
        return False
    return True


def _shapes_in(model: ModelProto) -> Shapes:
    """Returns the tensors' inferred shapes, with 0 for an unknown side."""
    graph = shape_inference.infer_shapes(model).graph
    types = {one.name: one.type.tensor_type for one in (*graph.input, *graph.value_info, *graph.output)}
    return {name: [axis.dim_value for axis in one.shape.dim] for name, one in types.items() if one.HasField("shape")}


def _drop_allowzero(nodes: list[NodeProto]) -> None:
    """torch sets `allowzero` on each Reshape, and ONNX Runtime 1.10 then refuses a -1. Only empty tensors need it."""
    if not any(node.op_type in ("NonZero", "NonMaxSuppression", "Compress", "Unique") for node in nodes):
        for node in (node for node in nodes if node.op_type == "Reshape"):
            node.ClearField("attribute")


def _inner_graphs(node: NodeProto) -> list[GraphProto]:
    return [one.g for one in node.attribute if one.type == AttributeProto.GRAPH]


def _all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for inner in _inner_graphs(node):
            yield from _all_nodes(inner)


def _lower(graph: GraphProto, opset: int, outer: Constants, shapes: Shapes, obstacles: list[str]) -> None:
    constants = outer | {one.name: one for one in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if _holds_tensor(node)}
    nodes: list[NodeProto] = []
    for node in graph.node:
        for inner in _inner_graphs(node):
            _lower(inner, opset, constants, shapes, obstacles)
        try:
            is_old = (
                node.domain not in ("", "ai.onnx") or defs.get_schema(node.op_type, opset).since_version <= OLDEST_OPSET
            )
            older = [node] if is_old else _old_equivalent(node, opset, constants, shapes)
        except (defs.SchemaError, ValueError):  # An ONNX Runtime operator, or an empty list attribute.
            older = []
        nodes += older
        obstacles += [] if older else [node.op_type]
    kept = [NodeProto.FromString(node.SerializeToString()) for node in nodes]
    graph.ClearField("node")
    graph.node.extend(kept)


def _holds_tensor(node: NodeProto) -> bool:
    return node.op_type == "Constant" and node.attribute[0].name == "value"


def _old_equivalent(node: NodeProto, opset: int, constants: Constants, shapes: Shapes) -> list[NodeProto]:
    """Returns equivalent nodes for the old opset, or an empty list if there are none."""
    kind, inputs = node.op_type, list(node.input)
    given: dict[str, Any] = {one.name: helper.get_attribute_value(one) for one in node.attribute}
    while inputs and not inputs[-1]:
        inputs.pop()
    if kind == "LayerNormalization":
        return _layer_norm(node, inputs, given, constants, len(shapes.get(inputs[0], ())))
    if (
        kind not in _EXTENDED
        or given.get("mode") == b"wrap"
        or given.get("coordinate_transformation_mode") == b"half_pixel_symmetric"
    ):
        return []
    old, new = defs.get_schema(kind, OLDEST_OPSET), defs.get_schema(kind, opset)
    if kind.startswith("Reduce") and len(inputs) == 2 and inputs[1] in constants:
        if axes := numpy_helper.to_array(constants[inputs.pop()]).ravel().tolist():
            given["axes"] = axes
            given.pop("noop_with_empty_axes", None)
    elif kind == "Split" and (count := given.pop("num_outputs", 0)):
        # Without explicit sizes, the old Split can only split evenly.
        side = shapes[inputs[0]][given.get("axis", 0)] if inputs[0] in shapes else 0
        if not side or side % count:
            return []
    for name in given.keys() - old.attributes.keys():
        default, value = new.attributes[name].default_value, given.pop(name)
        if not (
            value == helper.get_attribute_value(default) if default.type else name == "dilations" and max(value) == 1
        ):
            return []
    return [helper.make_node(kind, inputs, node.output, node.name, **given)] if len(inputs) <= old.max_input else []


def _layer_norm(
    node: NodeProto, inputs: list[str], given: dict[str, Any], constants: Constants, rank: int
) -> list[NodeProto]:
    """Expands a layer norm into the exact pattern that ONNX Runtime and TensorRT fuse again."""
    axis, scale = given.get("axis", -1), constants.get(inputs[1])
    if any(node.output[1:]) or scale is None or scale.data_type != TensorProto.FLOAT or axis >= rank:
        return []
    axes, nodes = list(range(axis if axis < 0 else axis - rank, 0)), list[NodeProto]()

    def add(kind: str, *taken: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, taken, [name := f"{node.output[0]}/{len(nodes)}"], name, **attributes))
        return name

    def constant(value: float) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))

    centred = add("Sub", inputs[0], add("ReduceMean", inputs[0], axes=axes))
    variance = add("ReduceMean", add("Pow", centred, constant(2)), axes=axes)
    scaled = add(
        "Mul", add("Div", centred, add("Sqrt", add("Add", variance, constant(given.get("epsilon", 1e-5))))), inputs[1]
    )
    if inputs[2:]:
        add("Add", scaled, inputs[2])
    nodes[-1].output[0] = node.output[0]
    return nodes
