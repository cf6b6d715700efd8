"""Turns a picture, in any form a user has it, into a model's input tensor."""

import io
import math
import os
from abc import ABC, abstractmethod
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from edgenet.errors import InputError

MAX_PIXELS = 64_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
# How a copy at the model's size is stored, by the name of its codec. Any release's agent can read both.
COPY_FORMATS: dict[str, dict[str, Any]] = {
    "resized": {"format": "PPM"},
    "resized_jpeg": {"format": "JPEG", "quality": 95, "subsampling": "4:4:4"},
}
# A large picture is first shrunk by a whole factor, which is quick, to no less than so many times the model's size.
REDUCING_GAP = 3.0

Size: TypeAlias = tuple[int, int]


class Frame(ABC):
    """A video's frame, which is made a picture only when its turn comes, and only as large as the model needs."""

    nbytes: int

    @abstractmethod
    def picture(self, least: Size | None) -> Image.Image:
        """Upright and in its own proportions. It may be scaled down, as far as `least` in width and height."""


Picture: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any] | Frame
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
        pixels = np.asarray(self._fitted(picture), dtype=np.uint8).reshape(self.height, self.width, self.depth)
        return pixels[..., ::-1] if self.channels == "bgr" else pixels

    def copy(self, picture: Picture, codec: str) -> bytes:
        """A small file that gives the same pixels as the picture, or with JPEG nearly the same."""
        image, file = self._fitted(picture), io.BytesIO()
        # Whoever reads it will crop it, so it gets a margin to lose.
        width, height = (round(side / self._kept_share) for side in image.size)
        if (width, height) != image.size:
            margins = [(spare // 2, spare - spare // 2) for spare in (height - self.height, width - self.width)]
            image = Image.fromarray(np.pad(np.asarray(image), margins + [(0, 0)] * (self.depth > 1), "edge"))
        image.save(file, **COPY_FORMATS[codec])
        return file.getvalue()

    @property
    def _kept_share(self) -> float:
        return self.crop_fraction if self.resize == "crop" else 1.0

    def _fitted(self, picture: Picture) -> Image.Image:
        least = math.ceil(self.width / self._kept_share), math.ceil(self.height / self._kept_share)
        image, mode = open_picture(picture, least), "L" if self.channels == "gray" else "RGB"
        image = image if image.mode == mode else image.convert(mode)
        resampling = Image.Resampling[self.interpolation.upper()]
        return image.resize((self.width, self.height), resampling, self._box(*image.size), REDUCING_GAP)

    def _box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The part of a picture that the model sees."""
        if self.resize == "stretch":
            return 0, 0, width, height
        scale = self.crop_fraction * min(width / self.width, height / self.height)
        if abs(scale - 1) * min(self.width, self.height) <= 0.5 and width >= self.width and height >= self.height:
            # It has the right scale already, and resampling would only blur it.
            left, top = (width - self.width) // 2, (height - self.height) // 2
            return left, top, left + self.width, top + self.height
        across, down = max(0.0, width - self.width * scale) / 2, max(0.0, height - self.height * scale) / 2
        return across, down, width - across, height - down

    def normalise(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Makes a batch of `pixels` results into the model's input."""
        shape = (-1, 1, 1) if self.layout == "nchw" else (-1,)
        mean, std = (np.array(values, np.float32).reshape(shape) for values in (self.mean, self.std))
        batch = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2) if self.layout == "nchw" else pixels, np.float32)
        batch -= mean * 255
        batch /= std * 255
        return batch


def open_picture(picture: Picture, least: Size | None = None) -> Image.Image:
    """Decodes a picture as a viewer shows it: upright, 8 bits deep, and on white where it is transparent.

    With `least`, a JPEG or a frame is decoded at a reduced scale, but to no less than that width and height.
    """
    try:
        if isinstance(picture, Frame):
            return picture.picture(least)
        if isinstance(picture, np.ndarray):
            return _as_shown(_from_array(picture))
        if isinstance(picture, Image.Image):
            return _as_shown(picture)
        with Image.open(io.BytesIO(picture) if isinstance(picture, bytes) else picture, formats=FORMATS) as image:
            return _as_shown(image, least)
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


def _as_shown(image: Image.Image, least: Size | None = None) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InputError(f"the picture is {image.width} x {image.height}, but must have 1 to {MAX_PIXELS:,} pixels")
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if least:  # Orientations 5 to 8 lie on their side.
        image.draft(None, least[::-1] if orientation in (5, 6, 7, 8) else least)
    image.load()
    if orientation != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16-bit grey to white.
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
