"""Arrival times: generated from a rate and a seed, or read row by row from a CSV file in any common dialect."""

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
from edgenet.formats.tables import Cells, numbered_rows

COLUMNS = ("time_s", "input", "node")
# A table of one column is read with the first separator, so its commas are decimal marks.
SEPARATORS = ";\t|, "
MAX_TITLE_ROWS = 50
MAX_LINE_CHARS = 1 << 16
# A spreadsheet's error value, such as #N/A or #REF!, is not a comment.
_COMMENT = re.compile(r"#(?![A-Z][A-Z/0]*[!?]?\Z)")
# A first time above this (three years) is taken as Unix time, and the trace's times then count from its first row.
UNIX_TIME_FROM_S = 1e8


class Row(NamedTuple):
    line: int
    time_s: float
    input: str
    node: str


def arrival_times(rate: float, arrivals: str, seed: int, source: int = 0) -> Iterator[float]:
    """Yields times without end. With one seed, each source gets different times."""
    if not 1e-6 <= rate <= 1e6:
        raise InputError(f"--rate is {rate:g}, but must be between 0.000001 and 1000000 arrivals a second.")
    rng = random.Random(f"{seed}/{source}")
    if arrivals == "fixed":
        return (round(index / rate, 6) for index in itertools.count())
    gaps = (-math.log(1 - rng.random()) / rate for _ in itertools.count())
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
                burst_edge_s = bursts * every_s + (length_s if is_burst else 0.0)
                until_s = min(changes[0][0] if changes else math.inf, burst_edge_s)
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


def _as_columns(cells: Cells) -> list[str]:
    """Spells each heading as a column's name: `Time (s)` becomes `time_s`."""
    return ["_".join(re.findall(r"[^\W_]+", cell.lower())) for cell in cells]


def _header_fit(cells: Cells) -> float:
    """Returns the share of cells that name a known column, or 0 if no cell names time_s."""
    columns = [column for column in _as_columns(cells) if column]
    return len(set(columns) & set(COLUMNS)) / len(columns) if "time_s" in columns else 0.0


def _rows(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    rows = numbered_rows(lines, SEPARATORS, fit=lambda sample: any(map(_header_fit, sample)))
    first_rows = list(itertools.islice(rows, MAX_TITLE_ROWS))
    # A title row may also contain time_s, so take the row that fits the known columns best.
    header_line, header = max(first_rows, key=lambda row: _header_fit(row[1]), default=(0, []))
    if "time_s" not in (columns := _as_columns(header)):
        raise InputError(f"{path}: has no time_s column. A trace starts with a header such as time_s,input,node.")
    others = [column for column in columns if column not in COLUMNS]
    for name in COLUMNS:
        if columns.count(name) > 1:
            raise InputError(f"{path}: has two {name} columns. Keep one.")
        if name not in columns and (close := difflib.get_close_matches(name, others, n=1, cutoff=0.8)):
            raise InputError(f"{path}: the column {close[0]} is not known. Did you mean {name}?")
    clock, count = _Clock(), 0
    for line, cells in itertools.chain(first_rows, rows):
        if line <= header_line or _COMMENT.match(cells[0]) or not "".join(cells).strip(SEPARATORS):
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
    """Parses one file's times. A ValueError's text continues a sentence that starts with the line's number."""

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
        if not re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?", text):
            expected = "seconds, with no thousands separator, or an ISO 8601 date and time"
            raise ValueError(f'has "{text[:40]}" for time_s, but that must be {expected}')
        mark = next((mark for mark in ".," if mark in text), self._decimal_mark)
        if self._decimal_mark not in ("", mark):
            raise ValueError(f'has "{text}", but earlier times use "{self._decimal_mark}" for decimals. Use one mark')
        self._decimal_mark = mark
        return float(text.replace(",", "."))
