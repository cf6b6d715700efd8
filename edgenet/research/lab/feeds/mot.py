"""Reads MOTChallenge's `gt.txt`, which is also what CVAT exports for a video."""

import csv
import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from edgenet.errors import InputError
from edgenet.formats.files import read_text
from edgenet.formats.tables import SEPARATORS, numbered_rows

SUFFIXES = (".txt", ".csv", ".tsv")
MAX_BYTES = 256 << 20
# The values of a row's last columns, where they are empty or missing: the flag, the class and the visibility.
_DEFAULTS = (1.0, -1.0, 1.0)


class MotBox(NamedTuple):
    # Counted from 0.
    frame: int
    label: str
    # Left, top, right and bottom, in pixels.
    edges: tuple[float, float, float, float]


def mot_file(path: Path) -> Path | None:
    """The file itself, or the one in a sequence's folder."""
    if path.is_dir():
        return next((one for one in (path / "gt/gt.txt", path / "gt.txt") if one.is_file()), None)
    return path if path.suffix.lower() in SUFFIXES else None


def mot_boxes(path: Path) -> Iterator[MotBox]:
    """The boxes whose flag is not 0. A `labels.txt` beside the file names the classes, or else 1 is `person`."""
    beside, labels, has_rows = path.with_name("labels.txt"), ["person"], False
    if beside.is_file():
        labels = [line.strip() for line in read_text(beside, 1 << 20).splitlines() if line.strip()]
    try:
        for line, cells in numbered_rows(io.StringIO(read_text(path, MAX_BYTES), newline=None), f"{SEPARATORS} "):
            if not (has_rows or cells[0][:1].isdecimal()):  # A title or a header.
                continue
            has_rows, values = True, _numbers(path, line, cells)
            frame, _, left, top, width, height, flag, number, visibility = values
            # The first benchmarks show only people, and have a position in place of the class and the visibility.
            kind = int(number) if number >= 1 and number.is_integer() and 0 <= visibility <= 1 else 1
            if flag and kind <= len(labels):
                yield MotBox(int(frame) - 1, labels[kind - 1], (left, top, left + width, top + height))
    except csv.Error as error:
        raise InputError(f"{path}: is no table: {error}.") from None


def _numbers(path: Path, line: int, cells: list[str]) -> list[float]:
    try:
        padded = zip([*cells, *[""] * 9], (*[math.nan] * 6, *_DEFAULTS), strict=False)
        values = [float(cell.replace(",", ".")) if cell else default for cell, default in padded]
    except ValueError:
        values = []
    if not values or not all(map(math.isfinite, values)) or values[0] < 1 or min(values[4:6]) < 0:
        raise InputError(
            f"{path}: line {line} must be in MOTChallenge's format: the frame from 1, an id, left, top, width, height "
            "and a flag, as in `1,7,412,180,40,96,1`."
        )
    return values
