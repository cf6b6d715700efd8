"""An ONNX graph as a torch module, so that gradients can flow through it and torch's GPU can run it."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, helper, numpy_helper
from torch import Tensor, nn
from torch.nn import functional as F

from edgenet.model.cut.flow import Flow, attributes

Attributes = dict[str, Any]


def _padded(x: Tensor, a: Attributes, fill: float = 0.0) -> tuple[Tensor, list[int]]:
    """Returns the tensor and the padding for torch to add. Torch pads symmetrically, so uneven padding is done here."""
    top, left, bottom, right = a.get("pads", [0] * 4)
    if (top, left) == (bottom, right):
        return x, [top, left]
    return F.pad(x, (left, right, top, bottom), value=fill), [0, 0]


def _conv(a: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x, pads = _padded(x, a)
    return F.conv2d(x, weight, bias, a.get("strides", 1), pads, a.get("dilations", 1), a.get("group", 1))


def _max_pool(a: Attributes, x: Tensor) -> Tensor:
    x, pads = _padded(x, a, -torch.inf)
    return F.max_pool2d(
        x, a["kernel_shape"], a.get("strides", 1), pads, a.get("dilations", 1), bool(a.get("ceil_mode"))
    )


def _average_pool(a: Attributes, x: Tensor) -> Tensor:
    x, pads = _padded(x, a)
    ceil, counts_pads = bool(a.get("ceil_mode")), bool(a.get("count_include_pad"))
    return F.avg_pool2d(x, a["kernel_shape"], a.get("strides", 1), pads, ceil, counts_pads)


def _gemm(a: Attributes, x: Tensor, weight: Tensor, bias: Tensor | float = 0.0) -> Any:
    product = (x.T if a.get("transA") else x) @ (weight.T if a.get("transB") else weight)
    return a.get("alpha", 1.0) * product + a.get("beta", 1.0) * bias


def _reshape(a: Attributes, x: Tensor, shape: Tensor) -> Tensor:
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape.tolist())])


def _axes(a: Attributes, given: Tensor | None) -> list[int]:
    return list(a.get("axes", [])) if given is None else given.tolist()


def _unsqueeze(a: Attributes, x: Tensor, given: Tensor | None = None) -> Tensor:
    axes = _axes(a, given)
    return functools.reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(axes)) for axis in axes), x)


def _slice(
    a: Attributes, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    index = [slice(None)] * x.ndim
    for place, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        start, end = (max(-x.shape[axis], min(int(one[place]), x.shape[axis])) for one in (starts, ends))
        index[axis] = slice(start, end, 1 if steps is None else int(steps[place]))
    return x[tuple(index)]


def _split(a: Attributes, x: Tensor, sizes: Tensor | None = None) -> Sequence[Tensor]:
    axis = a.get("axis", 0)
    return x.chunk(a["outputs"], axis) if sizes is None else torch.split(x, sizes.tolist(), axis)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, *inputs: function(*inputs)


_PLAIN: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs, "Add": operator.add, "Erf": torch.erf, "Exp": torch.exp, "HardSwish": F.hardswish,
    "Identity": lambda x: x, "Log": torch.log, "MatMul": torch.matmul, "Max": torch.maximum, "Mul": operator.mul,
    "Neg": torch.neg, "Pow": torch.pow, "Reciprocal": torch.reciprocal, "Relu": torch.relu, "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Round": torch.round, "Softplus": F.softplus, "Sub": operator.sub, "Tanh": torch.tanh, "Where": torch.where,
    "Equal": torch.eq, "Dropout": lambda x, *_: x,
    "Div": lambda x, y: torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc"),
    "Clip": lambda x, low=None, high=None: x.clamp(*(end if end is None else float(end) for end in (low, high))),
    "Expand": lambda x, shape: x.expand(np.broadcast_shapes(x.shape, shape.tolist())),
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdim=True),
    # Gives the exact square root, but with a gradient that stays finite at 0.
    "Sqrt": lambda x: (soft := (x + 1e-3).sqrt()) + (x.sqrt() - soft).detach(),
}  # fmt: skip

OPERATORS: dict[str, Callable[..., Any]] = {name: _plain(function) for name, function in _PLAIN.items()} | {
    "AveragePool": _average_pool,
    "BatchNormalization": lambda a, x, w, b, mean, var: F.batch_norm(x, mean, var, w, b, eps=a.get("epsilon", 1e-5)),
    "Cast": lambda a, x: x.to(getattr(torch, helper.tensor_dtype_to_np_dtype(a["to"]).name)),
    "Concat": lambda a, *parts: torch.cat(parts, a["axis"]),
    "Conv": _conv,
    "Flatten": lambda a, x: x.reshape(int(np.prod(x.shape[: a.get("axis", 1)])), -1),
    "Gather": lambda a, x, at: x[(slice(None),) * (a.get("axis", 0) % x.ndim) + (at if at.ndim else int(at),)],
    "GatherND": lambda a, x, at: x[at.unbind(-1)],
    "Gemm": _gemm,
    "HardSigmoid": lambda a, x: (a.get("alpha", 0.2) * x + a.get("beta", 0.5)).clamp(0, 1),
    "LayerNormalization": lambda a, x, w, b=None: F.layer_norm(x, w.shape, w, b, a.get("epsilon", 1e-5)),
    "LeakyRelu": lambda a, x: F.leaky_relu(x, a.get("alpha", 0.01)),
    "MaxPool": _max_pool,
    "ReduceMean": lambda a, x, axes=None: x.mean(_axes(a, axes), keepdim=bool(a.get("keepdims", 1))),
    "Reshape": _reshape,
    "Shape": lambda a, x: torch.tensor(x.shape[a.get("start", 0) : a.get("end")]),
    "Slice": _slice,
    "Softmax": lambda a, x: x.softmax(a.get("axis", -1)),
    "Split": _split,
    "Squeeze": lambda a, x, axes=None: x.squeeze(_axes(a, axes) or list(range(x.ndim))),
    "Transpose": lambda a, x: x.permute(a.get("perm") or list(range(x.ndim))[::-1]),
    "Unsqueeze": _unsqueeze,
}


def unsupported(model: ModelProto) -> list[str]:
    """Returns the model's operators that a replica cannot run."""
    names = set()
    for node in model.graph.node:
        given = {} if node.op_type == "Constant" else attributes(node)
        is_odd = given.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID") or len(given.get("strides", "hw")) != 2
        if is_odd or given.get("batch_dims") or node.op_type not in (*OPERATORS, "Constant"):
            names.add(node.op_type)
    return sorted(names)


