"""Reads a model's class names, in the order of its outputs, from an option or from a file in any common format."""

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from edgenet.build.progress import Notes
from edgenet.bundle.labels import plain_number
from edgenet.errors import InputError
from edgenet.formats.files import expanded, read_text
from edgenet.formats.tables import read_rows

MAX_FILE_BYTES = 8 << 20
MAX_TITLE_LINES = 3

_NUMBERED = re.compile(r"\{?\s*(\d+)\s*[\s,;:|=]\s*(?:- )?(\S.*?)[,}]?")
_NUMBER_LAST = re.compile(r"(\D.*?[^\s,;:|=])[\s,;:|=]+(\d{1,9})")
_MUST_COUNT = "its numbers must count from 0 or 1, with none missing or repeated"
_WITH_ID = re.compile(r"([^\s,;:|=]+)(\s*[\s,;:|=]\s*)(\S.*)")
_WHOLE = re.compile(r"\d+([.,]0+)?")
_HEADER = re.compile(r"(?i)((class|label|display|category|common)[ _]?)?(name|label|class|category|species)s?")
_LISTS = ("id2label", "names", "labels", "label_names", "classes", "class_names", "categories", "label2id")

Column = Sequence[str]


class Labels(NamedTuple):
    names: list[str]
    # Empty, or an id for each name, such as `n01440764` or a number. Class folders may be named by id.
    ids: list[str]


def read_labels(text: str) -> Labels:
    """`text` is a file's path, or the names with commas between them."""
    if "," in text and not (len(text) < 255 and Path(text).exists()):
        return Labels([name.strip() for name in text.split(",")], [])
    path = expanded(text)
    parse = {".json": _from_json, ".csv": _from_table, ".tsv": _from_table}.get(path.suffix.lower(), _from_lines)
    try:
        labels = parse(read_text(path, MAX_FILE_BYTES))
    except InputError as error:
        raise InputError(f"--labels {error}") from None
    except json.JSONDecodeError as error:
        raise InputError(f"--labels {path}: is not valid JSON: {error}.") from None
    except (ValueError, csv.Error, RecursionError) as error:
        raise InputError(f"--labels {path}: {error}.") from None
    if len(labels.names) < 2:
        raise InputError(f"--labels {path}: needs at least two names, one on each line.")
    return labels


def require_count(labels: Labels, classes: int) -> None:
    """Refuses labels that do not match a model with one score for each class."""
    names, ids = labels
    if ids and _are_numbers(ids) and not _count_up(ids) and int(max(ids, key=len)) <= 2 * len(ids) + 10:
        raise InputError(f"--labels: {_MUST_COUNT}.")
    if len(names) != classes:
        hint = "Is there a title among them?" if len(names) > classes else "Give one name for each."
        if len(names) == classes - 1 > 1:
            hint = "If its first output stands for the background, as in TensorFlow's models, add that name."
        given = f"{len(names)} names, from {names[0]!r} to {names[-1]!r}"
        raise InputError(f"--labels has {given}, but the backbone has {classes} outputs. {hint}")


def numbered(classes: int, notes: Notes) -> Labels:
    notes.warn("The labels are numbers, because nothing names the model's outputs. Give --labels.")
    return Labels([str(number) for number in range(classes)], [])


def _from_json(content: str) -> Labels:
    return labels_in(json.loads(content))


def labels_in(value: Any) -> Labels:
    """Reads labels from a decoded JSON list or object. Raises ValueError."""
    if isinstance(value, dict):
        value = next((value[key] for key in _LISTS if isinstance(value.get(key), list | dict)), value)
    if isinstance(value, dict) and all(isinstance(number, int) for number in value.values()):
        return _in_order(list(map(str, value)), numbers=list(map(str, value.values())))
    keys, entries = ([list(map(str, value))], list(value.values())) if isinstance(value, dict) else ([], value)
    if isinstance(entries, list) and entries:
        if all(isinstance(entry, str) for entry in entries):
            return _from_columns(
                [*keys, entries],
                0 if keys and _are_ids(entries) and not (_are_numbers(keys[0]) or _are_ids(keys[0])) else len(keys),
            )
        if all(isinstance(entry, list) and len(entry) == len(entries[0]) > 0 for entry in entries):
            columns = [*keys, *(list(map(str, cells)) for cells in zip(*entries, strict=True))]
            texts = [at for at, cells in enumerate(columns) if not (_are_numbers(cells) or _are_ids(cells))]
            return _from_columns(columns, texts[-1] if texts else len(columns) - 1)
        if all(isinstance(entry, dict) and entry.keys() == entries[0].keys() for entry in entries):
            columns = [*keys, *([str(entry[key]) for entry in entries] for key in entries[0])]
            return _from_columns(columns, _name_column([""] * len(keys) + list(entries[0])))
    raise ValueError("must hold a list of names, or a table between names and their numbers or ids")


def _from_table(content: str) -> Labels:
    """Reads a column of names, and perhaps a column of numbers and one of ids. A title may stand above the header."""
    rows = [row for row in read_rows(content) if not row[0].startswith("#")]
    header = next((at for at, row in enumerate(rows[: MAX_TITLE_LINES + 9]) if _name_column(row) is not None), -1)
    column, rows = _name_column(rows[header]) if header >= 0 else None, rows[header + 1 :]
    if len(rows) == 1 and column is None:
        return Labels(rows[0], [])
    if len({len(row) for row in rows}) != 1 or (column or 0) >= len(rows[0]):
        raise ValueError("needs rows of equal length, under a header that calls one column `name`")
    return _from_columns(list(zip(*rows, strict=True)), column)


