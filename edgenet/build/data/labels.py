"""A model's class names, in the order of its outputs, from an option or from a file as people keep one."""

import csv
import io
import json
import re
from pathlib import Path

from edgenet.errors import InputError
from edgenet.files import expanded, read_text

MAX_FILE_BYTES = 8 << 20

_NUMBERED = re.compile(r"\{?\s*(\d+)\s*[\s,;:|=]\s*(\S.*?)[,}]?")
_WHOLE = re.compile(r"\d+([.,]0+)?")
_HEADER = re.compile(r"(?i)((class|label|display|category)[ _]?)?(name|label|class|category)s?")


def read_labels(text: str) -> list[str]:
    """`text` is a file's path, or the names with commas between them."""
    if "," in text and not (len(text) < 255 and Path(text).exists()):
        return [name.strip() for name in text.split(",")]
    path = expanded(text)
    parse = {".json": _from_json, ".csv": _from_table, ".tsv": _from_table}.get(path.suffix.lower(), _from_lines)
    try:
        labels = parse(read_text(path, MAX_FILE_BYTES))
    except InputError as error:
        raise InputError(f"--labels {error}") from None
    except (ValueError, csv.Error) as error:
        raise InputError(f"--labels {path}: {error}.") from None
    if len(labels) < 2:
        raise InputError(f"--labels {path}: needs at least two names, one on each line.")
    return labels


def _from_json(content: str) -> list[str]:
    value = json.loads(content)
    value = value.get("id2label", value) if isinstance(value, dict) else value
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        return value
    if isinstance(value, dict) and all(isinstance(number, int) for number in value.values()):
        return _in_order([(number, name) for name, number in value.items()])
    if isinstance(value, dict) and all(key.isdigit() and isinstance(name, str) for key, name in value.items()):
        return _in_order([(int(key), name) for key, name in value.items()])
    raise ValueError("must hold a list of names, or a table between names and their numbers")


def _from_table(content: str) -> list[str]:
    """A column of names, and perhaps one of numbers, under any title."""
    reader = csv.reader(io.StringIO(content), delimiter=max("\t;|,", key=content.count), skipinitialspace=True)
    rows = [cells for row in reader if any(cells := [cell.strip() for cell in row]) and not cells[0].startswith("#")]
    found = ((at, place) for at, row in enumerate(rows) for place, cell in enumerate(row) if _HEADER.fullmatch(cell))
    header, column = next(found, (-1, None))
    rows = rows[header + 1 :]
    if len(rows) == 1 and column is None:
        return rows[0]
    if len({len(row) for row in rows}) != 1 or (column or 0) >= len(rows[0]):
        raise ValueError("needs rows of equal length, under a header that calls one column `name`")
    columns = list(zip(*rows, strict=True))
    numbers = next((cells for cells in columns if all(map(_WHOLE.fullmatch, cells))), None)
    texts = [cells for cells in columns if cells is not numbers and any(cells)]
    if column is not None and columns[column] is not numbers:
        texts = [columns[column]]
    if len(texts) != 1 or not all(texts[0]):
        raise ValueError("needs one column with a name in each row. Put the header `name` above it")
    order = [int(re.split("[.,]", cell)[0]) for cell in numbers] if numbers else range(len(rows))
    return _in_order(list(zip(order, texts[0], strict=True)))


def _from_lines(content: str) -> list[str]:
    lines = [bare for line in content.splitlines() if (bare := line.strip(" \t,;\xa0")) and not bare.startswith("#")]
    if len(lines) == 1:
        lines = re.split(r"\s*[,;\t]\s*", lines[0])
    matches = [_NUMBERED.fullmatch(line.replace('"', "")) for line in lines]
    first = next((place for place, match in enumerate(matches) if match), len(lines))
    # What stands above a numbered list is its title and header.
    if first <= 3 and len(lines) - first > 1 and all(matches[first:]):
        return _in_order([(int(match[1]), match[2].strip("' ")) for match in matches if match])
    return [line.strip('"') for line in lines]


def _in_order(pairs: list[tuple[int, str]]) -> list[str]:
    numbers = sorted(number for number, _ in pairs)
    if numbers and (numbers[0] > 1 or numbers != list(range(numbers[0], numbers[0] + len(numbers)))):
        raise ValueError("its numbers must count from 0 or 1, with none missing or repeated")
    return [name for _, name in sorted(pairs)]
