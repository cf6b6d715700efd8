"""Runs an ONNX model that is still in memory, and learns its tensors' types and shapes from one run."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, ValueInfoProto, helper

from edgenet.errors import InputError
from edgenet.fabric.wire.tensors import DTYPES, Tensors
from edgenet.model.cut.files import CARRIED
from edgenet.model.cut.flow import Flow
from edgenet.model.cut.points import Compute, Seen
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.sessions import Session

CPU = Processor(["cpu"])


def session_of(model: ModelProto, processor: Processor = CPU) -> Session:
    with tempfile.TemporaryDirectory(prefix="edgenet-") as folder:
        path = Path(folder, "model.onnx")
        onnx.save(model, path)
        try:
            return Session(path, processor)
        except InputError as error:
            raise InputError(str(error).replace(str(path), "The model")) from None


def with_outputs(model: ModelProto, names: list[str]) -> ModelProto:
    """Returns a copy of the model with these tensors as outputs. ONNX Runtime infers their types."""
    copy = ModelProto()
    copy.CopyFrom(model)
    known = {tensor.name: tensor for tensor in (*model.graph.value_info, *model.graph.output)}
    copy.graph.ClearField("output")
    copy.graph.output.extend(known.get(name, ValueInfoProto(name=name)) for name in names)
    return copy


def showing_all(flow: Flow) -> Session:
    """Returns a session that outputs every tensor that NumPy can hold. Run shape inference on the model first."""
    names = [name for node in flow.nodes for name in node.output if name and _may_be_plain(flow.types.get(name))]
    return session_of(with_outputs(flow.model, names or flow.outputs))


def survey(model: ModelProto, example: Tensors) -> tuple[Flow, Compute]:
    """Finds types and shapes by running the model. Shape inference stops at custom operators and computed shapes."""
    flow = Flow(onnx.shape_inference.infer_shapes(model))
    values = {**example, **showing_all(flow).run(example)}
    seen = {
        name: Seen(value.dtype, value.shape)
        for name, value in values.items()
        if isinstance(value, np.ndarray) and value.dtype.name in DTYPES and value.ndim <= 8
    }
    for name, one in seen.items():
        if name not in flow.types or not flow.types[name].type.tensor_type.HasField("shape"):
            kind = helper.np_dtype_to_tensor_dtype(one.dtype)
            flow.types[name] = helper.make_tensor_value_info(name, kind, [None] * len(one.shape))
    return flow, Compute(flow, seen)


def _may_be_plain(declared: ValueInfoProto | None) -> bool:
    """Whether the value could be a tensor that NumPy can hold."""
    if declared is None or declared.type.WhichOneof("value") is None:
        return True
    return declared.type.tensor_type.elem_type in CARRIED
