"""Makes a model that was exported for a fixed batch take one picture at a time."""

from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, helper, numpy_helper

from edgenet.build.backbones.survey import session_of, with_outputs
from edgenet.errors import InputError
from edgenet.model.cut.flow import Flow
from edgenet.model.cut.graft import PREFIX
from edgenet.model.engine.process import RunFailed

# _SHAPED operators take their output's shape as last input. _JOINING operators may take a weight with a batch axis.
_SHAPED = {"Reshape": 2, "Expand": 2, "Resize": 4}
_JOINING = ("Concat", "Add", "Sub", "Mul", "Where")


def with_batch_of_one(model: ModelProto, batch: NDArray[np.float32]) -> ModelProto:
    """Returns a copy of the model that takes one picture. `batch` is a full batch of different pictures."""
    flow, size = Flow(model), len(batch)
    shapes, weights = {}, set()
    for node in (flow.nodes[index] for index in flow.active_nodes):
        if len(node.input) == _SHAPED.get(node.op_type) and node.input[-1] not in flow.activations:
            shapes[node.output[0]] = node
        elif node.op_type in _JOINING:
            weights |= set(node.input) - flow.activations
    # An exporter writes the batch size into shapes as a plain number. To find the batch axis, change the first picture:
    # along that axis, only the first part of the tensor changes.
    session = session_of(with_outputs(model, list(dict.fromkeys([*flow.outputs, *shapes, *weights]))))
    before, after = (session.run({flow.inputs[0]: one}) for one in (batch, np.concatenate([batch[-1:], batch[1:]])))
    graph = (single := deepcopy(model)).graph

    def constant(value: NDArray[Any]) -> str:
        graph.initializer.append(numpy_helper.from_array(value, f"{PREFIX}single{len(graph.initializer)}"))
        return str(graph.initializer[-1].name)

    for node in graph.node:
        if (name := node.output[0]) in shapes:
            node.input[-1] = constant(_single_shape(before[name] != after[name], size))
        elif node.op_type in _JOINING:
            for place, name in enumerate(node.input):
                value = before.get(name) if name in weights else None
                if value is not None and value.ndim > 1 and len(value) == size and (value == value[:1]).all():
                    is_channels = node.op_type != "Concat" and value.shape[1:] == (1, 1)
                    node.input[place] = name if is_channels else constant(value[:1])
    graph.ClearField("value_info")
    next(one for one in graph.input if one.name == flow.inputs[0]).type.tensor_type.shape.dim[0].dim_value = 1
    for declared in graph.output:
        kind = declared.type.tensor_type.elem_type
        declared.CopyFrom(helper.make_tensor_value_info(declared.name, kind, [None] * before[declared.name].ndim))
    try:
        got = session_of(single).run({flow.inputs[0]: batch[:1]})
    except (RunFailed, InputError):
        got = {}
    if not (got and all(_is_first_of(got[name], before[name], size) for name in got)):
        raise InputError(f"its operators work only on {size} pictures at a time. Export it with a batch of 1")
    return single


def _single_shape(changed: NDArray[np.bool_], size: int) -> NDArray[np.int64]:
    shape = np.array(changed.shape, np.int64)
    for axis, length in enumerate(changed.shape):
        along = np.moveaxis(changed, axis, 0)
        if length % size == 0 and along.any() and not along[length // size :].any():
            shape[axis] //= size
            break
    return shape


def _is_first_of(one: NDArray[Any], whole: NDArray[Any], size: int) -> bool:
    got, first = (array.ravel()[: whole.size // size].astype(np.float64) for array in (one, whole))
    return one.size * size == whole.size and np.allclose(got, first, atol=1e-4 + 0.02 * np.abs(first).max(initial=0))
