"""The totals of a node's lines, which are kept in its state folder so that they outlast a restart."""

import logging
from collections import Counter, defaultdict
from pathlib import Path
from typing import Literal

import msgspec

from edgenet.agent.disk_writer import DiskWriter
from edgenet.fabric.wire.events import Direction
from edgenet.formats.files import make_lasting_folder, replacing
from edgenet.streams.tracking.counts import Totals

FILE = "crossings.json"

log = logging.getLogger("edgenet")


class _Stored(msgspec.Struct):
    format: Literal[1]
    # The stream, the line, the direction, the label and the total.
    rows: list[tuple[str, str, Direction, str, int]]


class CrossingTotals:
    def __init__(self, node: str, folder: Path) -> None:
        self._path = path = folder / FILE
        self._disk = DiskWriter[None](node, path, self._write, limit=2)
        # By stream. A stream's scene counts in its own, and a scene that a reload makes goes on from there.
        self.of: defaultdict[str, Totals] = defaultdict(Counter)
        try:
            for stream, line, direction, label, total in msgspec.json.decode(path.read_bytes(), type=_Stored).rows:
                self.of[stream][line, direction, label] = total
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, msgspec.DecodeError) as error:
            log.warning("%s: %s cannot be read, so the lines' totals start from 0: %s.", node, path, error)

    def rows(self) -> list[tuple[str, str, Direction, str, int]]:
        """Any thread may call this while the scenes count."""
        return [(stream, *key, total) for stream, own in self.of.copy().items() for key, total in dict(own).items()]

    def save(self) -> None:
        """Never blocks."""
        self._disk.put(None)

    def _write(self, _: list[None]) -> None:
        make_lasting_folder(self._path.parent)
        with replacing(self._path) as draft:
            draft.write_bytes(msgspec.json.encode(_Stored(1, self.rows())))

    def wait(self) -> None:
        self._disk.wait()
