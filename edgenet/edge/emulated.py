"""One direction of an emulated connection to the broker: a rate, a delay and a chance of loss."""

import random

# Like a router's, the buffer is finite: a message that would wait longer than this is lost.
MAX_WAIT_MS = 30_000.0


class EmulatedLink:
    def __init__(self, mbit: float, delay_ms: float, loss: float, chance: random.Random) -> None:
        self._ms_per_byte = 8e-3 / mbit if mbit else 0.0
        self._delay_ms = delay_ms
        self._loss = loss
        self._chance = chance
        self._bulk_free_ms = self._small_free_ms = float("-inf")

    def arrival_ms(self, size: int, bulk: bool, now_ms: float) -> float | None:
        """When a message sent now comes out at the far end, or None if it is lost.

        Small messages have a connection of their own, so they overtake the tensors but use up the same capacity.
        """
        start_ms = max(now_ms, self._bulk_free_ms if bulk else self._small_free_ms)
        if start_ms - now_ms > MAX_WAIT_MS:
            return None
        busy_ms = size * self._ms_per_byte
        self._bulk_free_ms = max(now_ms, self._bulk_free_ms) + busy_ms
        if not bulk:
            self._small_free_ms = start_ms + busy_ms
        return None if self._chance.random() < self._loss else start_ms + busy_ms + self._delay_ms
