"""The packets of a live video that wait for its decoder, and which of them to drop when the decoder falls behind."""

import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

from edgenet.clock import now_ms

MAX_LAG_MS = 150.0
# The longest pause after which the decoder may still catch up. This bounds the queue's memory.
MAX_PAUSE_MS = 2000.0


class PacketQueue:
    """Decoding a packet needs all packets since the last key frame, so the queue drops only up to a key frame.

    A decoder that is late because of one slow packet, usually a key frame, catches up on the quick ones after it. So
    the queue allows MAX_LAG_MS on top of the decoder's longest pause, unless a newer key frame is already waiting.
    """

    def __init__(self) -> None:
        # Each packet with its time of arrival.
        self._packets: deque[tuple[Any, float]] = deque()
        self._changed = threading.Condition()
        self._is_closed = self._needs_key = False
        # When the decoder took the packet that it is working on.
        self._taken_ms: float | None = None
        # The longest time that one packet has taken since the decoder was last up to date.
        self._pause_ms = 0.0

    def add(self, packet: Any) -> int:
        """Returns how many packets were dropped."""
        with self._changed:
            if self._needs_key and not packet.is_keyframe:
                return 1
            self._packets.append((packet, now_ms()))
            dropped = self._count_to_drop()
            for _ in range(dropped):
                self._packets.popleft()
            if dropped:
                self._pause_ms = 0.0
            self._needs_key = not self._packets
            self._changed.notify()
            return dropped

    def _count_to_drop(self) -> int:
        lag_ms = now_ms() - self._packets[0][1]
        if lag_ms <= MAX_LAG_MS:
            return 0
        if newest_key := max((at for at, (one, _) in enumerate(self._packets) if one.is_keyframe), default=0):
            return newest_key
        self._note_pause()
        return len(self._packets) if lag_ms > MAX_LAG_MS + min(self._pause_ms, MAX_PAUSE_MS) else 0

    def _note_pause(self) -> None:
        if self._taken_ms is not None:
            self._pause_ms = max(self._pause_ms, now_ms() - self._taken_ms)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        """Yields packets to the decoder. The time between two requests counts as the time of one decode."""
        while True:
            with self._changed:
                self._note_pause()
                if not self._packets:
                    self._taken_ms, self._pause_ms = None, 0.0
                self._changed.wait_for(lambda: self._packets or self._is_closed)
                if not self._packets:
                    return
                first, self._taken_ms = self._packets.popleft(), now_ms()
            yield first