def _name_column(header: Column) -> int | None:
    found = [at for at, cell in enumerate(header) if _HEADER.fullmatch(cell)]
    return min(found, key=lambda at: "name" not in header[at].lower(), default=None)


def _from_columns(columns: Sequence[Column], named: int | None) -> Labels:
    """`named` is the index of the column that holds the names, if that is known."""
    filled = [at for at, cells in enumerate(columns) if any(cells)]
    numbered = [at for at in filled if _are_numbers(columns[at]) and len(set(columns[at])) > 1]
    numbers = min(numbered, key=lambda at: at == named, default=None) if len(filled) > 1 else None
    texts = [at for at in filled if at != numbers]
    chosen = [named] if named in texts else [at for at in texts if not _are_ids(columns[at])] or texts
    if len(chosen) != 1 or not all(names := columns[chosen[0] or 0]):
        raise ValueError("needs one column with a name in each row. Put the header `name` above it")
    unique = [columns[at] for at in texts if at not in chosen and len(set(columns[at])) == len(names)]
    ids = min(unique, key=lambda cells: not _are_ids(cells), default=())
    return _in_order(names, () if numbers is None else columns[numbers], ids)


def _from_lines(content: str) -> Labels:
    lines = [bare for line in content.splitlines() if (bare := line.strip(" \t,;\xa0")) and not bare.startswith("#")]
    if len(lines) == 1:
        lines = [name.strip("'") for name in re.split(r"\s*[,;\t]\s*", re.sub(r"^\[(.*)\]$", r"\1", lines[0]))]
    unquoted = [line.replace('"', "") for line in lines]
    found = [match for line in unquoted if (match := _NUMBER_LAST.fullmatch(line))]
    if (
        len(found) == len(lines)
        and _count_up(last := [one[2] for one in found])
        and _differ(names := [one[1] for one in found])
    ):
        return _in_order(names, last)
    # Lines above a list with numbers or ids are the list's title and header.
    for first in range(min(MAX_TITLE_LINES + 1, len(lines) - 1)):
        numbers, rest = _take_numbers(unquoted[first:])
        ids, rest = _take_ids(rest)
        if ids and not numbers:
            numbers, rest = _take_numbers(rest)
        is_title = not first or (len(rest) >= 2 * first and not _NUMBERED.fullmatch(unquoted[first - 1]))
        if (numbers or ids) and is_title and (_count_up(numbers) or _differ(rest)):
            return _in_order([name.strip("' ") for name in rest], numbers, ids)
    return Labels([line.strip('"') for line in lines], [])


def _differ(names: Column) -> bool:
    """Whether the names still differ without their numbers. In `30 km/h` and `50 km/h`, the number is the name."""
    return len(set(names)) > 0.9 * len(names) and not _are_numbers(names)


def _count_up(numbers: Column) -> bool:
    counted = sorted(int(plain_number(number)) for number in numbers)
    return bool(counted) and counted[0] <= 1 and counted == list(range(counted[0], counted[0] + len(counted)))


def _take_numbers(lines: Column) -> tuple[Column, Column]:
    """Returns the number that starts each line, and the rest of each line."""
    found = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    return ([one[1] for one in found], [one[2] for one in found]) if len(found) == len(lines) else ((), lines)


def _take_ids(lines: Column) -> tuple[Column, Column]:
    """Splits an id off each line. Before a space, `c1` and `SKU001` are ids, but `Zone1` and `A4` start a name."""
    found = [match for line in lines if (match := _WITH_ID.fullmatch(line))]
    is_apart = all(one[2] != " " or re.search(r"^[a-z]\d|\d{3}|^/", one[1]) for one in found)
    if len(found) == len(lines) and is_apart and _are_ids(ids := [one[1] for one in found]):
        return ids, [one[3] for one in found]
    return (), lines


def _are_numbers(cells: Column) -> bool:
    return all(map(_WHOLE.fullmatch, cells))


def _are_ids(cells: Column) -> bool:
    """Ids are codes that differ only in their digits, such as `n01440764`, or paths such as `/m/01yrx`."""
    is_code = len({re.sub(r"\d+", "0", cell) for cell in cells}) == 1 and " " not in cells[0]
    return len(set(cells)) == len(cells) > 1 and (is_code or all(cell.startswith("/") for cell in cells))


def _in_order(names: Column, numbers: Column = (), ids: Column = ()) -> Labels:
    """Sorts the labels by number. Numbers far above the list's length, as in a taxonomy, are ids and give no order."""
    counted = [int(plain_number(number)) for number in numbers]
    order = sorted(range(len(names)), key=counted.__getitem__) if counted else range(len(names))
    if counted and len(set(counted)) == len(counted) and max(counted) > 2 * len(counted) + 10:
        order = range(len(names))
    elif len(set(counted)) < len(counted):
        raise ValueError(_MUST_COUNT)
    ids = ids or list(map(str, counted))
    return Labels([" ".join(names[at].split()) for at in order], [ids[at] for at in order] if ids else [])
