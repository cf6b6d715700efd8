"""Decodes a picture as a viewer shows it, in a bounded amount of memory."""

import contextlib
import io
import math
import os
import threading
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from edgenet import memory
from edgenet.errors import InputError

MAX_PIXELS, MAX_SIDE = 64_000_000, 65_535
# The memory limit for all pictures that one process is decoding at once. The largest PNG needs 256 MB.
MAX_DECODING_BYTES = 264_000_000
# More than any video frame up to 4K needs.
HUGE_BYTES = 40_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
HEIC = "HEIC, which edgenet cannot read. Save them as JPEG; on an iPhone, choose Camera, Formats, Most Compatible"
# A large picture is first shrunk by an integer factor, which is fast, to at least this many times the model's size.
REDUCING_GAP = 3.0
# A larger picture is converted in strips of this size, so that it is never in memory twice.
STRIP_PIXELS = 1 << 19
# The limit on the integer shrinking factor, because a strip needs at least that many rows.
MAX_FACTOR = 32

Size: TypeAlias = tuple[int, int]

# Measured values, which include the temporary copies that these decoders make.
_BYTES_PER_PIXEL = {"WEBP": 21, "AVIF": 20}
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"hevx", b"heim", b"heis", b"mif1", b"msf1")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class _Budget:
    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._changed, self._used = threading.Condition(), 0

    @contextlib.contextmanager
    def spending(self, size: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._used + size <= MAX_DECODING_BYTES)
            self._used += size
        if is_huge := size > HUGE_BYTES:
            memory.stop_keeping_large_blocks()
            memory.trim()
        try:
            yield
        finally:
            if is_huge:
                memory.trim()
            with self._changed:
                self._used -= size
                self._changed.notify_all()


_budget = _Budget()


@contextlib.contextmanager
def decoded(file: str | os.PathLike[str] | bytes, least: Size | None) -> Iterator[tuple[Image.Image, Size]]:
    """Yields the picture as `as_shown` gives it, and its full size. Reserves decoding memory until the block ends."""
    with _opened(file) as image:
        _require_size(image)
        size, pixels = image.size, image.width * image.height
        needed = (len(file) if isinstance(file, bytes) else 0) + _coefficient_bytes(image) + _strip_bytes(image)
        # PNG's own `getexif` would decode the picture.
        is_on_side = image.format != "PNG" and _orientation(image) >= 5
        if least:
            image.draft(None, least[::-1] if is_on_side else least)
        kept = image.width * image.height
        needed += kept * _BYTES_PER_PIXEL.get(image.format or "", 1 if image.mode in ("1", "L", "P") else 4)
        if least and (image.mode != "RGB" or is_on_side):
            needed += 12 * kept // _factor(image.size, least) ** 2
        if image.format == "TIFF" and _orientation(image) != 1:  # Pillow rotates a TIFF itself, at full size.
            needed += 4 * pixels
        if needed > MAX_DECODING_BYTES:
            text = f"this {image.format} of {size[0]} x {size[1]} needs {needed / 1e6:.0f} MB to decode"
            raise InputError(
                f"{text}, and the limit is {MAX_DECODING_BYTES / 1e6:.0f} MB. Send it smaller, or as a plain JPEG"
            )
        with _budget.spending(needed):
            try:
                yield as_shown(image, least), upright(image, size)
            finally:
                if least:  # The caller has its small copy by now. WebP and AVIF keep their buffers even when closed.
                    image.close()
                    vars(image).pop("_decoder", None)


@contextlib.contextmanager
def _opened(file: str | os.PathLike[str] | bytes) -> Iterator[Any]:
    with io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as stream:
        try:
            image = Image.open(stream, formats=FORMATS)
        except UnidentifiedImageError:
            stream.seek(0)
            if _is_heic(stream.read(12)):
                raise InputError(f"such pictures are {HEIC}") from None
            raise InputError(f"not a picture in a known format ({', '.join(FORMATS)})") from None
        yield image


def _is_heic(start: bytes) -> bool:
    return start[4:8] == b"ftyp" and start[8:12] in _HEIC_BRANDS


