"""The sending end of an interface edge: cuts messages into chunks, and sends only what it has credit for."""

import math
from collections import deque

from edgenet.fabric.wire.messages import Chunk, Credit

# With its header, under the smallest packet limit of a common broker (128 KB).
CHUNK_BYTES = 120_000
# Credit protects the receiver. This protects a slow link: no message starts while more than this is unconfirmed.
UNCONFIRMED_BYTES = 256 << 10
PROBE_GAP_MS = 50.0
IDLE_PROBE_GAP_MS = 1000.0


class EdgeWriter:
    def __init__(self, stream: str) -> None:
        self.stream = stream
        self._sent = 0
        self._seen = 0
        self._limit = 0
        self._unconfirmed: deque[tuple[int, int]] = deque()
        self._wanted = 0
        self._probed_ms = -math.inf
        # When the oldest probe that still has no answer went out.
        self.asked_ms = math.inf

    @property
    def open(self) -> bool:
        """Whether the receiver has ever answered on this stream."""
        return self._limit > 0

    @property
    def unconfirmed(self) -> list[int]:
        """The tag of each message that the receiver had not seen when it last reported."""
        return [tag for _, tag in self._unconfirmed]

    def has_room(self, size: int) -> bool:
        """A refusal is remembered, so that the next probe asks for the credit."""
        room = self._sent + size <= self._limit and self._sent - self._seen <= UNCONFIRMED_BYTES
        if not room:
            self._wanted = max(self._wanted, size)
        return room

    def write(self, message: bytes, tag: int = 0) -> list[Chunk]:
        """The chunks to publish in order; none if there is no room, and then the message is not kept."""
        start, size = self._sent, len(message)
        if not self.has_room(size):
            return []
        self._sent += size
        self._wanted = 0
        self._unconfirmed.append((self._sent, tag))
        return [
            Chunk(stream=self.stream, offset=start + at, start=start, size=size, data=message[at : at + CHUNK_BYTES])
            for at in range(0, size, CHUNK_BYTES)
        ]

    def on_credit(self, credit: Credit) -> bool:
        """False for credit that is stale or meant for another stream."""
        if credit.stream != self.stream or not self._seen <= credit.seen <= self._sent:
            return False
        self._seen = credit.seen
        self._limit = credit.limit
        self.asked_ms = math.inf
        while self._unconfirmed and self._unconfirmed[0][0] <= self._seen:
            self._unconfirmed.popleft()
        return True

    def probe(self, now_ms: float) -> Chunk | None:
        """States the offset, often while the two ends may be out of step. It must travel behind the chunks."""
        in_step = self.open and self._seen == self._sent and not self._wanted and self.asked_ms == math.inf
        if now_ms - self._probed_ms < (IDLE_PROBE_GAP_MS if in_step else PROBE_GAP_MS):
            return None
        self._probed_ms, self.asked_ms = now_ms, min(self.asked_ms, now_ms)
        wanted, self._wanted = self._wanted, 0
        return Chunk(stream=self.stream, offset=self._sent, start=self._sent, size=wanted)
