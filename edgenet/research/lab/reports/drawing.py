"""Saves pictures with their boxes, for `model eval --draw`."""

from pathlib import Path, PurePosixPath

from edgenet.bundle.pictures import Picture, open_picture
from edgenet.errors import EdgenetError
from edgenet.fabric.wire.results import Result
from edgenet.streams.tracking.pictures import with_boxes


def save_with_boxes(picture: Picture, result: Result, folder: Path) -> None:
    """Saves the picture under its own name. `/` and `..` are dropped, so an archive's name cannot leave `folder`."""
    steps = [step for step in PurePosixPath(result.input).parts if step not in ("/", "..")]
    path = folder.joinpath(*steps[:-1], steps[-1].removesuffix(".jpg") + ".boxes.jpg")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with_boxes(open_picture(picture), result.objects or (), result.frame_size).save(path, quality=90)
    except OSError as error:
        raise EdgenetError(f"--draw {folder}: {path.name} cannot be written: {error.strerror}.") from None
