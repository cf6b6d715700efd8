"""The rows of a small table: read with whichever separator it was saved with, and written as CSV."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable

# Of two that fit equally well the earlier wins, because names and decimal numbers hold commas.
SEPARATORS = "\t;|,"
SAMPLE_ROWS = 200


def read_rows(text: str, separators: str = SEPARATORS) -> list[list[str]]:
    """Without blank rows, and without blanks around each cell. Raises csv.Error."""

    def rows(separator: str, limit: int | None = None) -> list[list[str]]:
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
        stripped = ([cell.strip() for cell in row] for row in reader)
        return list(itertools.islice((row for row in stripped if any(row)), limit))

    def fit(separator: str) -> int:
        return max(Counter(len(row) for row in rows(separator, SAMPLE_ROWS) if len(row) > 1).values(), default=0)

    return rows(max(separators, key=fit))


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    """A spreadsheet would take such text for a formula."""
    is_formula = isinstance(value, str) and re.match(r"\s*[=+@-]", value) and not re.fullmatch(r"[+-][\d.]+", value)
    return f"'{value}" if is_formula else value
