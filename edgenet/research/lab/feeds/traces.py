"""Arrival times: made from a rate and a seed, or read, one row at a time, from a CSV file as people save it."""

import csv
import difflib
import itertools
import math
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple, TextIO

import msgspec

from edgenet.errors import InputError

COLUMNS = ("time_s", "input", "node")
SEPARATORS = ",;\t| "
MAX_TITLE_LINES = 50
MAX_LINE_CHARS = 1 << 16
# Not a spreadsheet's #N/A or #REF!, which stands where a value was.
_COMMENT = re.compile(r"#(?![A-Z][A-Z/0]*[!?]?\Z)")
# No trace waits three years for its first input: a larger time is Unix time, and counts from the first row.
UNIX_TIME_FROM_S = 1e8


class Row(NamedTuple):
    line: int
    time_s: float
    input: str
    node: str


def arrival_times(rate: float, arrivals: str, seed: int, source: int = 0) -> Iterator[float]:
    """Endless. Each source of one seed has times of its own."""
    if not 1e-6 <= rate <= 1e6:
        raise InputError(f"--rate is {rate:g}, but must be between 0.000001 and 1000000 arrivals a second.")
    chance = random.Random(f"{seed}/{source}")
    if arrivals == "fixed":
        return (round(index / rate, 6) for index in itertools.count())
    gaps = (-math.log(1 - chance.random()) / rate for _ in itertools.count())
    return (round(time_s, 6) for time_s in itertools.accumulate(gaps))


def shaped(times: Iterable[float], rate: float, steps: Sequence[str], burst: str | None) -> Iterator[float]:
    """Stretches and squeezes time, so that arrivals at `rate` come at the rates of the steps and bursts."""
    changes = sorted(_numbers("--step", "SECONDS:RATE", text) for text in steps)
    every_s, length_s, factor = _numbers("--burst", "EVERY:SECONDS:FACTOR", burst) if burst else (math.inf, 0.0, 1.0)
    if length_s >= every_s or every_s < 0.001 or factor < 0.001:
        raise InputError(f"--burst {burst}: a burst must be shorter than its period, and its factor 0.001 or more.")
    if changes and changes[-1][1] < 1e-6:
        raise InputError("--step: the last rate must be above 0, or the trace would never end.")

    def warp() -> Iterator[float]:
        now_s, done_s, pace, bursts = 0.0, 0.0, 1.0, 1
        for time_s in times:
            while True:
                while changes and changes[0][0] <= now_s:
                    pace = changes.pop(0)[1] / rate
                if now_s >= bursts * every_s + length_s:
                    bursts += 1
                is_burst = now_s >= bursts * every_s
                until_s = min(changes[0][0] if changes else math.inf, bursts * every_s + length_s * is_burst)
                speed = pace * (factor if is_burst else 1.0)
                if speed and now_s + (time_s - done_s) / speed <= until_s:
                    break
                now_s, done_s = until_s, done_s + (until_s - now_s) * speed
            yield now_s + (time_s - done_s) / speed

    return warp()


def _numbers(option: str, form: str, text: str) -> list[float]:
    if not re.fullmatch(":".join([r"\d{1,9}(\.\d+)?"] * len(form.split(":"))), text.strip()):
        raise InputError(f"{option} {text}: expected {form}, all numbers.")
    return [float(part) for part in text.split(":")]


def write_trace(file: TextIO, times: Iterable[float]) -> None:
    file.write("time_s\n")
    file.writelines(f"{time_s:.6f}\n" for time_s in times)


def read_trace(path: Path) -> Iterator[Row]:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: a trace must be a regular file, because it is read more than once.")
        with path.open(encoding="utf-8-sig") as file:
            yield from _rows(path, _lines(path, file))
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text. Save it as CSV in UTF-8.") from None
    except csv.Error as error:
        raise InputError(f"{path}: is not valid CSV: {error}.") from None


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_LINE_CHARS + 1):
        if len(line) > MAX_LINE_CHARS:
            raise InputError(f"{path}: has a line longer than the limit of {MAX_LINE_CHARS:,} characters.")
        yield line


