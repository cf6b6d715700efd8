"""The rows of a small table, whichever separator it was saved with."""

import csv
import io
import itertools
from collections import Counter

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
