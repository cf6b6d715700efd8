"""`outputs.durable`: publishes at QoS 1, and keeps on disk whatever no broker has acknowledged."""

import contextlib
import logging
import math
import sqlite3
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from edgenet.agent.sinks import spool
from edgenet.agent.sinks.backlog import ACK_MS, MAX_MEMORY_BYTES, Backlog, Entry
from edgenet.agent.threads import Threads
from edgenet.clock import now_ms
from edgenet.edge.writer import CHUNK_BYTES
from edgenet.topology.brokers import BrokerAddress
from edgenet.transport.client.connection import Connection
from edgenet.transport.security.credentials import Credentials

# Each flush wears an SD card, and what has not been flushed is lost in a power cut.
FLUSH_MS = 1000.0
# A disk that takes so long is taken for hung; and how long a failed one is left alone.
STALL_MS, RETRY_MS = 1000.0, 2000.0
# After an outage, so many old messages go out each second beside the new ones. More would overrun a subscriber.
CATCH_UP_PER_S = 500
# A broker hangs up on a message that is over its limit. After so many times, that message is given up.
MAX_HANG_UPS = 5

log = logging.getLogger("edgenet")


class DurablePublisher:
    """It has connections of its own, so that a backlog never holds up gossip."""

    def __init__(
        self,
        node: str,
        path: Path,
        brokers: Sequence[BrokerAddress],
        login: Credentials | None,
        counts: Counter[str],
        expects_more: Callable[[], bool] = lambda: False,
    ) -> None:
        """While it `expects_more` messages soon, writes wait a moment for them, and go as a batch."""
        self._expects_more = expects_more
        self._node, self._path, self._counts = node, path, counts
        self._backlog = Backlog(counts)
        self._connections = [
            Connection(broker, [], lambda *_: None, partial(self._on_change, index), None, login)
            for index, broker in enumerate(brokers)
        ]
        self._lock = threading.RLock()
        self._wake, self._closing, self._closed = threading.Event(), threading.Event(), threading.Event()
        self._busy_since_ms, self._unflushed_since_ms = math.inf, math.inf
        # How many messages may be loaded from the spool now, and when that was last raised.
        self._allowance, self._allowed_ms = 0.0, now_ms()
        self._hang_ups = 0
        self._up: set[int] = set()
        self.problem = ""

    def start(self, threads: Threads) -> None:
        threads.spawn("spool", self._keep_spool, is_awaited=False)
        threads.spawn("spool watch", self._watch_disk, is_awaited=False)
        for connection in self._connections:
            connection.start()

    def publish(self, topic: str, payload: bytes, on_safe: Callable[[], None]) -> None:
        """Never blocks. `on_safe` is called, in order, once a broker or the disk has the message. It must not block."""
        with self._lock:
            self._backlog.add(Entry(topic, payload, now_ms(), on_safe))
            self._allowance += 1
            self._advance()
            if (self._backlog.has_more or not self._backlog.is_connected) and not self._expects_more():
                self._wake.set()

    def close(self) -> None:
        """What is still unacknowledged stays on disk for the next start."""
        self._closing.set()
        self._wake.set()
        self._closed.wait(2 * STALL_MS / 1000)
        with self._lock:
            self._backlog.disk_failed()
            self._advance()
        for connection in self._connections:
            connection.close()

    def _advance(self) -> None:
        for broker, entry in self._backlog.take_sendable():
            self._connections[broker].publish_acknowledged(
                entry.topic, entry.payload, partial(self._on_ack, broker, entry)
            )
        for on_safe in self._backlog.take_safe():
            on_safe()

    # The brokers

    def _on_ack(self, broker: int, entry: Entry) -> None:
        with self._lock:
            self._hang_ups = 0
            self._backlog.acknowledged(broker, entry)
            self._advance()

    def _on_change(self, broker: int) -> None:
        with self._lock:
            is_up, oldest = self._connections[broker].up, next(iter(self._backlog.ready), None)
            if broker in self._up and oldest and len(oldest.payload) > CHUNK_BYTES:
                self._hang_ups += 1
                if self._hang_ups >= MAX_HANG_UPS:
                    log.warning(
                        "%s: the broker takes no result of %d bytes. It is lost.", self._node, len(oldest.payload)
                    )
                    self._backlog.give_up(oldest)
                    self._hang_ups = 0
            self._up.add(broker) if is_up else self._up.discard(broker)
            self._backlog.set_connected(broker, is_up)
            self._advance()

    # The disk

    def _keep_spool(self) -> None:
        """Only this thread holds the database, so a forked child never closes it."""
        while not self._closed.is_set():
            self._busy_since_ms = now_ms()
            try:
                with contextlib.closing(spool.Spool(self._path)) as store:
                    self._serve(store)
                self._closed.set()
            except (OSError, sqlite3.Error) as error:
                self._busy_since_ms = math.inf
                self._on_sick_disk(f"cannot be written: {getattr(error, 'strerror', None) or error}")
                if type(error) is sqlite3.DatabaseError:  # Its subclasses are for a disk that is full, busy or away.
                    self._set_aside()
                if self._closing.wait(RETRY_MS / 1000):
                    self._closed.set()

    def _set_aside(self) -> None:
        with contextlib.suppress(OSError):
            aside = self._path.replace(self._path.with_suffix(".damaged"))
            log.warning("%s: the stored results are damaged, and have been moved to %s.", self._node, aside)

    def _serve(self, store: spool.Spool) -> None:
        with self._lock:
            self._backlog.spool_opened(store.last)
        is_first, is_last = True, False
        while not is_last:
            self._wake.clear()
            self._busy_since_ms, is_last = now_ms(), self._closing.is_set()
            try:
                self._write(store, is_forced=is_first or is_last)
            finally:  # A full disk can still be read.
                self._load(store)
            if now_ms() - self._unflushed_since_ms >= FLUSH_MS:
                self._unflushed_since_ms = math.inf
                store.flush()
            self._busy_since_ms, is_first = math.inf, False
            self._wake.wait(0 if is_last else ACK_MS / 1000)

    def _write(self, store: spool.Spool, is_forced: bool) -> None:
        backlog = self._backlog
        with self._lock:
            entries, removed = backlog.to_write(math.inf if is_forced else now_ms()), set(backlog.done_rows)
        rows, dropped = range(0), 0
        if entries or removed:
            rows, dropped = store.change([(one.topic, one.payload) for one in entries], removed)
        if entries:
            self._unflushed_since_ms = min(self._unflushed_since_ms, now_ms())
        with self._lock:
            backlog.written(entries, rows, removed)
            self._advance()
        self._counts["results_spooled"] += len(entries)
        self._counts["results_lost"] += dropped
        if dropped:
            self._complain(f"is full at {spool.MAX_BYTES >> 20} MiB, so the oldest results are lost")
        elif backlog.is_connected and (entries or not backlog.has_more):
            self.problem = ""

    def _load(self, store: spool.Spool) -> None:
        """Two reads at most, of which the second finds the end. New results wait to be written meanwhile."""
        backlog = self._backlog
        for _ in range(2):
            with self._lock:
                earned, self._allowed_ms = CATCH_UP_PER_S * (now_ms() - self._allowed_ms) / 1000, now_ms()
                self._allowance = min(self._allowance + earned, CATCH_UP_PER_S / 2)
                count = min(int(self._allowance), backlog.room) if backlog.is_connected else 0
            if not (count and backlog.has_more):
                return
            rows = store.after(backlog.cursor, count, MAX_MEMORY_BYTES // 4)
            with self._lock:
                self._allowance -= len(rows)
                backlog.loaded(rows)
                self._advance()

    def _watch_disk(self) -> None:
        while not self._closing.wait(STALL_MS / 4000):
            if now_ms() - self._busy_since_ms > STALL_MS:
                self._on_sick_disk("does not answer")

    def _on_sick_disk(self, why: str) -> None:
        with self._lock:
            self._backlog.disk_failed()
            self._advance()
        self._complain(f"{why}. Results wait in memory only")

    def _complain(self, text: str) -> None:
        before, self.problem = self.problem, f"The store for durable results, {self._path}, {text}."
        if self.problem != before:
            log.warning("%s: %s", self._node, self.problem)
