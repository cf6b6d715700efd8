"""Which files of a watched folder have been dealt with. It outlives a restart, and a disk that is away for a while."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Collection, Mapping
from pathlib import Path

# A file that has gone is remembered for so long, in case only its disk has.
FORGET_S = 7 * 24 * 3600

# A file's time of change in nanoseconds, and its size.
Stamp = tuple[int, int]


def stamp_of(path: Path) -> Stamp:
    """SQLite's integers end at the year 2262, and a file from Windows may be of 1601."""
    status = path.stat()
    return status.st_mtime_ns % 2**63, status.st_size


class FolderMemory:
    """Changes are written in batches, by `save`."""

    def __init__(self, path: Path | None) -> None:
        """With no path, it lasts only as long as the process."""
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
        self._db = sqlite3.connect(path or ":memory:")
        self._db.executescript("""
            PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -256;
            CREATE TABLE IF NOT EXISTS files (name BLOB PRIMARY KEY, changed, size, gone_at) WITHOUT ROWID;
            CREATE INDEX IF NOT EXISTS gone ON files (gone_at) WHERE gone_at IS NOT NULL;
        """)
        self.is_new = not self._db.execute("PRAGMA user_version").fetchone()[0]
        rows = self._db.execute("SELECT name, changed, size FROM files WHERE gone_at IS NULL")
        # Those that were there at the last look.
        self.present: dict[str, Stamp] = {os.fsdecode(name): (changed, size) for name, changed, size in rows}
        self._unsaved: dict[str, tuple[Stamp, float | None]] = {}

    def add(self, files: Mapping[str, Stamp]) -> None:
        self.present |= files
        self._unsaved |= {name: (stamp, None) for name, stamp in files.items()}

    def has(self, name: str, stamp: Stamp) -> bool:
        if name not in self.present:
            with contextlib.suppress(sqlite3.Error):  # `save` tells of a sick disk.
                query = "SELECT changed, size FROM files WHERE name = ?", (os.fsencode(name),)
                if stamp == (self._unsaved[name][0] if name in self._unsaved else self._db.execute(*query).fetchone()):
                    self.add({name: stamp})
        return self.present.get(name) == stamp

    def keep_only(self, names: Collection[str]) -> None:
        for name in self.present.keys() - names:
            self._unsaved[name] = self.present.pop(name), time.time()

    def save(self) -> None:
        if not (self._unsaved or self.is_new):
            return
        with self._db as db:
            rows = [(os.fsencode(name), *stamp, gone_at) for name, (stamp, gone_at) in self._unsaved.items()]
            db.executemany("REPLACE INTO files VALUES (?, ?, ?, ?)", rows)
            db.execute("DELETE FROM files WHERE gone_at < ?", (time.time() - FORGET_S,))
            if self.is_new:
                db.execute("PRAGMA user_version = 1")
        self._unsaved, self.is_new = {}, False

    def close(self) -> None:
        self._db.close()
