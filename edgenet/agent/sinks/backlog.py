"""The books of `outputs.durable`: which messages a broker has, which the disk has, and which go out next. No I/O."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

# Unacknowledged messages on one connection; and those that are kept in memory for it while the disk is well.
WINDOW, MAX_READY = 64, 1000
MAX_MEMORY_BYTES = 16 << 20
# A message that no broker has acknowledged after so long is written to the disk.
ACK_MS = 50.0


@dataclass(eq=False, slots=True)
class Entry:
    topic: str
    payload: bytes
    came_ms: float = 0.0
    on_safe: Callable[[], None] | None = None
    # Its id in the spool, once it is there.
    row: int | None = None
    # A broker has acknowledged it, or it has been given up.
    is_done: bool = False


class Backlog:
    """Normally a message goes straight to the brokers, and never to the disk. Behind older ones, it goes through it."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        # The oldest messages that no broker has acknowledged.
        self.ready: dict[Entry, None] = {}
        self._ready_bytes = 0
        # For each broker that is connected, those that it has not been sent yet, and how many it has not acknowledged.
        self._unsent: dict[int, deque[Entry]] = {}
        self._unacked: Counter[int] = Counter()
        self._unwritten: dict[Entry, None] = {}
        self._held: deque[Entry] = deque()
        # The spool may hold messages after this row that are not ready yet.
        self.has_more, self.cursor = True, 0
        # The spool's rows that need no loading, and those among them that are to be removed.
        self._known_rows: set[int] = set()
        self.done_rows: set[int] = set()
        self._is_disk_sick = False

    def add(self, entry: Entry) -> None:
        self._held.append(entry)
        self._unwritten[entry] = None
        if self._is_disk_sick or (not self.has_more and self.room):
            self._make_ready(entry)
        else:
            self.has_more = True

    def _make_ready(self, entry: Entry) -> None:
        self.ready[entry] = None
        self._ready_bytes += len(entry.payload)
        most = min(MAX_READY, MAX_MEMORY_BYTES // max(1, len(entry.payload)))
        for unsent in self._unsent.values():
            unsent.append(entry)
            while len(unsent) > most and unsent[0].is_done:  # A slow broker must not hold up a quick one.
                unsent.popleft()
        while self._is_disk_sick and self._ready_bytes > MAX_MEMORY_BYTES:
            self.give_up(next(iter(self.ready)))

    @property
    def room(self) -> int:
        return max(0, MAX_READY - len(self.ready)) if self._ready_bytes < MAX_MEMORY_BYTES // 2 else 0

    def take_safe(self) -> Iterable[Callable[[], None]]:
        """Whom to tell that a message can no longer be lost, in order. With a sick disk, nobody is kept waiting."""
        while self._held and (self._is_disk_sick or self._held[0] not in self._unwritten):
            if on_safe := self._held.popleft().on_safe:
                yield on_safe

    # The brokers

    @property
    def is_connected(self) -> bool:
        return bool(self._unsent)

    def set_connected(self, broker: int, is_up: bool) -> None:
        self._unsent.pop(broker, None)
        self._unacked[broker] = 0
        if is_up:
            self._unsent[broker] = deque(self.ready)

    def take_sendable(self) -> Iterable[tuple[int, Entry]]:
        for broker, unsent in self._unsent.items():
            while unsent and self._unacked[broker] < WINDOW:
                self._unacked[broker] += 1
                yield broker, unsent.popleft()

    def acknowledged(self, broker: int, entry: Entry) -> None:
        self._unacked[broker] -= 1
        self._finish(entry)

    def give_up(self, entry: Entry) -> None:
        self._counts["results_lost"] += 1
        self._finish(entry)

    def _finish(self, entry: Entry) -> None:
        if not entry.is_done:
            entry.is_done = True
            del self.ready[entry]
            self._ready_bytes -= len(entry.payload)
            self._unwritten.pop(entry, None)
            if entry.row is not None:
                self.done_rows.add(entry.row)

    # The disk

    def spool_opened(self, last_row: int) -> None:
        """After a failure it may be another file, or have lost its end. New rows must not be taken for known ones."""
        self.has_more, self.cursor = True, min(self.cursor, last_row)
        self._known_rows = {row for row in self._known_rows if row <= last_row}
        self.done_rows &= self._known_rows
        for entry in self.ready:
            if entry.row is not None and entry.row > last_row:
                entry.row, self._unwritten[entry] = None, None

    def to_write(self, now_ms: float) -> list[Entry]:
        oldest = next(iter(self._unwritten), None)
        is_due = oldest and (self.has_more or not self.is_connected or now_ms - oldest.came_ms >= ACK_MS)
        return list(self._unwritten) if is_due else []

    def written(self, entries: Iterable[Entry], rows: Iterable[int], removed: set[int]) -> None:
        self.done_rows -= removed
        self._known_rows -= removed
        self._is_disk_sick = False
        for entry, row in zip(entries, rows, strict=True):
            entry.row = row
            self._unwritten.pop(entry, None)
            if entry.is_done or entry in self.ready:
                self._known_rows.add(row)
            if entry.is_done:
                self.done_rows.add(row)

    def loaded(self, rows: list[tuple[int, str, bytes]]) -> None:
        """The spool's next rows after the cursor."""
        for self.cursor, topic, payload in rows:
            if self.cursor not in self._known_rows:
                self._known_rows.add(self.cursor)
                self._make_ready(Entry(topic, payload, row=self.cursor))
        self.has_more = bool(rows) or any(entry not in self.ready for entry in self._unwritten)

    def disk_failed(self) -> None:
        """Until it works again, new messages wait in memory, and may overtake those on the disk."""
        self._is_disk_sick = True
        for entry in [entry for entry in self._unwritten if entry not in self.ready]:
            self._make_ready(entry)
