"""Keeps one lane's spool in step with its backlog, through a disk that is full, damaged or away."""

import contextlib
import logging
import math
import sqlite3
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from edgenet.agent.sinks.durable import spool
from edgenet.agent.sinks.durable.backlog import MAX_MEMORY_BYTES, MAX_READY, Backlog, Entry
from edgenet.clock import now_ms

# The time between flushes. Each flush wears an SD card, but a power cut loses whatever has not been flushed.
FLUSH_MS = 1000.0
# How long to wait before trying a failed disk again.
RETRY_MS = 2000.0
# After an outage, this many old messages go out each second beside the new ones. More would overrun a subscriber.
CATCH_UP_PER_S = 500

log = logging.getLogger("edgenet")


class LaneStore:
    """`step` and `close` run on the disk writer's thread."""

    def __init__(
        self,
        node: str,
        folder: Path,
        backlog: Backlog,
        counts: Counter[str],
        changing: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """The backlog is changed only inside `changing()`, which then sends the messages that have become ready."""
        self._node, self._counts, self._changing = node, counts, changing
        self.backlog, self._path = backlog, folder / backlog.lane.file
        self._spool: spool.Spool | None = None
        # The wills that have changed since the last write, by key. None withdraws one.
        self.wills: dict[str, spool.Message | None] = {}
        self._written_wills: set[str] = set()
        # Whether an earlier process left messages in the spool. None until the spool has been opened.
        self.has_inherited: bool | None = None
        self._retry_ms, self._unflushed_since_ms = -math.inf, math.inf
        # How many messages may be loaded from the spool now, and when that allowance was last raised.
        self.allowance, self._allowed_ms = 0.0, now_ms()
        self.problem, self._has_failed = "", False

    @property
    def is_idle(self) -> bool:
        is_due = self.backlog.needs_disk or self.wills or self._unflushed_since_ms < math.inf
        return self._spool is not None and not (is_due or self._has_failed)

    @property
    def has_work(self) -> bool:
        """Whether a `step` would use the disk now."""
        backlog, at_ms = self.backlog, now_ms()
        is_due = backlog.to_write(at_ms) or backlog.done_rows or at_ms - self._unflushed_since_ms >= FLUSH_MS
        can_load = backlog.has_more and backlog.is_connected
        return bool(is_due or can_load or self.wills or self._has_failed or self._spool is None)

    def set_will(self, key: str, will: spool.Message | None) -> None:
        if will or key in self._written_wills:
            self.wills[key] = will
        else:
            self.wills.pop(key, None)

    def step(self, is_last: bool) -> None:
        try:
            if self._spool is None and now_ms() >= self._retry_ms:
                self._open()
            if store := self._spool:
                if is_last or now_ms() >= self._retry_ms:
                    self._write(store, is_last)
                self._load(store)
        except (OSError, sqlite3.Error) as error:
            self._retry_ms = now_ms() + RETRY_MS
            self._recover(error)

    def close(self) -> None:
        store, self._spool = self._spool, None
        if store:
            store.close()

    def _open(self) -> None:
        self._spool = store = spool.Spool(self._path, self.backlog.lane.reserve_bytes)
        wills = store.wills() if self.has_inherited is None else {}
        with self._changing():
            if self.has_inherited is None:
                self.has_inherited = bool(store.last or wills)
            self.backlog.spool_opened(store.last)
            for key, (topic, payload) in wills.items():
                self.backlog.add(Entry(topic, payload, -math.inf))
                self.wills[key] = None

    def _write(self, store: spool.Spool, is_last: bool) -> None:
        backlog = self.backlog
        with self._changing():
            # Write all earlier messages along with the wills, so that a will on disk matches the messages on disk.
            entries = backlog.to_write(math.inf if is_last or self.wills else now_ms())
            removed, wills = set(backlog.done_rows), self.wills.copy()
        if self._has_failed:  # Only a write shows that the disk works again.
            store.flush()
        if entries or removed or wills or self._has_failed:
            rows, dropped = store.change([(one.topic, one.payload) for one in entries], removed, wills)
            with self._changing():
                backlog.written(entries, rows, removed)
                self._note_written(wills)
            if entries or wills:
                self._unflushed_since_ms = min(self._unflushed_since_ms, now_ms())
            self._counts["results_spooled"] += len(entries)
            self._counts["results_lost"] += dropped
            if dropped:
                self._set_problem("is full, so its oldest messages are lost")
            elif backlog.is_connected or self._has_failed:
                self.problem = ""
            self._has_failed = False
        if now_ms() - self._unflushed_since_ms >= FLUSH_MS:
            self._unflushed_since_ms = math.inf
            store.flush()

    def _note_written(self, wills: dict[str, spool.Message | None]) -> None:
        """A will may have changed again, or been withdrawn, while it was being written."""
        for key, will in wills.items():
            if will:
                self._written_wills.add(key)
            else:
                self._written_wills.discard(key)
            if self.wills.setdefault(key, None) == will:
                del self.wills[key]

    def _load(self, store: spool.Spool) -> None:
        """Loads old messages. New ones wait meanwhile, so it reads at most twice; the second read may find the end."""
        backlog = self.backlog
        for _ in range(2):
            with self._changing():
                earned, self._allowed_ms = CATCH_UP_PER_S * (now_ms() - self._allowed_ms) / 1000, now_ms()
                self.allowance = min(self.allowance + earned, CATCH_UP_PER_S / 2)
                # Half of the room is left for new messages that may overtake the old.
                count = min(int(self.allowance), backlog.room - MAX_READY // 2) if backlog.is_connected else 0
            if count <= 0 or not backlog.has_more:
                return
            rows = store.after(backlog.cursor, count, MAX_MEMORY_BYTES // 4)
            with self._changing():
                self.allowance -= len(rows)
                backlog.loaded(rows)

    def _recover(self, error: OSError | sqlite3.Error) -> None:
        """Repairs a damaged spool, or reports the error. An unwritable spool stays open, as it can still be read."""
        # The subclasses of DatabaseError are for a disk that is full, busy or away.
        is_damaged = type(error) is sqlite3.DatabaseError
        with contextlib.suppress(OSError, sqlite3.Error):
            if is_damaged:
                self.close()
                lost = spool.repair(self._path, self.backlog.cursor)
                self._counts["results_lost"] += lost
                log.warning("%s: %s was damaged, and %d of its messages are lost.", self._node, self._path, lost)
                self._retry_ms = now_ms()
                return
            if self._spool and self._spool.count() == len(self.backlog.done_rows):
                # Deleting rows needs free space. Every row has been sent, so delete the whole file instead.
                wills = self._spool.wills()
                self.close()
                spool.remove(self._path)
                with self._changing():
                    self.wills = {**wills, **self.wills}
        self.fail(f"cannot be written: {getattr(error, 'strerror', None) or error}")

    def fail(self, why: str) -> None:
        """Marks the disk as failed. Any thread may call this."""
        with self._changing():
            self.backlog.disk_failed()
            self._has_failed = True
        self._set_problem(f"{why}. Results wait in memory only")

    def _set_problem(self, text: str) -> None:
        self.problem = f"The store for durable results, in {self._path.parent}, {text}."
