"""Records which files of a watched folder are done. The record survives a restart, and a disk's brief absence.

The record keeps spare room inside its own files, so it can still be written when the state disk is full.
"""

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from edgenet.agent.readers.folder_watch import Stamp
from edgenet.formats.files import make_lasting_folder

# A file that has gone is remembered for this long, in case its disk was only unmounted.
FORGET_S = 7 * 24 * 3600
# The spare room is refilled to SPARE_BYTES when it falls below REFILL_BYTES. If the disk is too full for that,
# LAST_BYTES are kept for the pictures that are still open. A picture takes about 60 bytes.
SPARE_BYTES, REFILL_BYTES, LAST_BYTES = 192 << 10, 128 << 10, 32 << 10

# A write-ahead log needs new blocks at each start. A persistent journal keeps its blocks, and is written in place.
_SCHEMA = """
    PRAGMA page_size = 1024; PRAGMA journal_mode = PERSIST; PRAGMA journal_size_limit = 1048576;
    PRAGMA secure_delete = OFF; PRAGMA cache_size = -256;
    BEGIN;
    CREATE TABLE IF NOT EXISTS files (name BLOB PRIMARY KEY, changed, size, gone_at) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS gone ON files (gone_at) WHERE gone_at IS NOT NULL;
    CREATE TABLE IF NOT EXISTS filler (bytes);
    COMMIT;
"""


class NotRecorded(Exception):
    """The record cannot be read or written now. The message gives the cause."""


class FolderMemory:
    """Changes are written in batches, by `save`."""

    def __init__(self, path: Path, on_damage: Callable[[str], None]) -> None:
        """Raises NotRecorded if there is a record, but it cannot be read now. A damaged record is set aside."""
        self.path, self._on_damage = path, on_damage
        self._db: sqlite3.Connection | None = None
        # True until the first save. Until then, a restart could not tell the old pictures from the new ones.
        self.is_new = True
        # The files that have been dealt with, and are still there.
        self.present: dict[str, Stamp] = {}
        self._unsaved: dict[str, Stamp] = {}
        # The files that have gone since the last save, and when.
        self._gone: dict[str, tuple[Stamp, float]] = {}
        # False after the start and after a failure, until a save has shown that the record can be written.
        self._is_writable = False
        try:
            self._load()
        except (OSError, sqlite3.Error) as error:
            self._recover_from(error)
            if self._has_record():
                self.close()
                raise NotRecorded(_cause_of(error)) from None

    def _has_record(self) -> bool:
        try:
            return self.path.stat().st_size > 0
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return False
        except OSError:
            return True

    def _load(self) -> None:
        db = self._connection()
        is_new = not db.execute("PRAGMA user_version").fetchone()[0]
        rows = db.execute("SELECT name, changed, size FROM files WHERE gone_at IS NULL")
        self.present = {os.fsdecode(name): (changed, size) for name, changed, size in rows}
        self.is_new = is_new

    def _connection(self) -> sqlite3.Connection:
        if not self._db:
            make_lasting_folder(self.path.parent)
            db = sqlite3.connect(self.path)
            try:
                db.executescript(_SCHEMA)
            except sqlite3.Error:
                db.close()
                raise
            self._db = db
        return self._db

    def add(self, files: Mapping[str, Stamp]) -> None:
        self.present |= files
        self._unsaved |= files
        for name in self._gone.keys() & files.keys():
            del self._gone[name]

    def has(self, name: str, stamp: Stamp) -> bool:
        if name not in self.present and stamp == self._last_stamp(name):
            self.add({name: stamp})
        return self.present.get(name) == stamp

    def _last_stamp(self, name: str) -> Stamp | None:
        """Returns the recorded stamp of a file that has gone, so that the file is recognised if it comes back."""
        if name in self._gone:
            return self._gone[name][0]
        if self._db:
            with contextlib.suppress(sqlite3.Error):  # `save` reports a failing disk.
                query = "SELECT changed, size FROM files WHERE name = ?"
                for changed, size in self._db.execute(query, (os.fsencode(name),)):
                    return changed, size
        return None

    def mark_gone(self, names: Iterable[str]) -> None:
        for name in names:
            if stamp := self.present.pop(name, None):
                self._gone[name] = stamp, time.time()

    def save(self) -> None:
        """Raises NotRecorded if it fails, or if there is no room to record further pictures."""
        try:
            if self._unsaved or not self._is_writable:
                self._is_writable = False
                self._save_answered()
                self._keep_spare_room()
                self._is_writable = True
        except (OSError, sqlite3.Error) as error:
            self._recover_from(error)
            self._forget_long_gone()
            raise NotRecorded(_cause_of(error)) from None
        if self._gone:
            self._save_gone()

    def _save_answered(self) -> None:
        with self._connection() as db:
            db.execute("DELETE FROM filler")  # A kill may have left the filler row behind.
            rows = ((os.fsencode(name), *stamp) for name, stamp in self._unsaved.items())
            db.executemany("REPLACE INTO files VALUES (?, ?, ?, NULL)", rows)
            db.execute("PRAGMA user_version = 1")
        self._unsaved, self.is_new = {}, False

    def _save_gone(self) -> None:
        """Records the files that have gone. A failure is harmless, because the next start finds them gone again."""
        with contextlib.suppress(sqlite3.Error), self._connection() as db:
            rows = ((gone_at, os.fsencode(name)) for name, (_, gone_at) in self._gone.items())
            db.executemany("UPDATE files SET gone_at = ? WHERE name = ?", rows)
            db.execute("DELETE FROM files WHERE gone_at < ?", (time.time() - FORGET_S,))
        self._gone = {}

    def _forget_long_gone(self) -> None:
        """Bounds the memory of a node whose record can never be written."""
        oldest = time.time() - FORGET_S
        for name in [name for name, (_, gone_at) in self._gone.items() if gone_at < oldest]:
            del self._gone[name]
            self._unsaved.pop(name, None)

    def _keep_spare_room(self) -> None:
        """Reserves room by writing and deleting a filler row, whose pages SQLite keeps for later rows.

        The filler row is rewritten once, which grows the journal to the same size.
        """
        db = self._connection()
        query = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
        (spare_bytes,) = db.execute(query).fetchone()
        if spare_bytes >= REFILL_BYTES:
            return
        try:
            with db:
                db.execute("INSERT INTO filler VALUES (randomblob(?))", (SPARE_BYTES,))
            with db:
                db.execute("UPDATE filler SET bytes = randomblob(?)", (SPARE_BYTES,))
        except sqlite3.OperationalError:
            if spare_bytes < LAST_BYTES:
                raise
        finally:
            with db:
                db.execute("DELETE FROM filler")

    def _recover_from(self, error: Exception) -> None:
        """Sets a damaged record aside. The next save makes a new record of all that is still known."""
        if type(error) is not sqlite3.DatabaseError:  # Its subclasses mean a full, busy or absent disk, not damage.
            return
        self.close()
        with contextlib.suppress(OSError):
            self.path.replace(self.path.with_suffix(".damaged"))
            self._on_damage(str(error))
            self._unsaved |= self.present
            self.is_new = True

    def close(self) -> None:
        if self._db:
            self._db.close()
            self._db = None


def _cause_of(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error)
