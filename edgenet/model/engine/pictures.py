"""A picture on its way through a bundle: as a model's input, and as a copy for a peer."""

import io

import numpy as np
from PIL import Image

from edgenet.bundle.manifest import FRAME_SIZE, MOSAIC, PICTURE_INPUT, THUMBNAIL, Manifest
from edgenet.bundle.mosaic import Mosaic
from edgenet.bundle.pictures import COPY_FORMATS, Picture, Preprocess, open_picture
from edgenet.fabric.wire import tensors as codecs
from edgenet.fabric.wire.tensors import Tensors, WireTensor
from edgenet.model.engine import mosaics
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
    if _takes_as_mosaic(manifest, stage, picture):
        return mosaics.tensors_of(preprocess, open_picture(picture))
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
    if _takes_as_mosaic(manifest, stage, picture):
        open_picture(picture).save(file := io.BytesIO(), **COPY_FORMATS[copy])
        return codecs.as_file(file.getvalue(), codec), *codecs.encode({MOSAIC: np.zeros(1, np.uint8)}, "raw")
    preprocess = manifest.preprocess_of(stage)
    fitted, size = preprocess.fitted(picture)
    beside = {FRAME_SIZE: np.array(size)} if manifest.is_detector else {}
    return codecs.as_file(preprocess.as_copy(fitted, copy), codec), *codecs.encode(beside, "raw")


def unpack_copy(manifest: Manifest, stage: int, packed: tuple[WireTensor, ...]) -> Tensors:
    """Unpacks a copy. The original frame's size replaces the copy's, because boxes are in the frame's pixels."""
    beside = codecs.decode(packed[1:2], 16)
    if MOSAIC in beside and manifest.is_detector:
        return mosaics.tensors_of(manifest.preprocess_of(stage), open_picture(packed[0].data))
    return {
        **tensors_of(manifest, stage, packed[0].data),
        **{name: beside[name] for name in beside.keys() & {FRAME_SIZE}},
    }


def _takes_as_mosaic(manifest: Manifest, stage: int, picture: Picture) -> bool:
    """To any other model, such as one that was pushed a moment ago, a mosaic is a picture like any other."""
    if not (isinstance(picture, Mosaic) and manifest.is_detector and stage == manifest.detector_start):
        return False
    return all(own <= side for own, side in zip(picture.size, manifest.input_shape().size, strict=True))
