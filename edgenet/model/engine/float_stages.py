"""Converts tensors between a stage's float32 file and its int8 file. A token on a link always has the int8 form."""

import numpy as np

from edgenet.bundle.manifest import Stage
from edgenet.fabric.wire.tensors import Tensors


def to_float(stage: Stage, token: Tensors) -> Tensors:
    """Converts the token that `stage` passed on into inputs for the next stage's float32 file."""
    tensors = {name: one for name, one in token.items() if name not in stage.float_passes}
    for name, float_name in stage.float_passes.items():
        array = token[name]
        if scale := stage.scales.get(name):
            array = np.ascontiguousarray(array.transpose(0, 3, 1, 2) if scale.channels_last else array, np.float32)
            array = (array - np.float32(scale.zero_point)) * np.float32(scale.scale)
        tensors[float_name] = array
    return tensors


def from_float(stage: Stage, tensors: Tensors) -> Tensors:
    token = {name: one for name, one in tensors.items() if name not in stage.float_passes.values()}
    for name, float_name in stage.float_passes.items():
        array = tensors[float_name]
        if scale := stage.scales.get(name):
            levels = (np.rint(array / np.float32(scale.scale)) + np.float32(scale.zero_point)).clip(0, 255)
            array = np.ascontiguousarray(levels.transpose(0, 2, 3, 1) if scale.channels_last else levels, np.uint8)
        token[name] = array
    return token
