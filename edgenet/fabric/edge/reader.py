"""The receiving ends of all of a node's interface edges: reassembly, order, duplicates, and one shared buffer."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from edgenet.fabric.edge.writer import UNCONFIRMED_BYTES
from edgenet.fabric.wire.messages import Chunk, Credit

# So many messages arrived or consumed make a credit worth sending before the next periodic one.
NEWS_PER_CREDIT = 8
MAX_PARTS = 20_000


@dataclass
class _Inbound:
    stream: str = ""
    seen: int = 0
    limit: int = 0
    wanted: int = 0
    # Bytes of whole messages that were read and not yet released.
    held: int = 0
    parts: list[bytes] = field(default_factory=list)
    parts_bytes: int = 0
    parts_span: tuple[int, int] = (0, 0)
    news: int = 0
    reported: int = 0
    is_heard: bool = False

    def clear_parts(self) -> None:
        self.parts, self.parts_bytes = [], 0

    @property
    def claim(self) -> int:
        """The most of the buffer that this edge can come to fill with no further grant."""
        return self.held + self.parts_bytes + max(0, self.limit - self.seen)


class EdgeReaders:
    """Half the buffer is split evenly among the senders. The other half is lent to those with larger messages.

    A sender may have several edges open at once, each on a lane of its own. They divide that sender's share.
    """

    def __init__(self, senders: Collection[str], buffer_bytes: int, counts: Counter[str]) -> None:
        self._senders = frozenset(senders)
        # By sender, and then by lane.
        self._edges: defaultdict[str, defaultdict[str, _Inbound]] = defaultdict(lambda: defaultdict(_Inbound))
        self.max_message_bytes = buffer_bytes // 2
        self._share = self.max_message_bytes // max(1, len(senders))
        self._borrowers: set[str] = set()
        self._counts = counts

    def __contains__(self, sender: str) -> bool:
        return sender in self._senders

    def __len__(self) -> int:
        return len(self._edges)

    @property
    def claimed_bytes(self) -> int:
        return sum(map(self._claim, self._edges))

    def _claim(self, sender: str) -> int:
        return sum(edge.claim for edge in self._edges[sender].values())

    def is_open(self, sender: str, lane: str) -> bool:
        return lane in self._edges.get(sender, ())

    def read(self, sender: str, chunk: Chunk, lane: str = "") -> bytes | None:
        """The message that this chunk completes. Its bytes count against the sender until `release`."""
        edge = self._edges[sender][lane]
        edge.is_heard = True
        if not chunk.data:
            self._on_probe(edge, chunk)
            return None
        end = chunk.offset + len(chunk.data)
        if chunk.stream != edge.stream or chunk.offset < edge.seen:
            self._counts["stale_chunk"] += 1
            return None
        if chunk.start + chunk.size > edge.limit or not chunk.start <= chunk.offset < end <= chunk.start + chunk.size:
            self._counts["no_credit"] += 1
            return None
        if chunk.offset > edge.seen or (edge.parts and edge.parts_span != (chunk.start, chunk.size)):
            self._lose(edge)
        edge.seen = end
        if not edge.parts and chunk.offset != chunk.start:
            return None
        # A piece costs memory beyond its bytes, so a message must not come in crumbs.
        if len(edge.parts) > MAX_PARTS:
            self._lose(edge)
            return None
        edge.parts.append(chunk.data)
        edge.parts_bytes += len(chunk.data)
        edge.parts_span = (chunk.start, chunk.size)
        if end < chunk.start + chunk.size:
            return None
        message = b"".join(edge.parts)
        edge.clear_parts()
        edge.held += len(message)
        edge.wanted = 0
        edge.news += 1
        return message

    def _on_probe(self, edge: _Inbound, probe: Chunk) -> None:
        if probe.stream != edge.stream:
            self._restart(edge, probe.stream, probe.offset)
        elif probe.offset > edge.seen:
            self._lose(edge)
            edge.seen = probe.offset
        edge.wanted = probe.size
        edge.news = NEWS_PER_CREDIT

    def _lose(self, edge: _Inbound) -> None:
        edge.clear_parts()
        self._counts["lost_on_edge"] += 1

    def _restart(self, edge: _Inbound, stream: str, offset: int) -> None:
        edge.stream, edge.wanted = stream, 0
        edge.seen = edge.limit = edge.reported = offset
        edge.clear_parts()

    def release(self, sender: str, size: int, lane: str = "") -> None:
        edge = self._edges[sender][lane]
        edge.held -= size
        edge.news += 1

    def close(self, sender: str | None, lane: str | None = None) -> None:
        """Takes back the grants of a sender or a lane that is gone; None means all. The next probe starts afresh."""
        for one in self._edges.keys() if sender is None else self._edges.keys() & {sender}:
            for name, edge in self._edges[one].items():
                if lane in (None, name):
                    self._restart(edge, "", 0)

    def close_idle(self) -> None:
        """The edges that have carried nothing, not even a probe, since the last call."""
        for sender, lanes in list(self._edges.items()):
            for lane, edge in list(lanes.items()):
                if not edge.is_heard:
                    self._restart(edge, "", 0)
                    if not edge.held:
                        del lanes[lane]
                edge.is_heard = False
            if not lanes:
                del self._edges[sender]
                self._borrowers.discard(sender)

    def credit_is_due(self, sender: str, lane: str = "") -> bool:
        lanes = self._edges[sender]
        edge = lanes[lane]
        is_behind = edge.seen - edge.reported >= min(UNCONFIRMED_BYTES, self._share // len(lanes)) // 4
        return edge.news >= NEWS_PER_CREDIT or is_behind or edge.wanted > 0

    def credit(self, sender: str, queued: tuple[int, ...] = (), name: str = "work", lane: str = "") -> Credit | None:
        """Grants what the buffer allows, on the edge of that name. None until the sender has opened a stream."""
        lanes = self._edges[sender]
        edge = lanes[lane]
        if not edge.stream:
            return None
        used, other_lanes = edge.held + edge.parts_bytes, self._claim(sender) - edge.claim
        fair, unborrowed = self._share // len(lanes) - used, self._share - other_lanes - used
        # The older lanes keep their grants, so a new lane must borrow. It borrows little unless it asks.
        room = min(fair, max(unborrowed, fair // 4))
        if max(room, edge.wanted) > unborrowed:
            most = unborrowed + self._lendable(sender)
            self._borrowers.add(sender)
        else:
            most = unborrowed
        room = min(most, room if edge.wanted > most else max(room, edge.wanted))
        edge.limit = max(edge.limit, edge.seen + room)
        if edge.limit - edge.seen >= edge.wanted:
            edge.wanted = 0
        edge.news, edge.reported = 0, edge.seen
        return Credit(edge=name, stream=edge.stream, seen=edge.seen, limit=edge.limit, queued=queued)

    def _lendable(self, to: str) -> int:
        self._borrowers = {name for name in self._borrowers if self._claim(name) > self._share}
        return self.max_message_bytes - sum(self._claim(name) - self._share for name in self._borrowers - {to})
