"""A node's `results_log`: a file with a line of JSON for each result."""

import errno
import math
import os
import threading
from collections import Counter, deque
from pathlib import Path

from edgenet.agent.disk_writer import STALL_S, DiskWriter
from edgenet.agent.serial_calls import SerialCalls
from edgenet.clock import now_ms
from edgenet.errors import InputError
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.wire.results import Result, to_json
from edgenet.formats.files import output_path
from edgenet.io_loop import Call, Timers

MAX_WAITING_BYTES = 16 << 20
# A program may read the log as soon as it has its result, so a result waits this long for its line to be written.
LINE_WAIT_MS = 50.0
_BAD_PATH = (errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)


class ResultsLog:
    def __init__(self, node: str, path: Path, counts: Counter[str]) -> None:
        """Refuses a path that can never work. A disk that is full, read-only or hung must not keep the node down."""
        self._path, self._counts = path, counts
        self._disk = DiskWriter(node, path, self._write_lines, MAX_WAITING_BYTES)
        self.problem = self._disk.problem
        self._lock, self._timers, self._callbacks = threading.Lock(), Timers(), SerialCalls()
        # Each callback that waits, with the number of its line and the time at which it stops waiting.
        self._waiting: deque[tuple[int, float, Call]] = deque()
        self._lines_taken = self._lines_done = 0
        self._has_folder = self._is_closed = False
        # The file's size after the last write, which ended in a whole line.
        self._size = 0
        # Writing nothing tests the path. If the path can never work, `_write_lines` stores the reason here.
        self._refusal: str | None = None
        self._disk.put(b"", 0)
        self._disk.wait()
        if self._refusal:
            raise InputError(f"results_log: {path} cannot be written: {self._refusal}.")
        self._timers.start()

    def write(self, result: Result, on_written: Call | None = None) -> None:
        """Never blocks. Calls `on_written` once the line is written or lost, or after `LINE_WAIT_MS` at the latest.

        The callbacks keep their order, and run on any thread, one at a time. They must not block.
        """
        line = to_json(result) + b"\n"
        with self._lock:
            if not self._is_closed and self._disk.put(line, len(line)):
                self._lines_taken += 1
            else:
                self._counts["log_lines_lost"] += 1
            if on_written:  # If the current write has already taken longer than the wait, the result does not wait.
                due_ms = min(now_ms(), self._disk.busy_since_ms) + LINE_WAIT_MS
                self._waiting.append((self._lines_taken, due_ms, on_written))
        self._call_back()

    def close(self, timeout_s: float = STALL_S) -> None:
        """Waits for the last lines, and makes the remaining callbacks."""
        self._disk.wait(timeout_s)
        self._is_closed = True
        self._timers.stop()
        self._call_back()
        self._callbacks.run(timeout_s)
        self.problem()

    def _call_back(self) -> None:
        with self._lock:
            waiting, at_ms = self._waiting, math.inf if self._is_closed else now_ms()
            while waiting and (waiting[0][0] <= self._lines_done or waiting[0][1] <= at_ms):
                self._callbacks.put(waiting.popleft()[2])
            if waiting:
                self._timers.add(waiting[0][1], self._call_back, key="oldest")
        self._callbacks.run()

    def _write_lines(self, lines: list[bytes]) -> None:
        count = len(lines) - lines.count(b"")
        try:
            self._append(b"".join(lines))
        except OSError as error:
            if count or error.errno not in _BAD_PATH:
                self._counts["log_lines_lost"] += count
                raise
            self._refusal = error.strerror
        finally:
            self._lines_done += count
            self._call_back()

    def _append(self, text: bytes) -> None:
        """The file is opened each time, so that it can be rotated or removed at any moment."""
        if not self._has_folder:  # Make the folder only once. Later it may be the mount point of an absent disk.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._has_folder = True
        with self._path.open("ab") as file:
            size = os.fstat(file.fileno()).st_size
            if size not in (0, self._size):  # A power cut or a full disk may have left half a line.
                with self._path.open("rb") as reader:
                    reader.seek(size - 1)
                    text = text if reader.read(1) == b"\n" else b"\n" + text
            file.write(text)
        self._size = size + len(text)


def open_results_log(topology: Topology, node: str, counts: Counter[str]) -> ResultsLog | None:
    name = topology.file.nodes[node].results_log
    return ResultsLog(node, output_path(name, topology.folder), counts) if name else None
