"""Keeps the events that were sent while Home Assistant was away. It has no MQTT session, so brokers keep none."""

import math
import threading
from collections import deque

# After the node has reached a broker, Home Assistant may take this long to start, as it does after a power cut.
BOOT_MS = 600_000.0
MAX_BYTES = 16 << 20


class MissedEvents:
    """Home Assistant publishes `online` when it has subscribed, and its MQTT will publishes `offline`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._messages: deque[tuple[str, bytes]] = deque()
        self._bytes = self._connections = 0
        # Until this time, Home Assistant may not be listening. Infinite if it is known to be away.
        self._maybe_away_until_ms = -math.inf

    def sent(self, topic: str, payload: bytes, now_ms: float) -> None:
        with self._lock:
            if now_ms > self._maybe_away_until_ms:
                self._take()
                return
            self._messages.append((topic, payload))
            self._bytes += len(payload)
            while self._bytes > MAX_BYTES:  # Drop the oldest snapshot (not JSON), or else the oldest event.
                oldest = next((one for one in self._messages if not one[1].startswith(b"{")), self._messages[0])
                self._messages.remove(oldest)
                self._bytes -= len(oldest[1])

    def broker_reached(self, now_ms: float) -> None:
        """Keeps events for `BOOT_MS` from now, since a Home Assistant that stayed connected publishes no status."""
        with self._lock:
            # Events that were sent after the node's own start, with no outage before them, have most likely been heard.
            if now_ms > self._maybe_away_until_ms or (self._connections == 1 and self._maybe_away_until_ms < math.inf):
                self._take()
            self._maybe_away_until_ms = max(self._maybe_away_until_ms, now_ms + BOOT_MS)
            self._connections += 1

    def went_offline(self, is_retained: bool) -> None:
        with self._lock:
            if not is_retained:  # Home Assistant was connected until now, so it has heard the kept events.
                self._take()
            self._maybe_away_until_ms = math.inf

    def came_online(self, now_ms: float) -> list[tuple[str, bytes]]:
        """Returns the messages that Home Assistant has missed, oldest first."""
        with self._lock:
            was_away, self._maybe_away_until_ms = now_ms <= self._maybe_away_until_ms, -math.inf
            missed = self._take()
            return missed if was_away else []

    def _take(self) -> list[tuple[str, bytes]]:
        messages, self._bytes = list(self._messages), 0
        self._messages.clear()
        return messages
