"""The pictures that are made of a frame: with its boxes drawn, as a small preview, and an object cut out of it."""

import io
import math
import zlib
from collections.abc import Sequence

import msgspec
from PIL import Image, ImageDraw

from edgenet.bundle.decoding import Size
from edgenet.bundle.pictures import Picture, shown
from edgenet.fabric.wire.events import Caption, Event
from edgenet.fabric.wire.results import DetectedObject, PixelBox, Result
from edgenet.formats.plots import COLOURS
from edgenet.streams.actions import GateNotes

# The longest side of each, in pixels.
SNAPSHOT_SIDE, PREVIEW_SIDE, CROP_SIDE = 1280, 640, 384
# A crop is this much wider and higher than its box. Classifiers are trained with some surroundings.
CROP_MARGIN = 0.2
MAX_COMMENT_BYTES = 65_000
# The most movements, and the most regions, that a preview tells of.
MAX_NOTED = 100


def with_boxes(image: Image.Image, objects: Sequence[DetectedObject], frame_size: Size | None) -> Image.Image:
    """Draws the boxes. They are in pixels of `frame_size`, and the image may be smaller than that."""
    image = image.convert("RGB")
    pen, size, scale = (
        ImageDraw.Draw(image),
        max(11, min(image.size) // 40),
        image.width / (frame_size or image.size)[0],
    )
    for one in reversed(objects):
        colour, box = COLOURS[zlib.crc32(one["label"].encode()) % len(COLOURS)], [scale * edge for edge in one["box"]]
        corner, text = (box[0], max(0, box[1] - size - 2)), f"{one['label']} {one['confidence']:.2f}"
        pen.rectangle(box, outline=colour, width=max(2, size // 6))
        pen.rectangle(pen.textbbox(corner, text, font_size=size), fill=colour)
        pen.text(corner, text, "white", font_size=size)
    return image


def snapshot_of(picture: Picture, event: Event) -> bytes:
    objects = [DetectedObject(label=event.label, confidence=event.confidence, box=event.box)] if event.box else []
    return _as_jpeg(with_boxes(_reduced(picture, SNAPSHOT_SIDE), objects, event.frame_size), 80)


def preview_of(picture: Picture, result: Result, notes: GateNotes | None = None) -> bytes:
    objects = result.objects or ()
    motion, regions = (notes.motion[:MAX_NOTED], notes.regions[:MAX_NOTED]) if notes else ((), ())
    while True:
        caption = Caption(
            label=result.label,
            confidence=result.confidence,
            frame_size=result.frame_size,
            objects=objects,
            motion=motion,
            regions=regions,
        )
        if len(comment := msgspec.json.encode(caption)) <= MAX_COMMENT_BYTES or not objects:
            return _as_jpeg(_reduced(picture, PREVIEW_SIDE), 70, comment[:MAX_COMMENT_BYTES])
        objects = objects[: len(objects) // 2]


def crop_of(picture: Picture, box: PixelBox, frame_size: Size) -> bytes:
    """Returns the object as a JPEG file, so that the crop is an input like any other."""
    left, top, right, bottom = box
    across, down = CROP_MARGIN * max(1, right - left) / 2, CROP_MARGIN * max(1, bottom - top) / 2
    share = min(1.0, CROP_SIDE / max(1, right - left, bottom - top))
    with shown(picture, (math.ceil(share * frame_size[0]), math.ceil(share * frame_size[1]))) as (image, _):
        scale = image.width / frame_size[0]
        near = (
            min(side - 1, max(0, int(scale * at)))
            for at, side in zip((left - across, top - down), image.size, strict=True)
        )
        far = (
            min(side, int(scale * at) + 1) for at, side in zip((right + across, bottom + down), image.size, strict=True)
        )
        piece = image.crop((*near, *far)).convert("RGB")  # type: ignore[arg-type]
    piece.thumbnail((CROP_SIDE, CROP_SIDE))
    return _as_jpeg(piece, 92)


def _reduced(picture: Picture, side: int) -> Image.Image:
    with shown(picture, (side * 9 // 16,) * 2) as (image, _):
        share = min(1.0, side / max(image.size))
        size = max(1, round(share * image.width)), max(1, round(share * image.height))
        return image.resize(size, Image.Resampling.BILINEAR).convert("RGB")


def _as_jpeg(image: Image.Image, quality: int, comment: bytes = b"") -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=quality, comment=comment)
    return file.getvalue()
