"""Exports a torch module to ONNX that ONNX Runtime 1.16 loads. The file holds no local paths."""

import logging
import warnings
from collections.abc import Sequence

import onnx
import torch
from onnx import GraphProto, ModelProto
from torch import Tensor, nn

from edgenet.errors import InputError
from edgenet.model.cut.flow import subgraphs

OPSET = 18
IR_VERSION = 8


def export(module: nn.Module, examples: dict[str, Tensor], outputs: Sequence[str]) -> ModelProto:
    """Exports with a dynamic batch size. Each example's first axis is the batch, and must be longer than 1."""
    logging.getLogger("torch.onnx").setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
            for example in examples.values():
                shapes[example] = {0: torch.export.Dim.DYNAMIC}
            arguments = tuple(examples.values())
            program = torch.onnx.export(
                module.eval(),
                arguments,
                input_names=list(examples),
                output_names=list(outputs),
                dynamic_shapes=shapes.dynamic_shapes(module, arguments),  # type: ignore[no-untyped-call]
                opset_version=OPSET,
                dynamo=True,
                external_data=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(f"torch cannot export this network: {str(error.__cause__ or error).splitlines()[0]}") from None
    assert program is not None
    model: ModelProto = program.model_proto
    model.ir_version = IR_VERSION
    _strip(model.graph)
    onnx.checker.check_model(model)
    return model


def _strip(graph: GraphProto) -> None:
    """Removes metadata, because the exporter stores a Python stack trace with local paths on each node."""
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        item.ClearField("metadata_props")
        item.ClearField("doc_string")
    for node in graph.node:
        for inner in subgraphs(node):
            _strip(inner)
