"""The clock that never jumps, and a thread that does things at set times on it."""

import heapq
import itertools
import threading
import time
from collections.abc import Callable


def now_ms() -> float:
    return time.monotonic() * 1000


class Alarms:
    """Calls set for the same time run in the order in which they were set."""

    def __init__(self) -> None:
        self._due: list[tuple[float, int, Callable[[], None], str]] = []
        self._order = itertools.count()
        self._changed = threading.Condition()
        self._stopped = False

    def add(self, at_ms: float, call: Callable[[], None], key: str = "") -> None:
        """A call with a `key` replaces the one that has the same."""
        with self._changed:
            if key:
                self._due = sorted(alarm for alarm in self._due if alarm[3] != key)
            heapq.heappush(self._due, (at_ms, next(self._order), call, key))
            self._changed.notify()

    def run(self) -> None:
        while call := self._next():
            call()

    def _next(self) -> Callable[[], None] | None:
        with self._changed:
            while not self._stopped:
                wait_s = (self._due[0][0] - now_ms()) / 1000 if self._due else None
                if wait_s is not None and wait_s <= 0:
                    return heapq.heappop(self._due)[2]
                self._changed.wait(wait_s)
        return None

    def stop(self, flush: bool = False) -> None:
        """With `flush`, whatever is still due is done at once."""
        with self._changed:
            self._stopped = True
            due = sorted(self._due) if flush else []
            self._changed.notify()
        for _, _, call, _ in due:
            call()
