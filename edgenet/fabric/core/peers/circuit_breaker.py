"""Failures in a row open the breaker, for longer each time. One success closes it and clears its record."""

import math

MAX_FAILURES = 3
FIRST_OPEN_MS, LONGEST_OPEN_MS = 500.0, 8000.0


class CircuitBreaker:
    def __init__(self) -> None:
        self.worked()

    def worked(self) -> None:
        self._failures, self._open_ms, self._until_ms = 0, FIRST_OPEN_MS, -math.inf

    def failed(self, now_ms: float) -> None:
        self._failures += 1
        self.tried(now_ms)

    def tried(self, now_ms: float) -> None:
        """Notes a try. After its open period, a tripped breaker allows one try and then opens again."""
        if self.is_tripped and not self.is_open(now_ms):
            self._until_ms = now_ms + self._open_ms
            self._open_ms = min(LONGEST_OPEN_MS, 2 * self._open_ms)

    def is_open(self, now_ms: float) -> bool:
        return now_ms < self._until_ms

    @property
    def is_tripped(self) -> bool:
        return self._failures >= MAX_FAILURES
