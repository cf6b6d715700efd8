"""A picture on its way through a bundle: as a model's input, and as a copy for a peer."""

import numpy as np
from PIL import Image

from edgenet.bundle.manifest import FRAME_SIZE, PICTURE_INPUT, THUMBNAIL, Manifest
from edgenet.bundle.pictures import Picture, Preprocess
from edgenet.fabric.wire import tensors as codecs
from edgenet.fabric.wire.tensors import Tensors, WireTensor
from edgenet.model.tasks.detection import COLUMNS, ROWS

# When a later stage takes the picture itself, this maps the token's codec to the format of the picture's copy.
COPY_FOR = {"raw": "resized", "uint8": "resized_jpeg"}


def smooth_noise(preprocess: Preprocess) -> Image.Image:
    """A stand-in for a photograph. Plain noise would make a JPEG several times as large."""
    noise = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    return Image.fromarray(noise).resize((preprocess.width, preprocess.height))


def tensors_of(manifest: Manifest, stage: int, picture: Picture) -> Tensors:
    """Returns the input tensors for the model that starts at `stage`."""
    preprocess = manifest.preprocess_of(stage)
    fitted, size = preprocess.fitted(picture)
    name = PICTURE_INPUT if stage else manifest.input_names[0]
    tensors = {name: preprocess.normalise(preprocess.padded(fitted)[np.newaxis])}
    if manifest.is_detector:
        tensors[FRAME_SIZE] = np.array(size)
        if stage == 0 and manifest.model_starts:
            tensors[THUMBNAIL] = np.asarray(fitted.resize((COLUMNS, ROWS), Image.Resampling.BOX).convert("YCbCr"))
    return tensors


def pack_copy(manifest: Manifest, stage: int, picture: Picture, copy: str, codec: str) -> tuple[WireTensor, ...]:
    """Packs a copy of the picture, resized for the model that starts at `stage`."""
    preprocess = manifest.preprocess_of(stage)
    fitted, size = preprocess.fitted(picture)
    beside = {FRAME_SIZE: np.array(size)} if manifest.is_detector else {}
    return codecs.as_file(preprocess.as_copy(fitted, copy), codec), *codecs.encode(beside, "raw")


def unpack_copy(manifest: Manifest, stage: int, packed: tuple[WireTensor, ...]) -> Tensors:
    """Unpacks a copy. The original frame's size replaces the copy's, because boxes are in the frame's pixels."""
    beside = codecs.decode(packed[1:2], 16)
    return {
        **tensors_of(manifest, stage, packed[0].data),
        **{name: beside[name] for name in beside.keys() & {FRAME_SIZE}},
    }
