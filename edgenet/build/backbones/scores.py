"""Adapts an ONNX classifier's outputs, however they were exported, to one row of float32 logits."""

import re
from collections.abc import Collection
from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper

from edgenet.build.backbones.survey import session_of
from edgenet.build.progress import Notes, say
from edgenet.errors import InputError, names, suggest
from edgenet.fabric.wire.tensors import Tensors
from edgenet.model.cut.files import CARRIED
from edgenet.model.cut.flow import Flow
from edgenet.model.cut.graft import PREFIX, Graft
from edgenet.model.cut.parts import pruned
from edgenet.model.cut.points import VIEWS

SCORES = f"{PREFIX}scores"

_SHAPING = VIEWS - {"Shape"} | {"Transpose"}
_CONVERTING = {"Cast", "QuantizeLinear", "DequantizeLinear"}
_ACTIVATIONS = ("Softmax", "Sigmoid", "QLinearSoftmax", "QLinearSigmoid")
_LIKE_SCORES = re.compile(r"(?i)(?!.*aux).*(logit|score|prob|pred|softmax)")


def giving_numbers(model: ModelProto) -> ModelProto:
    """Returns the model without its text outputs. A ZipMap output is replaced by the scores that it reads."""
    flow, outputs = Flow(model), {}
    for declared in model.graph.output:
        if declared.type.tensor_type.elem_type in CARRIED:
            outputs[declared.name] = declared
        elif (node := _behind(flow, declared.name, {"Identity"})) and node.op_type == "ZipMap":
            outputs[node.input[0]] = helper.make_tensor_value_info(node.input[0], TensorProto.FLOAT, [None] * 2)
    if not outputs:
        raise InputError("gives only text, and no scores. Export it with its scores as an output")
    if list(outputs) == flow.outputs:
        return model
    graph = (copy := deepcopy(model)).graph
    graph.ClearField("output")
    graph.output.extend(outputs.values())
    return pruned(copy)


def giving_logits(
    model: ModelProto, example: Tensors, wanted: str, counts: Collection[int], notes: Notes
) -> tuple[ModelProto, int]:
    """Returns the model with SCORES as its only output, and its class count. `counts` are the label lists' lengths."""
    flow, graft, outputs = Flow(model), Graft(model), session_of(model).run(example)
    name = _chosen(flow, outputs, wanted, counts)
    size, activation = outputs[name].size, _activation(flow, name)
    if activation is None:
        logits = _logits_by_value(graft, flow, name, outputs[name], notes)
    elif activation.op_type.startswith("QLinear"):
        logits = graft.add("DequantizeLinear", *activation.input[:3])
    else:  # Bypass the model's own softmax: after a second softmax, no answer would be confident.
        logits = graft.add("Cast", activation.input[0], to=TensorProto.FLOAT)
    row = logits, graft.constant([-1, size], np.int64)
    if size > 1:
        if activation and activation.op_type.endswith("Sigmoid"):
            say("The model ends in a sigmoid for each class. The bundle answers with the likeliest class alone.")
        return pruned(graft.giving([graft.add("Reshape", *row, output=SCORES)])), size
    say("The model has one score, which is taken to be for the second of two classes.")
    # The softmax of 0 and z is the sigmoid of z.
    both = graft.add("Mul", graft.add("Reshape", *row), graft.constant([[0, 1]]), output=SCORES)
    return pruned(graft.giving([both])), 2


def _behind(flow: Flow, name: str, passed_over: Collection[str]) -> NodeProto | None:
    """Returns the node that produces a tensor, skipping backwards over the operators in `passed_over`."""
    while name in flow.producer:
        node: NodeProto = flow.nodes[flow.producer[name]]
        if node.op_type not in passed_over:
            return node
        name = node.input[0]
    return None


def _activation(flow: Flow, name: str) -> NodeProto | None:
    node = _behind(flow, name, _SHAPING | _CONVERTING)
    return node if node and node.op_type in _ACTIVATIONS else None


def _is_best_only(flow: Flow, name: str, value: NDArray[Any]) -> bool:
    node = _behind(flow, name, _SHAPING | _CONVERTING)
    return node is not None and (
        node.op_type in ("TopK", "ArgMax") or (node.op_type == "ReduceMax" and value.size == 1)
    )


def _chosen(flow: Flow, outputs: dict[str, NDArray[Any]], wanted: str, counts: Collection[int]) -> str:
    rows = [
        name
        for name, value in outputs.items()
        if (value.dtype.kind == "f" or value.dtype.name in ("uint8", "int8"))
        and value.size == max((1, *value.shape))
        and not _is_best_only(flow, name, value)
    ]
    if not rows:
        given = names(f"{name} of {value.dtype} {list(value.shape)}" for name, value in outputs.items())
        if all(value.size == max((1, *value.shape)) for value in outputs.values()):
            raise InputError(f"gives only its best answers ({given}). Export it without its last ArgMax or TopK")
        raise InputError(f"is no classifier: it gives {given}. `edgenet model split` makes a bundle that gives those")
    if wanted and wanted not in rows:
        raise InputError(f"has no row of scores called {wanted}. {suggest(wanted, rows)}")

    def source(name: str) -> str:
        start = activation.input[0] if (activation := _activation(flow, name)) else name
        return node.output[0] if (node := _behind(flow, start, _SHAPING | _CONVERTING)) else start

    # Logits and their softmax count as one candidate.
    rows = list({source(name): name for name in ([wanted] if wanted else rows)}.values())
    for is_likely in (
        lambda name: max(2, outputs[name].size) in counts,
        lambda name: _activation(flow, name) is not None,
        _LIKE_SCORES.match,
        lambda name: outputs[name].size > 1,
    ):
        rows = list(filter(is_likely, rows)) or rows
    if len(rows) > 1:
        raise InputError(f"has several outputs that could be the class scores. Give --scores, one of: {names(rows)}")
    if len(outputs) > 1:
        say(f"Scores: the output {rows[0]}")
    return rows[0]


def _logits_by_value(graft: Graft, flow: Flow, name: str, row: NDArray[Any], notes: Notes) -> str:
    """Adds nodes that turn an output into logits, judging by its values. No known activation produces this output."""
    maker, values = _behind(flow, name, _SHAPING), row.astype(np.float64)
    if row.dtype.kind == "f":
        scores, whole = graft.add("Cast", name, to=TensorProto.FLOAT), 1
    elif maker and maker.op_type.startswith(("QuantizeLinear", "QLinear", "QGemm")):
        scale = {"QuantizeLinear": maker.input[1:], "QLinearConv": maker.input[6:8]}.get(
            maker.op_type, maker.input[-2:]
        )
        return graft.add("DequantizeLinear", name, *scale)
    else:
        lowest = np.iinfo(row.dtype).min
        scores = graft.add("Sub", graft.add("Cast", name, to=TensorProto.FLOAT), graft.constant(lowest))
        values, whole = values - lowest, 255
    slack = 0.01 if whole == 1 else 2 + min(row.size, 128)
    if row.size > 1 and values.min() >= 0 and abs(values.sum() - whole) < slack:
        return graft.add("Log", graft.add("Max", scores, graft.constant(1e-30 if whole == 1 else 0.01)))
    if row.size == 1 and whole > 1:
        odds = graft.add(
            "Div", graft.add("Add", scores, graft.constant(0.5)), graft.add("Sub", graft.constant(255.5), scores)
        )
        return graft.add("Log", odds)
    if whole > 1:
        notes.warn(f"The model does not say what scale its output {name} has, so it will seem surer than it is.")
    return scores
