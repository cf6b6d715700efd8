"""A result's boxes, drawn on its picture."""

import zlib
from pathlib import Path, PurePosixPath

from PIL import Image, ImageDraw

from edgenet.bundle.pictures import Picture, open_picture
from edgenet.errors import EdgenetError
from edgenet.plots import COLOURS
from edgenet.wire.results import Result


def with_boxes(picture: Picture, result: Result) -> Image.Image:
    image = open_picture(picture).convert("RGB")
    pen, size = ImageDraw.Draw(image), max(11, min(image.size) // 40)
    for one in reversed(result.objects or ()):
        colour, text = (
            COLOURS[zlib.crc32(one["label"].encode()) % len(COLOURS)],
            f"{one['label']} {one['confidence']:.2f}",
        )
        corner = one["box"][0], max(0, one["box"][1] - size - 2)
        pen.rectangle(one["box"], outline=colour, width=size // 6)
        pen.rectangle(pen.textbbox(corner, text, font_size=size), fill=colour)
        pen.text(corner, text, "white", font_size=size)
    return image


def save_with_boxes(picture: Picture, result: Result, folder: Path) -> None:
    """Under its own name, which an archive may have given steps that lead elsewhere."""
    steps = [step for step in PurePosixPath(result.input).parts if step not in ("/", "..")]
    path = folder.joinpath(*steps[:-1], steps[-1].removesuffix(".jpg") + ".boxes.jpg")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with_boxes(picture, result).save(path, quality=90)
    except OSError as error:
        raise EdgenetError(f"--draw {folder}: {path.name} cannot be written: {error.strerror}.") from None
