"""Mosaics in the engine: one or several of them become one input, and each gets its own boxes back."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from PIL import Image

from edgenet.bundle.decoding import Size
from edgenet.bundle.manifest import FRAME_SIZE, MOSAIC, PICTURE_INPUT
from edgenet.bundle.mosaic import InputShape, extent
from edgenet.bundle.pictures import PADDING, Preprocess
from edgenet.errors import InputError
from edgenet.fabric.wire.messages import Box, Verdict
from edgenet.fabric.wire.tensors import Tensors
from edgenet.model.engine.process import RunFailed


def tensors_of(preprocess: Preprocess, mosaic: Image.Image) -> Tensors:
    """The pixels stay as they are until `joined`, which knows how large an input the engine needs."""
    if mosaic.width > preprocess.width or mosaic.height > preprocess.height:
        raise InputError(f"a mosaic of {mosaic.width} x {mosaic.height} is larger than the model's input")
    pixels = np.asarray(mosaic.convert("L" if preprocess.channels == "gray" else "RGB"))
    return {MOSAIC: pixels.reshape(mosaic.height, mosaic.width, preprocess.depth)}


def joined(preprocess: Preprocess, shape: InputShape, mosaics: Sequence[Tensors]) -> tuple[Tensors, list[Size]]:
    """One input that holds all the mosaics, and the corner of each."""
    if any(one[MOSAIC].shape[2:] != (preprocess.depth,) for one in mosaics):
        raise RunFailed("a mosaic has the wrong shape")
    sizes = [size_of(one) for one in mosaics]
    if not (corners := shape.pack(sizes)):
        raise RunFailed("the mosaics do not fit into one input")
    width, height = shape.around(extent(corners, sizes))
    pixels = np.full((height, width, preprocess.depth), PADDING, np.uint8)
    for one, (left, top), (across, down) in zip(mosaics, corners, sizes, strict=True):
        pixels[top : top + down, left : left + across] = one[MOSAIC]
    tensor = preprocess.normalise((pixels[..., ::-1] if preprocess.channels == "bgr" else pixels)[np.newaxis])
    return {PICTURE_INPUT: tensor, FRAME_SIZE: np.array((width, height)), MOSAIC: pixels}, corners


def size_of(mosaic: Tensors) -> Size:
    height, width, _ = mosaic[MOSAIC].shape
    return width, height


def part_of(verdict: Verdict, corner: Size, size: Size) -> Verdict:
    """The verdict for one mosaic: the boxes whose middles lie in it."""
    assert verdict.frame_size
    edges = np.array([(one.left, one.top, one.right, one.bottom) for one in verdict.boxes]).reshape(-1, 4)
    shares = (edges * (verdict.frame_size * 2) - corner * 2) / (size * 2)
    is_inside = (np.abs(shares[:, :2] + shares[:, 2:] - 1) < 1).all(axis=1)
    rows = zip(verdict.boxes, shares.clip(0, 1).tolist(), is_inside.tolist(), strict=True)
    boxes = tuple(Box(one.label, one.score, *own) for one, own, is_own in rows if is_own)
    return replace(verdict, boxes=boxes, frame_size=size)
