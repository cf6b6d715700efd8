"""A node's `results_log`: a line of JSON for each result, appended to a file by a thread that nobody waits for long."""

import errno
import logging
import math
import os
import threading
from collections import Counter
from pathlib import Path

from edgenet.clock import now_ms
from edgenet.errors import InputError
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.wire.results import Result, to_json
from edgenet.formats.files import output_path

MAX_WAITING_BYTES = 16 << 20
# A write that takes so long is reported. It is also the longest that starting and stopping wait for the disk.
STALL_S = 1.0

log = logging.getLogger("edgenet")


class ResultsLog:
    def __init__(self, node: str, path: Path, counts: Counter[str]) -> None:
        """Refuses a path that can never work. A disk that is full, read-only or hung must not keep the node down."""
        self._node, self._path, self._counts = node, path, counts
        self._lines: list[bytes] = []
        self._waiting_bytes, self._is_closed = 0, False
        self._changed = threading.Condition()
        self._busy_since_ms = now_ms()
        self._error: OSError | None = None
        self._told = ""
        # The file's size after the last write, which ended in a whole line.
        self._size = 0
        threading.Thread(target=self._keep_writing, name="results log", daemon=True).start()
        self.wait(STALL_S)
        if self._error and self._error.errno in (errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG):
            self.close()
            raise InputError(f"results_log: {path} cannot be written: {self._error.strerror}.")

    def __call__(self, result: Result) -> None:
        line = to_json(result) + b"\n"
        with self._changed:
            if self._waiting_bytes >= MAX_WAITING_BYTES or self._is_closed:
                self._counts["log_lines_lost"] += 1
            else:
                self._lines.append(line)
                self._waiting_bytes += len(line)
                self._changed.notify_all()

    def wait(self, timeout_s: float) -> None:
        """Until every line is written; but not for a write that has already taken that long."""
        with self._changed:
            left_s = timeout_s - max(0.0, now_ms() - self._busy_since_ms) / 1000
            self._changed.wait_for(lambda: not self._lines and self._busy_since_ms == math.inf, left_s)

    def close(self, timeout_s: float = STALL_S) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self.wait(timeout_s)

    def check(self) -> str:
        """What is wrong, which it also logs if that is new."""
        error, problem = self._error, ""
        if now_ms() - self._busy_since_ms > 1000 * STALL_S:
            problem = f"{self._path} cannot be written: its disk does not answer."
        elif error:
            problem = f"{self._path} cannot be written: {error.strerror}."
        if problem not in ("", self._told):
            log.warning("%s: %s Results may be missing from it until it can.", self._node, problem)
        self._told = problem
        return problem

    def _keep_writing(self) -> None:
        lines: list[bytes] = []
        # The folder is made only at the start. Later it may be the mount point of a disk that is away.
        has_folder = False
        while True:
            try:
                if not has_folder:
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                    has_folder = True
                self._append(b"".join(lines))
                self._error = None
            except OSError as error:
                self._error = error
                self._counts["log_lines_lost"] += len(lines)
            with self._changed:
                self._waiting_bytes -= sum(map(len, lines))
                self._busy_since_ms = math.inf
                if lines:
                    self.check()
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._lines or self._is_closed)
                if not self._lines:
                    return
                lines, self._lines, self._busy_since_ms = self._lines, [], now_ms()

    def _append(self, text: bytes) -> None:
        """Opened each time, so that the file can be rotated or removed at any moment."""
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
