"""Failures in a row put a node on the bench, for longer each time. One success clears its record."""

import math

STRIKES = 3
FIRST_BENCH_MS, LONGEST_BENCH_MS = 500.0, 8000.0


class CircuitBreaker:
    def __init__(self) -> None:
        self.worked()

    def worked(self) -> None:
        self._strikes, self._bench_ms, self._until_ms = 0, FIRST_BENCH_MS, -math.inf

    def failed(self, now_ms: float) -> None:
        self._strikes += 1
        self.tried(now_ms)

    def tried(self, now_ms: float) -> None:
        """Off the bench, it gets one try before it goes back there."""
        if self._strikes >= STRIKES and not self.is_open(now_ms):
            self._until_ms = now_ms + self._bench_ms
            self._bench_ms = min(LONGEST_BENCH_MS, 2 * self._bench_ms)

    def is_open(self, now_ms: float) -> bool:
        return now_ms < self._until_ms

    @property
    def is_tripped(self) -> bool:
        return self._strikes >= STRIKES
