"""A stream's snapshots on disk, within a limit."""

import re
from pathlib import Path

from edgenet.agent.disk_writer import DiskWriter
from edgenet.fabric.wire.events import Event
from edgenet.formats.files import replacing

MAX_WAITING = 32
# An event waits up to this long for its snapshot's file, so that a subscriber finds the file.
WRITE_WAIT_S = 0.05
# Matches the names of snapshots. No other file is ever removed.
_OWN = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{12}-\d+\.jpg")


class SnapshotFolder:
    def __init__(self, node: str, path: Path, max_bytes: float) -> None:
        self._path, self._max_bytes = path, max_bytes
        self._disk = DiskWriter(node, path, self._write_all, MAX_WAITING)
        # The files' sizes by name, oldest first. None until the folder has been read.
        self._sizes: dict[str, int] | None = None
        self._bytes = 0

    @property
    def problem(self) -> str:
        return self._disk.problem()

    def path_of(self, event: Event) -> Path:
        return self._path / f"{re.sub('[-:]', '', event.start_time[:19])}Z-{event.id}.jpg"

    def save(self, event: Event, data: bytes) -> bool:
        """Replaces the event's earlier snapshot, and waits briefly for the file. Returns False if the data is lost."""
        is_taken = self._disk.put((self.path_of(event), data))
        self._disk.wait(WRITE_WAIT_S)
        return is_taken

    def close(self) -> None:
        self._disk.wait(WRITE_WAIT_S)

    def _write_all(self, files: list[tuple[Path, bytes]]) -> None:
        try:
            for path, data in files:
                self._write(path, data)
        except OSError:
            self._sizes = None
            raise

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
