"""Labels that a data set keeps in tables beside its pictures, as Roboflow, Kaggle and Hugging Face give them."""

import csv
import json
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence

from edgenet.bundle.labels import fold_label, plain_number
from edgenet.bundle.splits import part_named
from edgenet.errors import InputError, names, suggest
from edgenet.formats.tables import SEPARATORS, read_rows

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
MAX_TABLE_BYTES = 64 << 20
SAMPLE_ROWS = 2000
MAX_NAMESAKES = 8

_FILE = re.compile(r"file|path|image|img|photo|picture|^id$")
_LABEL = re.compile(r"(label|class|category|target|breed|species|diagnosis|dx|tag)(e?s)? ?(name|id|index|idx)?")
_NO_LABEL = re.compile(r"(k ?)?fold|width|height|index|unnamed: 0|")
_SPLIT = re.compile(r"split|subset|partition|(data ?)?set|usage|phase")
_FLAGS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0, "": 0.0}

Column = Sequence[str]


class Annotations:
    def __init__(self, pictures: Sequence[str], suffixes: tuple[str, ...], column: str = "") -> None:
        """`column` is the label column's heading or its number from 1, if the user gave one."""
        self._suffixes, self._column = suffixes, column
        # Each picture's label, and its part of the data set if a table gives that.
        self.labels: dict[str, str] = {}
        self.parts: dict[str, int] = {}
        # The pictures that have several labels.
        self.disputed: set[str] = set()
        # The classes in the order of the one-hot columns, if a table has such columns.
        self.order: list[str] = []
        # For each table that gave labels, the columns that held them. `problems` says why other tables gave none.
        self.sources: dict[str, str] = {}
        self.problems: list[str] = []
        self._by_ending: defaultdict[str, list[str]] = defaultdict(list)
        # The splits that have folders. A table for another split, such as val.csv, names pictures in these folders.
        self._held = {part for picture in pictures for part in _parts_of(picture)}
        self._is_guess = True
        for picture in pictures:
            steps = self._steps(picture)
            for start in range(len(steps)):
                self._by_ending["/".join(steps[start:])].append(picture)

    def _steps(self, path: str) -> list[str]:
        path = unicodedata.normalize("NFC", path).replace("\\", "/").casefold()
        *folders, name = (path.rpartition(".")[0] if path.endswith(self._suffixes) else path).split("/")
        return [*folders, plain_number(name)]

    def _named(self, cell: str, table: str) -> list[str]:
        """Returns the pictures that a cell may mean. The cell may have other folders or none, and may lack a suffix."""
        steps, folder = self._steps(cell)[-20:], posixpath.dirname(table)
        steps = [*(self._steps(f"{folder}/")[:-1] if folder else ()), *steps]
        found = next(filter(None, (self._by_ending.get("/".join(steps[at:])) for at in range(len(steps)))), [])
        if len(found) > MAX_NAMESAKES:
            return found
        if (part := part_named(posixpath.splitext(posixpath.basename(table))[0])) is not None:
            found = [
                name for name in found if part in (parts := _parts_of(name)) or not parts or part not in self._held
            ]
        for is_meant in (
            lambda name: name.startswith(f"{folder}/"),
            lambda name: name.casefold().endswith(cell.casefold()[-4:]),
        ):
            found = list(filter(is_meant, found)) or found
        return found

    def read(self, table: str, text: str) -> None:
        """Does nothing with a table that names none of the pictures."""
        try:
            rows = _rows(table, text)
            width = max(map(len, rows), default=0)
            if 1 < width <= 100_000_000 // len(rows):
                self._read(table, [row + [""] * (width - len(row)) for row in rows])
        except (InputError, csv.Error) as error:
            self.problems.append(f"{table}: {str(error).rstrip('.')}.")

    def _read(self, table: str, rows: list[list[str]]) -> None:
        sample = list(zip(*rows[:SAMPLE_ROWS], strict=True))

        def fit(at: int) -> tuple[bool, int]:
            found = {cell for cell in set(sample[at]) if cell and self._named(cell, table)}
            is_name = any(cell.casefold().endswith(self._suffixes) for cell in found)
            return is_name, len(found) * (2 if any(_FILE.search(one.lower()) for one in sample[at][:4]) else 1)

        if not fit(files := max(range(len(sample)), key=fit))[1]:
            return
        first = next(at for at, row in enumerate(rows) if row[files] and self._named(row[files], table))
        # Rows above the header are a title. Rows between the header and `first` name pictures that are missing.
        above = [row for row in rows[:first] if sum(map(bool, row)) > 1 and not self._is_file_name(row[files])]
        above = [row for row in above if any(map(str.isalpha, row[files]))] or above  # Skip a row of units.
        header = above[-1] if above else [str(number + 1) for number in range(len(sample))]
        rows = [row for row in rows[first:] if row[files] and self._named(row[files], table)]
        columns = {at: cells for at, cells in enumerate(zip(*rows, strict=True)) if at != files and any(cells)}
        split = next((at for at in columns if _SPLIT.fullmatch(fold_label(header[at]))), None)
        splits = columns.pop(split) if split is not None else [posixpath.basename(table)] * len(rows)
        found = [self._named(row[files], table) for row in rows]
        if unclear := next((pictures for pictures in found if len(pictures) > 1), None):
            raise InputError(f"a row could mean {unclear[0]} or {unclear[1]}. Give each picture's folder in it")
        pictures = [one for (one,) in found]
        self.parts |= {
            one: part for one, part in zip(pictures, map(part_named, splits), strict=True) if part is not None
        }
        if not self._column:
            columns = {at: cells for at, cells in columns.items() if not _NO_LABEL.fullmatch(fold_label(header[at]))}
        if not columns:
            return
        labels, where, is_guess = self._labels_in(header, columns)
        # A column whose heading marks it as labels replaces any column that was only guessed.
        if self._is_guess and not is_guess:
            self.labels, self.disputed, self.sources, self._is_guess = {}, set(), {}, False
        if is_guess == self._is_guess:
            self.sources[table] = where
            for picture, label in (
                (picture, label) for picture, own in zip(pictures, labels, strict=True) for label in own
            ):
                if fold_label(self.labels.setdefault(picture, label)) != fold_label(label):
                    self.disputed.add(picture)

    def _is_file_name(self, cell: str) -> bool:
        return cell.casefold().endswith(self._suffixes) or any(map(str.isdigit, cell))

    def _labels_in(self, header: Column, columns: Mapping[int, Column]) -> tuple[list[list[str]], str, bool]:
        """Returns each row's labels, the columns that held them, and True if no heading marked those columns."""
        flags = {at: list(map(_flag, cells)) for at, cells in columns.items()}
        flags = {at: cells for at, cells in flags.items() if sum(cell in (0, 1) for cell in cells) >= 0.8 * len(cells)}
        is_headed = any(_LABEL.fullmatch(fold_label(header[at])) for at in columns)
        rows = [
            [at for at, cell in zip(flags, row, strict=True) if cell == 1] for row in zip(*flags.values(), strict=True)
        ]
        if not (self._column or is_headed) and len(flags) > 1 and 2 * sum(len(row) == 1 for row in rows) > len(rows):
            # Roboflow adds this column for the pictures that have no label.
            classes = {at: header[at] for at in flags if header[at] != "Unlabeled"}
            self.order = list(dict.fromkeys([*self.order, *classes.values()]))
            return [[classes[at] for at in row if at in classes] for row in rows], "one-hot columns", False
        at = self._label_column(header, columns)
        return (
            [[plain_number(cell)] if cell else [] for cell in columns[at]],
            f"column {header[at]}",
            not (self._column or is_headed),
        )

    def _label_column(self, header: Column, columns: Mapping[int, Column]) -> int:
        if wanted := fold_label(self._column):
            if named := [at for at in columns if wanted in (fold_label(header[at]), str(at + 1))]:
                return named[0]
            raise InputError(f"has no column {self._column}. {suggest(self._column, [header[at] for at in columns])}")
        headed = [at for at in columns if _LABEL.fullmatch(fold_label(header[at]))]
        chosen = headed or list(columns)
        # Two columns may hold the same labels, one as numbers and one as names.
        pairs = len(set(zip(*(columns[at] for at in chosen), strict=True)))
        say_the_same = all(len(set(columns[at])) == pairs for at in chosen)
        # Without a heading such as `label`, a column holds labels only if its values repeat.
        if say_the_same and (headed or 2 * pairs <= len(columns[chosen[0]]) + 2):
            return min(chosen, key=lambda at: plain_number(columns[at][0]).isdecimal())
        choices = names(header[at] for at in columns)
        raise InputError(f"it is not clear which column holds the labels. Give --label-column, one of: {choices}")


def _parts_of(picture: str) -> set[int]:
    return {part for folder in picture.split("/")[:-1] if (part := part_named(folder)) is not None}


def _flag(cell: str) -> float | None:
    try:
        return _FLAGS[cell.lower()] if cell.lower() in _FLAGS else float(cell.replace(",", "."))
    except ValueError:
        return None


def _rows(table: str, text: str) -> list[list[str]]:
    if not table.lower().endswith(".jsonl"):
        is_text = table.lower().endswith(".txt")
        rows = read_rows(text, f"{SEPARATORS} " if is_text else SEPARATORS)
        # A label may hold spaces, as in `1.jpg red fox`.
        is_ragged = is_text and len(set(map(len, rows))) > 1 and not set(SEPARATORS) & set(text)
        return [[row[0], " ".join(row[1:])] for row in rows] if is_ragged else rows
    try:
        records = [json.loads(line) for line in text.splitlines() if line.strip()]
        keys = list(dict.fromkeys(key for record in records[:SAMPLE_ROWS] for key in record))
        return [keys, *(["" if record.get(key) is None else str(record[key]) for key in keys] for record in records)]
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise InputError("is not a JSON object on each line") from None
