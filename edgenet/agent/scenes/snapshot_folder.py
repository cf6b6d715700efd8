"""A stream's snapshots on disk, within a limit. A thread of its own writes them, because a disk may hang."""

import logging
import queue
import re
import threading
from pathlib import Path

from edgenet.fabric.wire.events import Event
from edgenet.formats.files import replacing

MAX_WAITING = 32
# An event waits so long for its file, so that a subscriber finds it there.
WRITE_WAIT_S = 0.05
# No other file is ever removed.
_OWN = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{12}-\d+\.jpg")

log = logging.getLogger("edgenet")


class SnapshotFolder:
    def __init__(self, node: str, path: Path, max_bytes: float) -> None:
        self._node, self._path, self._max_bytes = node, path, max_bytes
        self._waiting: queue.SimpleQueue[tuple[Path, bytes, threading.Event] | None] = queue.SimpleQueue()
        # The oldest first. None until the folder has been read.
        self._sizes: dict[str, int] | None = None
        self._bytes = 0
        self.problem = ""
        threading.Thread(target=self._keep_writing, name="snapshots", daemon=True).start()

    def path_of(self, event: Event) -> Path:
        return self._path / f"{re.sub('[-:]', '', event.start_time[:19])}Z-{event.id}.jpg"

    def save(self, event: Event, data: bytes) -> bool:
        """In place of the event's earlier one. False if it is lost."""
        if (waiting := self._waiting.qsize()) >= MAX_WAITING:
            self._report("its disk does not answer")
            return False
        self._waiting.put((self.path_of(event), data, written := threading.Event()))
        written.wait(0 if waiting else WRITE_WAIT_S)
        return True

    def close(self) -> None:
        self._waiting.put(None)

    def _keep_writing(self) -> None:
        while job := self._waiting.get():
            try:
                self._write(*job[:2])
                self.problem = ""
            except OSError as error:
                self._sizes = None
                self._report(str(error.strerror))
            job[2].set()

    def _write(self, path: Path, data: bytes) -> None:
        if (sizes := self._sizes) is None:
            self._path.mkdir(parents=True, exist_ok=True)
            own = sorted(one for one in self._path.iterdir() if _OWN.fullmatch(one.name))
            sizes = self._sizes = {one.name: one.stat().st_size for one in own}
            self._bytes = sum(sizes.values())
        self._bytes += len(data) - sizes.pop(path.name, 0)
        while sizes and self._bytes > self._max_bytes:
            (self._path / (oldest := next(iter(sizes)))).unlink(missing_ok=True)
            self._bytes -= sizes.pop(oldest)
        with replacing(path) as draft:
            draft.write_bytes(data)
        sizes[path.name] = len(data)

    def _report(self, why: str) -> None:
        before, self.problem = self.problem, f"{self._path} cannot be written: {why}."
        if self.problem != before:
            log.warning("%s: %s Snapshots are missing from it until it can.", self._node, self.problem)
