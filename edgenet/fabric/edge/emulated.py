"""Applies `[emulate]` to a board and to its link to the broker. The simulator and real agents share this module."""

import math
import random

from edgenet.fabric.topology.schema import Change, Emulate

# Like a router's, the buffer is finite: a message that would wait longer than this is lost.
MAX_WAIT_MS = 30_000.0
MS_PER_BYTE_AT_1_MBIT = 8e-3


class Emulation:
    """A node's `[emulate]` keys, with the changes that have happened so far."""

    def __init__(self, keys: Emulate, chance: random.Random) -> None:
        self.keys, self.chance = keys, chance
        self.has_link = any(one.has_link for one in (keys, *keys.changes))

    def apply(self, change: Change) -> None:
        self.keys = self.keys.after(change)

    def stretch(self) -> float:
        """The factor by which the next piece of work is slowed down. Jitter is log-normal, with a mean of 1."""
        slowdown, jitter = self.keys.slowdown or 1.0, self.keys.stage_jitter
        if not jitter:
            return slowdown
        variance = math.log1p(jitter * jitter)
        return slowdown * self.chance.lognormvariate(-variance / 2, math.sqrt(variance))


def airtime_ms(keys: Emulate, size: int) -> float:
    return size * MS_PER_BYTE_AT_1_MBIT / keys.link_mbit if keys.link_mbit else 0.0


class EmulatedLink:
    """One direction of the connection."""

    def __init__(self, emulation: Emulation) -> None:
        self._emulation = emulation
        self._bulk_free_ms = self._small_free_ms = -math.inf
        # The arrival times of the last small message and of the last bulk message.
        self._arrived_ms = [-math.inf, -math.inf]

    def arrival_ms(self, size: int, bulk: bool, now_ms: float) -> float | None:
        """When a message sent now comes out at the far end, or None if it is lost.

        Small messages have a connection of their own, so they overtake the tensors but use up the same capacity.
        As in TCP, no message overtakes another of its own connection, whatever their delays.
        """
        keys, chance = self._emulation.keys, self._emulation.chance
        start_ms = max(now_ms, self._bulk_free_ms if bulk else self._small_free_ms)
        if start_ms - now_ms > MAX_WAIT_MS:
            return None
        busy_ms = airtime_ms(keys, size)
        self._bulk_free_ms = max(now_ms, self._bulk_free_ms) + busy_ms
        if not bulk:
            self._small_free_ms = start_ms + busy_ms
        if keys.loss and chance.random() < keys.loss:
            return None
        delay_ms = (keys.link_delay_ms or 0.0) + (chance.uniform(0, keys.link_jitter_ms) if keys.link_jitter_ms else 0)
        arrival_ms = self._arrived_ms[bulk] = max(self._arrived_ms[bulk], start_ms + busy_ms + delay_ms)
        return arrival_ms
