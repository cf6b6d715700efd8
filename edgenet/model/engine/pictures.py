"""A picture on its way through a bundle: as a stage's input, in a token, and as a copy for a peer."""

import numpy as np
from PIL import Image

from edgenet.bundle.manifest import FRAME_SIZE, ORIGINAL, PICTURE_INPUT, THUMBNAIL, Manifest
from edgenet.bundle.pictures import Picture, Preprocess
from edgenet.fabric.wire import tensors as codecs
from edgenet.fabric.wire.tensors import Tensors, WireTensor
from edgenet.model.tasks.guard import COLUMNS, ROWS

# For a later stage's picture: the copy that each of a token's codecs stands for.
COPY_FOR = {"raw": "resized", "uint8": "resized_jpeg"}


def smooth_noise(preprocess: Preprocess) -> Image.Image:
    """A stand-in for a photograph. Plain noise would make a JPEG several times as large."""
    noise = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    return Image.fromarray(noise).resize((preprocess.width, preprocess.height))


def first_tensors(manifest: Manifest, picture: Picture) -> Tensors:
    preprocess = manifest.preprocess_of(0)
    fitted, size = preprocess.fitted(picture)
    tensors = {manifest.input_names[0]: preprocess.normalise(preprocess.padded(fitted)[np.newaxis])}
    if manifest.is_detector:
        tensors[FRAME_SIZE] = np.array(size)
    if manifest.picture_stages:
        tensors |= _holding(picture)
    if manifest.picture_stages and manifest.is_detector:
        tensors[THUMBNAIL] = np.asarray(fitted.resize((COLUMNS, ROWS), Image.Resampling.BOX).convert("YCbCr"))
    return tensors


def later_tensors(manifest: Manifest, stage: int, token: Tensors) -> Tensors:
    """For a stage that starts again from the picture. Only now is that decoded at this stage's size."""
    return {**token, PICTURE_INPUT: manifest.preprocess_of(stage).tensor(token[ORIGINAL][()])}


def _holding(picture: Picture) -> Tensors:
    holder = np.empty((), object)
    holder[()] = picture
    return {ORIGINAL: holder}


def pack_copy(
    manifest: Manifest, picture: Picture, copy: str, codec: str, token: Tensors | None = None
) -> tuple[WireTensor, ...]:
    """At the size of the bundle's last model, which is its largest. `token` is the one that holds the picture."""
    preprocess = manifest.preprocess_of(len(manifest.stages) - 1)
    fitted, size = preprocess.fitted(picture)
    beside = {FRAME_SIZE: token[FRAME_SIZE] if token else np.array(size)} if manifest.is_detector else {}
    return codecs.as_file(preprocess.as_copy(fitted, copy), codec), *codecs.encode(beside, "raw")


def unpack_copy(manifest: Manifest, stage: int, packed: tuple[WireTensor, ...]) -> Tensors:
    file, beside = packed[0].data, codecs.decode(packed[1:2], 16)
    own = first_tensors(manifest, file) if stage == 0 else _holding(file)
    return {**own, **{name: array for name, array in beside.items() if name == FRAME_SIZE}}
