"""Messages that wait on disk for a broker, oldest first."""

import contextlib
import ctypes
import os
import shutil
import sqlite3
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from edgenet.agent.sinks.durable.lanes import SNAPSHOT_LEVEL
from edgenet.fabric.topology.streams import PROTOCOL_ROOT
from edgenet.formats.files import make_lasting_folder, sync

MAX_BYTES = 256 << 20
PAGE_BYTES = 1024
# When the spool is full, this many of the oldest messages are dropped at a time.
DROPPED_AT_ONCE = 16

# A topic and a payload.
Message = tuple[str, bytes]
_MESSAGES = "CREATE TABLE IF NOT EXISTS messages (id INTEGER PRIMARY KEY, topic TEXT, payload BLOB)"
# Messages to publish if the process is killed, like an MQTT will.
_WILLS = "CREATE TABLE IF NOT EXISTS wills (key TEXT PRIMARY KEY, topic TEXT, payload BLOB)"


class Spool:
    """A change survives a kill of the process at once. It survives a power cut after the next `flush`."""

    def __init__(self, path: Path, reserve_bytes: int = 0) -> None:
        """Opening an existing spool writes nothing, so one on a full disk can still be read."""
        make_lasting_folder(path.parent)
        self._path, self._reserve_bytes = path, reserve_bytes
        # Avoids needless searches for snapshots, since a search reads the whole spool.
        self._may_hold_snapshots = True
        self._db = db = sqlite3.connect(path, timeout=0, check_same_thread=False)
        _spools.add(self)
        try:
            db.executescript(f"""
                PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -256;
                PRAGMA wal_autocheckpoint = 4000; PRAGMA journal_size_limit = {8 << 20};
            """)
            self._tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master")}
            if "messages" not in self._tables:
                db.executescript(f"""
                    PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; {_MESSAGES};
                """)
            self.last: int = db.execute("SELECT coalesce(max(id), 0) FROM messages").fetchone()[0]
        except sqlite3.Error:
            db.close()
            raise

    def wills(self) -> dict[str, Message]:
        rows = self._db.execute("SELECT * FROM wills ORDER BY rowid") if "wills" in self._tables else ()
        return {key: (topic, payload) for key, topic, payload in rows}

    def change(
        self, added: Sequence[Message], removed: Collection[int], wills: Mapping[str, Message | None] | None = None
    ) -> tuple[range, int]:
        """Returns the ids of the added messages, and how many of the oldest were dropped to keep within the limit.

        A will that is None is withdrawn.
        """
        ids, dropped = range(self.last + 1, self.last + 1 + len(added)), 0
        self._may_hold_snapshots |= any(SNAPSHOT_LEVEL in topic for topic, _ in added)
        with self._db as db:
            if wills:
                db.execute(_WILLS)
                db.executemany("DELETE FROM wills WHERE key = ?", [(key,) for key in wills])
                db.executemany("INSERT INTO wills VALUES (?, ?, ?)", [(key, *one) for key, one in wills.items() if one])
            db.executemany("DELETE FROM messages WHERE id = ?", [(id,) for id in removed])
            limit = self._limit() if added else None
            db.executemany(
                "INSERT INTO messages VALUES (?, ?, ?)", [(id, *one) for id, one in zip(ids, added, strict=True)]
            )
            while limit is not None and self._used_bytes() > limit and (count := self._drop_oldest()):
                dropped += count
        self.last += len(added)
        return ids, dropped

    def _limit(self) -> int:
        if not self._reserve_bytes:
            return MAX_BYTES
        disk = shutil.disk_usage(self._path.parent)
        return min(MAX_BYTES, self._used_bytes() + disk.free - min(self._reserve_bytes, disk.total // 2))

    def _drop_oldest(self) -> int:
        """An event is worth more than its snapshot, so snapshots go first."""
        oldest = f"SELECT id FROM messages WHERE instr(topic, ?) ORDER BY id LIMIT {DROPPED_AT_ONCE}"
        delete = f"DELETE FROM messages WHERE id IN ({oldest})"
        count = self._db.execute(delete, (SNAPSHOT_LEVEL,)).rowcount if self._may_hold_snapshots else 0
        self._may_hold_snapshots = count > 0
        return count or self._db.execute(delete, ("",)).rowcount

    def _used_bytes(self) -> int:
        (pages,), (free,) = (self._db.execute(f"PRAGMA {name}").fetchone() for name in ("page_count", "freelist_count"))
        return int(pages - free) * PAGE_BYTES

    def after(self, id: int, count: int, most_bytes: int) -> list[tuple[int, str, bytes]]:
        rows = []
        for row in self._db.execute("SELECT * FROM messages WHERE id > ? ORDER BY id LIMIT ?", (id, count)):
            rows.append(row)
            if (most_bytes := most_bytes - len(row[2])) <= 0:
                break
        return rows

    def count(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM messages").fetchone()[0])

    def flush(self) -> None:
        """Syncs to the disk. SQLite syncs only for a transaction that writes, so this rewrites an unused number."""
        self._db.executescript("PRAGMA synchronous = FULL; PRAGMA user_version = 1; PRAGMA synchronous = NORMAL;")

    def close(self) -> None:
        self._db.close()


def _leave_to_parent() -> None:
    """Keeps a forked child from ever freeing a spool. Closing one would delete the parent's write-ahead log."""
    for one in _spools:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(one))


_spools = weakref.WeakSet[Spool]()
os.register_at_fork(after_in_child=_leave_to_parent)


def remove(path: Path) -> None:
    """Deletes a spool. Its write-ahead log goes first, so that a new database of that name never finds the old log."""
    for one in (Path(f"{path}-wal"), path):
        one.unlink(missing_ok=True)


def repair(path: Path, read_up_to: int = 0) -> int:
    """Copies a damaged spool's readable messages to a new spool, under the same ids. Returns how many are lost.

    `read_up_to` is the last id that was read before the damage showed. The rows up to that id may be gone already.
    """
    remove(draft := path.with_suffix(".repaired"))
    with contextlib.closing(Spool(draft)) as fresh, contextlib.closing(sqlite3.connect(path, timeout=0)) as damaged:
        damaged.text_factory = lambda data: data.decode(errors="replace")
        with fresh._db as db:
            db.execute(_WILLS)
            db.executemany("INSERT OR IGNORE INTO wills VALUES (?, ?, ?)", _readable(damaged, "wills", "rowid"))
            # A scan stops at the damage, so scan from both ends.
            ends = []
            for order in ("id", "id DESC"):
                row = None
                for row in _readable(damaged, "messages", order):
                    db.execute("INSERT OR IGNORE INTO messages VALUES (?, ?, ?)", row)
                ends += [row[0]] if row else [read_up_to] if order == "id" and read_up_to else []
        saved = fresh.count()
    if len(ends) == 2:
        lost = ends[1] - ends[0] - 1
    else:  # Estimate the loss by counting the topics in the file's raw bytes.
        with path.open("rb") as file:
            lost = sum(part.count(PROTOCOL_ROOT.encode()) for part in iter(lambda: file.read(1 << 20), b"")) - saved
    Path(f"{path}-wal").unlink(missing_ok=True)
    draft.replace(path)
    sync(path.parent)
    return max(0, lost)


def _readable(db: sqlite3.Connection, table: str, order: str) -> Iterable[tuple[int, str, bytes]]:
    """Yields the rows up to the damage. A busy or absent disk is not damage, so its error is raised."""
    try:
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        if db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (table,)).fetchone():
            rows = db.execute(f"SELECT * FROM {table} ORDER BY {order}")
            yield from (row for row in rows if isinstance(row[1], str) and isinstance(row[2], bytes))
    except sqlite3.OperationalError:
        raise
    except sqlite3.DatabaseError:
        return