class Replica(nn.Module):
    """Runs an ONNX graph with frozen weights. It takes a batch even if the graph was made for one picture."""

    def __init__(self, flow: Flow, device: torch.device) -> None:
        super().__init__()
        self._flow = flow
        self._attributes = [attributes(node) | {"outputs": len(node.output)} for node in flow.nodes]
        arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in flow.model.graph.initializer}
        for node in flow.nodes:
            if node.op_type == "Constant":
                value = helper.get_attribute_value(node.attribute[0])
                arrays[node.output[0]] = numpy_helper.to_array(value) if node.attribute[0].name == "value" else value
        self._weights = {name: _placed(torch.tensor(array), device) for name, array in arrays.items()}
        shapes = [arrays.get(node.input[1]) for node in flow.nodes if node.op_type == "Reshape"]
        # A graph with a dynamic batch axis may still reshape to a batch of 1.
        is_fixed = any(shape is not None and np.ravel(shape)[:1].tolist() == [1] for shape in shapes)
        self._takes_batches = not (is_fixed or flow.types[flow.inputs[0]].type.tensor_type.shape.dim[0].dim_value)

    def forward(self, given: dict[str, Tensor], wanted: Sequence[str]) -> list[Tensor]:
        """Computes the `wanted` tensors from the `given` ones, which may be any tensors of the graph."""
        if self._takes_batches:
            return self._run(given, wanted)
        each = torch.vmap(lambda one: self._run({name: value[None] for name, value in one.items()}, wanted))
        return [value[:, 0] for value in each(given)]

    def _run(self, given: dict[str, Tensor], wanted: Sequence[str]) -> list[Tensor]:
        flow, known = self._flow, self._weights | given
        order = sorted(flow.ancestors(wanted, known))
        last_read = {name: index for index in order for name in flow.reads[index] if name not in wanted}
        for index in order:
            node = flow.nodes[index]
            made = OPERATORS[node.op_type](
                self._attributes[index], *(known[name] if name else None for name in node.input)
            )
            known.update(zip(node.output, [made] if isinstance(made, Tensor) else made, strict=False))
            for name in flow.reads[index]:
                if last_read.get(name) == index:
                    del known[name]
        return [known[name] for name in wanted]


def _placed(weight: Tensor, device: torch.device) -> Tensor:
    """Moves a float weight to the device. Integers are shapes and indices, and stay on the CPU for Python to read."""
    if not weight.is_floating_point():
        return weight
    return weight.to(device, memory_format=torch.channels_last if weight.ndim == 4 else torch.preserve_format)
