"""Turns a picture, in any form a user has it, into a model's input tensor."""

import io
import os
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from edgenet.errors import InputError

MAX_PIXELS = 64_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")

Picture: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any]
Side = Annotated[int, msgspec.Meta(ge=1, le=4096)]
Channels = Literal["rgb", "bgr", "gray"]
Resize = Literal["stretch", "crop"]
Interpolation = Literal["nearest", "bilinear", "bicubic"]


class Preprocess(msgspec.Struct, frozen=True, kw_only=True):
    """Pixels are scaled to 0..1, then have `mean` taken off and are divided by `std`, in `channels` order."""

    height: Side
    width: Side
    channels: Channels = "rgb"
    layout: Literal["nchw", "nhwc"] = "nchw"
    resize: Resize = "stretch"
    crop_fraction: Annotated[float, msgspec.Meta(ge=0.1, le=1)] = 1.0
    interpolation: Interpolation = "bilinear"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def __post_init__(self) -> None:
        if {len(self.mean), len(self.std)} - {1, self.depth} or 0 in self.std:
            raise ValueError(f"mean and std each need 1 or {self.depth} values, and no std may be 0")

    def __str__(self) -> str:
        fitted = "stretched" if self.resize == "stretch" else f"cropped ({self.crop_fraction:g})"
        mean, std = (" ".join(f"{value:.4g}" for value in values) for values in (self.mean, self.std))
        return f"{self.channels} pictures {fitted} to {self.width} x {self.height}; mean {mean} and std {std} of 0..1"

    @property
    def depth(self) -> int:
        return 1 if self.channels == "gray" else 3

    def tensor(self, picture: Picture) -> NDArray[np.float32]:
        """A batch of one."""
        return self.normalise(self.pixels(picture)[np.newaxis])

    def pixels(self, picture: Picture) -> NDArray[np.uint8]:
        """The resized picture as height x width x channels."""
        image = open_picture(picture).convert("L" if self.channels == "gray" else "RGB")
        box = (0.0, 0.0, float(image.width), float(image.height))
        if self.resize == "crop":
            scale = self.crop_fraction * min(image.width / self.width, image.height / self.height)
            left = max(0.0, image.width - self.width * scale) / 2
            top = max(0.0, image.height - self.height * scale) / 2
            box = (left, top, image.width - left, image.height - top)
        image = image.resize((self.width, self.height), Image.Resampling[self.interpolation.upper()], box)
        pixels = np.asarray(image, dtype=np.uint8).reshape(self.height, self.width, self.depth)
        return pixels[..., ::-1] if self.channels == "bgr" else pixels

    def normalise(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Makes a batch of `pixels` results into the model's input."""
        shape = (-1, 1, 1) if self.layout == "nchw" else (-1,)
        mean, std = (np.array(values, np.float32).reshape(shape) for values in (self.mean, self.std))
        batch = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2) if self.layout == "nchw" else pixels, np.float32)
        batch -= mean * 255
        batch /= std * 255
        return batch


def open_picture(picture: Picture) -> Image.Image:
    """Decodes a picture as a viewer shows it: upright, 8 bits deep, and on white where it is transparent."""
    try:
        if isinstance(picture, np.ndarray):
            return _as_shown(_from_array(picture))
        if isinstance(picture, Image.Image):
            return _as_shown(picture)
        with Image.open(io.BytesIO(picture) if isinstance(picture, bytes) else picture, formats=FORMATS) as image:
            return _as_shown(image)
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"not a picture in a known format ({', '.join(FORMATS)})") from None
    except Exception as error:  # Pillow's decoders raise many kinds of error on a damaged file.
        raise InputError(f"unreadable picture: {error}") from None


def _from_array(array: NDArray[Any]) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.dtype != np.uint8 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise InputError(
            f"an array of {array.dtype} {array.shape} is not a picture: pass uint8 as height x width, "
            "or height x width x 3 in RGB order"
        )
    return Image.fromarray(array)


def _as_shown(image: Image.Image) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InputError(f"the picture is {image.width} x {image.height}, but must have 1 to {MAX_PIXELS:,} pixels")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16-bit grey to white.
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