def is_whole(file: bytes) -> bool:
    """Returns False if the file may be truncated."""
    if file.endswith((b"\xff\xd9", b"IEND\xaeB`\x82")) or _is_heic(file):
        return True
    try:
        with decoded(file, (1, 1)):
            return True
    except Exception:  # Pillow's decoders raise many kinds of error on a damaged file.
        return False


def _require_size(image: Image.Image) -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS or max(image.size) > MAX_SIDE:
        limits = f"1 to {MAX_PIXELS:,} pixels, and no side over {MAX_SIDE:,}"
        raise InputError(f"the picture is {image.width} x {image.height}, but must have {limits}")


def _coefficient_bytes(image: Any) -> int:
    """Returns the extra memory for a JPEG with several scans. Its decoder holds all coefficients at any output size."""
    if image.format not in ("JPEG", "MPO"):
        return 0
    # The file position is at the end of the first scan's header, whose length gives that scan's component count.
    end, header = image.fp.tell(), 8 + 2 * len(image.layer)
    image.fp.seek(max(0, end - header))
    is_one_scan = image.fp.read(2) == b"\xff\xda" and not image.info.get("progressive")
    samples = [across * down for _, across, down, _ in image.layer]
    return 0 if is_one_scan else int(2 * image.width * image.height * sum(samples) // max(1, *samples))


def _strip_bytes(image: Any) -> int:
    """Returns the extra memory for a compressed TIFF: one strip or tile, which may be the whole picture."""
    if image.format != "TIFF" or image.info.get("compression") == "raw":
        return 0
    tags = image.tag_v2
    rows = min(image.height, tags.get(TiffImagePlugin.ROWSPERSTRIP, image.height))
    pixels = tags.get(TiffImagePlugin.TILEWIDTH, image.width) * tags.get(TiffImagePlugin.TILELENGTH, rows)
    return int(pixels * max(32, sum(tags.get(TiffImagePlugin.BITSPERSAMPLE, ()))) // 8)


def _orientation(image: Image.Image) -> int:
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return orientation if orientation in _TURNS else 1


def upright(image: Image.Image, size: Size) -> Size:
    return size[::-1] if _orientation(image) >= 5 else size


def _factor(size: Size, least: Size | None) -> int:
    return max(1, min(MAX_FACTOR, int(min(size) / max(least) / REDUCING_GAP))) if least else 1


def as_shown(image: Image.Image, least: Size | None) -> Image.Image:
    """Returns the picture upright, in 8 bits, with transparency on white. `least` allows shrinking a large one."""
    _require_size(image)
    image.load()
    orientation, white = _orientation(image), _white_of(image)
    if image.mode == "RGB" and orientation == 1 and not image.has_transparency_data:
        return image
    factor = _factor(image.size, least)
    if factor > 1 and image.width * image.height > STRIP_PIXELS:
        shown = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
        rows = factor * max(1, STRIP_PIXELS // (factor * image.width))
        for top in range(0, image.height, rows):
            strip = image.crop((0, top, image.width, min(image.height, top + rows)))
            shown.paste(_flattened(strip, white).convert("RGB").reduce(factor), (0, top // factor))
    else:
        shown = _flattened(image, white)
    return shown if orientation == 1 else shown.transpose(_TURNS[orientation])


def _white_of(image: Image.Image) -> float | None:
    """Returns the value of white in a picture of over 8 bits. For floats and 32-bit integers, this is a guess."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return 65535
    if image.mode not in ("I", "F"):
        return None
    low, high = (float(value) for value in image.getextrema())  # type: ignore[arg-type]
    for white in (1, 255, 65535):
        # Allow 10% of overshoot, which sharpening causes. Reject a range that would make the picture nearly black.
        if -0.1 * white <= low <= high <= 1.1 * white and (white == 1 or high > white / 8):
            return white
    raise InputError(
        f"the picture's values go from {low:g} to {high:g}, and no viewer agrees on those. "
        "Scale them so that black is 0 and the brightest is about 1, 255 or 65,535"
    )


def _flattened(image: Image.Image, white: float | None) -> Image.Image:
    if white:  # Pillow's own conversion would clip these to 255.
        values = np.asarray(image)
        if not np.isfinite(values).all():
            raise InputError("the picture has values that are not numbers")
        levels = values // 256 if white == 65535 else np.rint(values * (255 / white))
        return Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
