"""Messages that wait on disk for a broker, oldest first."""

import sqlite3
from collections.abc import Collection, Sequence
from pathlib import Path

MAX_BYTES = 256 << 20
PAGE_BYTES = 1024
# When the spool is full, so many of the oldest go at a time.
DROPPED_AT_ONCE = 16

Message = tuple[str, bytes]


class Spool:
    """A change outlives a kill of the process at once, and a power cut after the next `flush`."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._db = sqlite3.connect(path, timeout=0)
        try:
            self._db.executescript(f"""
                PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = FULL; PRAGMA cache_size = -256;
                PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
                PRAGMA wal_autocheckpoint = 4000; PRAGMA journal_size_limit = {8 << 20};
                CREATE TABLE IF NOT EXISTS messages (id INTEGER PRIMARY KEY, topic TEXT, payload BLOB);
            """)
            self.last: int = self._db.execute("SELECT coalesce(max(id), 0) FROM messages").fetchone()[0]
        except sqlite3.Error:
            self._db.close()
            raise

    def change(self, added: Sequence[Message], removed: Collection[int]) -> tuple[range, int]:
        """Returns the ids of the added messages, and how many of the oldest were dropped to keep within the limit."""
        ids, dropped = range(self.last + 1, self.last + 1 + len(added)), 0
        with self._db as db:
            db.executemany("DELETE FROM messages WHERE id = ?", [(id,) for id in removed])
            db.executemany(
                "INSERT INTO messages VALUES (?, ?, ?)", [(id, *one) for id, one in zip(ids, added, strict=True)]
            )
            while added and self._used_bytes() > MAX_BYTES:
                oldest = "SELECT id FROM messages ORDER BY id LIMIT ?"
                dropped += db.execute(f"DELETE FROM messages WHERE id IN ({oldest})", (DROPPED_AT_ONCE,)).rowcount
        self.last += len(added)
        return ids, dropped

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

    def flush(self) -> None:
        """SQLite flushes its log only for a transaction that writes, so this rewrites a number that is not used."""
        self._db.executescript("PRAGMA synchronous = FULL; PRAGMA user_version = 1; PRAGMA synchronous = NORMAL;")

    def close(self) -> None:
        self._db.close()
