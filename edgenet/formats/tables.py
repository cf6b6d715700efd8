"""Reads a table with whichever separator it was saved with, and writes a table as CSV."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

# If two separators fit equally well, the earlier one wins. The comma is last, since names and decimals hold commas.
SEPARATORS = "\t;|,"
SAMPLE_LINES = 200

Cells = list[str]


def _rows_of_one_width(rows: list[Cells]) -> int:
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def numbered_rows(
    lines: Iterator[str], separators: str, fit: Callable[[list[Cells]], int] = _rows_of_one_width
) -> Iterator[tuple[int, Cells]]:
    """Yields each row that is not blank, with its line's number and its stripped cells. Raises csv.Error.

    Each separator is tried on the first lines, and the one whose rows get the highest `fit` is used.
    """
    sample = list(itertools.islice(lines, SAMPLE_LINES))
    best = max(separators, key=lambda separator: fit([cells for _, cells in _split(sample, separator)]))
    return _split(itertools.chain(sample, lines), best)


def _split(lines: Iterable[str], separator: str) -> Iterator[tuple[int, Cells]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def read_rows(text: str, separators: str = SEPARATORS) -> list[Cells]:
    return [cells for _, cells in numbered_rows(io.StringIO(text, newline=None), separators)]


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    """Puts an apostrophe before text that a spreadsheet would take for a formula."""
    is_formula = isinstance(value, str) and re.match(r"\s*[=+@-]", value) and not re.fullmatch(r"[+-][\d.]+", value)
    return f"'{value}" if is_formula else value
