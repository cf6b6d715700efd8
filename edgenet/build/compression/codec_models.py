"""Writes a bottleneck's encoder and decoder as ONNX models. Their large convolutions are int8 if the token is."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper
from torch import Tensor

from edgenet.build.compression.autoencoder import Autoencoder
from edgenet.build.compression.layers import WHOLE_NUMBERS, Activation, add_conv, as_float, as_levels, rounded
from edgenet.bundle.manifest import Scale
from edgenet.model.cut.graft import TO_NCHW, TO_NHWC, Graft
from edgenet.model.engine.stages import CODE, TENSOR

OPSET, IR_VERSION = 13, 7


def encoder_of(coder: Autoencoder, scale: Scale | None) -> ModelProto:
    """`scale` is the token's scale, or None for a float token."""
    layout, graft = coder.layout, _empty(TENSOR, _token_shape(coder, scale), bool(scale))
    name = graft.transposed(TENSOR, *TO_NCHW) if scale and scale.channels_last else TENSOR
    if len(layout.shape) == 3:
        name = graft.add("Unsqueeze", graft.transposed(name, 0, 2, 1), graft.constant([3], np.int64))
    elif layout.channels_last:
        name = graft.transposed(name, *TO_NCHW)
    weight = _array(coder.matrices()[0] / coder.steps[..., None])
    bias = (
        _array(coder.tops).ravel() / 2 - (rounded(weight) if scale else weight)[..., 0, 0] @ _array(coder.mean).ravel()
    )
    side = layout.side
    filters, pads = weight.reshape(-1, layout.channels, side, side), [0, 0, *layout.padding]
    levels = add_conv(graft, Activation(name, scale), filters, bias, WHOLE_NUMBERS, strides=[side, side], pads=pads)
    name = as_levels(graft, levels, WHOLE_NUMBERS)
    if not coder.is_quick:
        clipped = graft.add("Min", graft.add("Cast", name, to=TensorProto.FLOAT), graft.constant(coder.tops))
        packing = (coder.bytes_of.T * coder.places.flatten())[..., None, None]
        name = as_levels(graft, Activation(graft.add("Conv", clipped, graft.constant(packing))), WHOLE_NUMBERS)
    return _ending(graft, graft.transposed(name, *TO_NHWC), CODE, coder.code_shape, is_uint8=True)


def decoder_of(coder: Autoencoder, scale: Scale | None) -> ModelProto:
    layout, graft = coder.layout, _empty(CODE, coder.code_shape, is_uint8=True)
    side, (rows, columns) = layout.side, layout.cells
    # With the channels last within each patch, putting the patches together moves long runs of bytes.
    order = np.arange(layout.values).reshape(layout.channels, -1).T.ravel()
    weight, bias = (_array(one)[order] for one in coder.matrices()[1:])
    code = Activation(graft.transposed(CODE, *TO_NCHW), WHOLE_NUMBERS)
    if coder.is_quick:
        code, weight = code if scale else Activation(as_float(graft, code)), weight * _array(coder.steps)
        bias = bias - (rounded(weight) if scale else weight)[..., 0, 0] @ _array(coder.tops).ravel() / 2
    else:
        code = Activation(_with_context(graft, coder, as_float(graft, code)))
    patches = add_conv(graft, code, weight, bias, scale or WHOLE_NUMBERS)
    if scale:
        name = as_levels(graft, patches, scale)
    else:
        name = graft.add("Relu", patches.name) if coder.is_rectified else patches.name
    name = _reshaped(graft, graft.transposed(name, *TO_NHWC), rows, columns, side, side * layout.channels)
    name = _reshaped(graft, graft.transposed(name, 0, 1, 3, 2, 4), rows * side, columns * side, layout.channels)
    if any(layout.padding):
        name = graft.add("Slice", name, *(graft.constant(one, np.int64) for one in ([0, 0], layout.sides, [1, 2])))
    if len(layout.shape) == 3:
        name = _reshaped(graft, name, *layout.shape[1:])
    elif layout.channels_last == bool(scale and scale.channels_last):
        # The token is channels-first if neither layout moves the channels, and has them moved twice if both do.
        name = graft.transposed(name, *(TO_NHWC if layout.channels_last else TO_NCHW))
    return _ending(graft, name, TENSOR, _token_shape(coder, scale), bool(scale))


def _with_context(graft: Graft, coder: Autoencoder, code: str) -> str:
    """Unpacks each component from its byte, and appends features from the neighbouring patches."""
    assert coder.context is not None
    own_byte = graft.add("Gather", code, graft.constant(coder.bytes_of.argmax(1), np.int64), axis=1)
    shifted, count = graft.add("Floor", graft.add("Div", own_byte, graft.constant(coder.places))), coder.tops + 1
    higher = graft.add(
        "Mul", graft.add("Floor", graft.add("Div", shifted, graft.constant(count))), graft.constant(count)
    )
    centred = graft.add("Sub", graft.add("Sub", shifted, higher), graft.constant(coder.tops / 2))
    values = graft.add("Mul", centred, graft.constant(coder.steps))
    weight, bias = (graft.constant(_array(one)) for one in coder.context.parameters())
    return graft.add("Concat", values, graft.add("Relu", graft.add("Conv", values, weight, bias, pads=[1] * 4)), axis=1)


def _token_shape(coder: Autoencoder, scale: Scale | None) -> tuple[int, ...]:
    shape = coder.layout.shape
    return tuple(shape[axis] for axis in TO_NHWC) if scale and scale.channels_last else shape


def _array(tensor: Tensor) -> NDArray[Any]:
    return tensor.numpy(force=True)


def _reshaped(graft: Graft, name: str, *sizes: int) -> str:
    return graft.add("Reshape", name, graft.constant([-1, *sizes], np.int64))


def _declared(name: str, shape: tuple[int, ...], is_uint8: bool) -> Any:
    return helper.make_tensor_value_info(name, TensorProto.UINT8 if is_uint8 else TensorProto.FLOAT, ["n", *shape[1:]])


def _empty(name: str, shape: tuple[int, ...], is_uint8: bool) -> Graft:
    graph = helper.make_graph([], "bottleneck", [_declared(name, shape, is_uint8)], [])
    opsets = [helper.make_opsetid("", OPSET)]
    return Graft(helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets, producer_name="edgenet"))


def _ending(graft: Graft, last: str, name: str, shape: tuple[int, ...], is_uint8: bool) -> ModelProto:
    graft.add("Identity", last, output=name)
    graft.model.graph.output.append(_declared(name, shape, is_uint8))
    return graft.model