def _fold(heading: str) -> str:
    """`Time (s)` is `time_s`."""
    return "_".join(re.findall(r"[^\W_]+", heading.lower()))


def _find_header(path: Path, lines: Iterator[str]) -> tuple[int, list[str], str]:
    """Its line number, its columns and its separator."""
    for number, line in enumerate(itertools.islice(lines, MAX_TITLE_LINES), start=1):
        for separator in SEPARATORS:
            cells = [_fold(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
            # A title may mention time_s among its words; a header set apart by spaces holds nothing else.
            if "time_s" in cells and (separator != " " or set(cells) <= {*COLUMNS, ""}):
                if len(cells) == 1:  # With one column, a comma can only be a decimal mark.
                    return number, cells, ";"
                return number, cells, separator
    raise InputError(f"{path}: has no time_s column. A trace starts with a header such as time_s,input,node.")


def _rows(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    header_line, columns, separator = _find_header(path, lines)
    for name in COLUMNS:
        others = [column for column in columns if column not in COLUMNS]
        if columns.count(name) > 1:
            raise InputError(f"{path}: has two {name} columns. Keep one.")
        if name not in columns and (close := difflib.get_close_matches(name, others, n=1, cutoff=0.8)):
            raise InputError(f"{path}: the column {close[0]} is not known. Did you mean {name}?")
    clock, count = _Clock(), 0
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for raw_cells in reader:
        cells, line = [cell.strip() for cell in raw_cells], header_line + reader.line_num
        if not any(cells) or _COMMENT.match(cells[0]) or not "".join(cells).strip(SEPARATORS):
            continue
        row = dict(zip(columns, cells, strict=False))
        try:
            if any(cells[len(columns) :]):
                raise ValueError("has more cells than the header. Put a value that holds a separator in quotes")
            time_s = clock.seconds(row.get("time_s", ""))
        except ValueError as error:
            raise InputError(f"{path}: line {line} {error}.") from None
        count += 1
        yield Row(line, time_s, row.get("input", ""), row.get("node", ""))
    if not count:
        raise InputError(f"{path}: has a header but no arrivals.")


class _Clock:
    """Reads one file's times. A ValueError holds the rest of a sentence that starts with the line's number."""

    def __init__(self) -> None:
        self._zero: float | None = None
        self._last = 0.0
        self._decimal_mark = ""

    def seconds(self, text: str) -> float:
        value = self._stamp(text) if re.match(r"\d{4}-\d\d-\d\d[Tt ]", text) else self._number(text)
        if self._zero is None:
            self._zero = value if value >= UNIX_TIME_FROM_S else 0.0
        time_s = round(value - self._zero, 6)
        if time_s < self._last:
            raise ValueError(f"has the time {text}, but times start at 0 or later and never go back. Sort the rows")
        if time_s >= UNIX_TIME_FROM_S:
            raise ValueError(f"has the time {text}, which is years after the first. Write all times in one way")
        self._last = time_s
        return time_s

    def _stamp(self, text: str) -> float:
        try:
            moment = msgspec.convert(text.replace(",", "."), datetime)
        except msgspec.ValidationError:
            raise ValueError(f'has "{text}", but a date must look like 2026-01-31T09:30:00.250') from None
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()

    def _number(self, text: str) -> float:
        plain = re.sub(r"(?<=\d)[\s'](?=\d{3}(?!\d))", "", text)
        if grouped := re.fullmatch(r"\d{1,3}([.,])\d{3}(\1\d{3})*(?!\1)[.,]\d+", plain):
            plain = plain.replace(grouped[1], "")
        mark = next((mark for mark in ".," if mark in plain), self._decimal_mark)
        if self._decimal_mark not in ("", mark):
            raise ValueError(f'has "{text}", but earlier times use "{self._decimal_mark}" for decimals. Use one mark')
        self._decimal_mark = mark
        if not re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?", plain):
            raise ValueError(f'has "{text[:40]}" for time_s, but that must be seconds or an ISO 8601 date and time')
        return float(plain.replace(",", "."))
