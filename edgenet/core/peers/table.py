"""What this node knows of the others: who is alive, on which broker, how loaded, and how far away."""

import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from edgenet.core.peers.circuit_breaker import CircuitBreaker
from edgenet.core.peers.following import Following
from edgenet.core.scheduling.thesis import Candidate
from edgenet.edge.writer import EdgeWriter
from edgenet.topology.fleet import Topology
from edgenet.wire.messages import State

LINK_WINDOW_MS = 5000.0  # The thesis's moving average.
# Where pings are rare, one that met a pause must not stand alone.
LEAST_TRIPS = 3
MIN_SILENCE_MS = 1000.0
SILENT_PERIODS = 3.5
REFILL_MS = 100.0
# How often a node in a large fleet looks at whom it follows, in silences; and the backlog at which it tries another.
REVIEW_SILENCES = 2
BUSY_MS = 100.0


def silence_ms(gossip_ms: float) -> float:
    """After which a node is taken for gone."""
    return max(MIN_SILENCE_MS, SILENT_PERIODS * gossip_ms)


@dataclass(eq=False)
class Peer:
    name: str
    state: State
    writer: EdgeWriter
    queued: tuple[int, ...] = ()
    heard_ms: dict[int, float] = field(default_factory=dict)
    round_trips: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=16))
    # Of pings with no padding, which only a dispatcher sends.
    bare_trips: deque[float] = field(default_factory=lambda: deque(maxlen=8))
    pinged_ms: float = float("-inf")
    # Its link looks too slow to be used, and so is worth timing again soon.
    is_doubted: bool = False
    # One way, for a small message and for each further byte.
    latency_ms: float = 0.0
    ms_per_byte: float = 0.0
    # When it will have worked off what it has, and when its link will be free.
    busy_until_ms: float = float("-inf")
    link_free_ms: float = float("-inf")
    # By how much its reports have lately exceeded that: the work that others keep giving it.
    foreign_ms: float = 0.0
    reported_ms: float = float("-inf")
    breaker: CircuitBreaker = field(default_factory=CircuitBreaker)
    sent_tokens: int = 0
    sent_bytes: int = 0
    # Why it gets no work that could go elsewhere, as the rest of a sentence.
    fault: str = ""
    # How many brokers have been given up on, because nothing sent through them was answered; and when the last.
    detours: int = 0
    detoured_ms: float = float("-inf")
    # When each token that was sent there arrives, and the work that it brings.
    _on_the_way: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=256))

    @property
    def broker(self) -> int:
        """The first in file order on which it was lately heard. Keeping to one keeps an edge in order."""
        return sorted(self.heard_ms)[self.detours % len(self.heard_ms)] if self.detours else min(self.heard_ms)

    def fault_at(self, now_ms: float) -> str:
        if self.state.draining:
            return "is about to stop"
        if self.state.ailing:
            return "reports that its stages fail or hang"
        if now_ms - self.writer.asked_ms > MIN_SILENCE_MS:
            return "does not answer on its work topic: the link to it is too slow or down, or an ACL denies it"
        return "keeps losing or failing tokens" if self.breaker.is_open(now_ms) else ""

    @property
    def link_ms(self) -> float:
        return sum(ms for _, ms in self.round_trips) / max(1, len(self.round_trips))

    @property
    def is_well_timed(self) -> bool:
        return len(self.round_trips) >= LEAST_TRIPS and not self.is_doubted

    @property
    def compute_ms(self) -> float:
        timed = [ms for ms in self.state.stage_ms if ms]
        return sum(timed) / max(1, len(timed))

    def timed_link(self, round_trip_ms: float, size: int, now_ms: float) -> None:
        if not size:
            self.bare_trips.append(round_trip_ms)
            self.latency_ms = min(self.bare_trips) / 2
            return
        self.round_trips.append((now_ms, round_trip_ms))
        self.is_doubted = False
        while len(self.round_trips) > LEAST_TRIPS and self.round_trips[0][0] < now_ms - LINK_WINDOW_MS:
            self.round_trips.popleft()
        # The quickest of each kind, because waiting only ever adds to a round trip.
        self.ms_per_byte = max(0.0, min(ms for _, ms in self.round_trips) - 2 * self.latency_ms) / size

    def expect(self, arrival_ms: float, work_ms: float) -> None:
        self._on_the_way.append((arrival_ms, work_ms))
        self.busy_until_ms = max(self.busy_until_ms, arrival_ms) + work_ms

    def all_arrived(self, now_ms: float) -> None:
        self.link_free_ms = min(self.link_free_ms, now_ms)
        while self._on_the_way and self._on_the_way[-1][0] > now_ms:
            self._on_the_way.pop()

    def backlog_ms(self, now_ms: float) -> float:
        """What it had is being worked off, while others fill it again as they have lately."""
        return max(0.0, self.busy_until_ms - now_ms) + max(0.0, self.foreign_ms) * min(
            1.0, (now_ms - self.reported_ms) / REFILL_MS
        )

    def reported(self, backlog_ms: float | None, now_ms: float) -> None:
        """Its report cannot count the tokens that had not reached it when it was made."""
        if backlog_ms is None:
            return
        made_ms = now_ms - self.latency_ms
        while self._on_the_way and self._on_the_way[0][0] <= made_ms:
            self._on_the_way.popleft()
        coming_ms = sum(work_ms for _, work_ms in self._on_the_way)
        expected_ms = max(0.0, self.busy_until_ms - coming_ms - made_ms)
        self.foreign_ms += 0.5 * (min(backlog_ms, backlog_ms - expected_ms) - self.foreign_ms)
        self.busy_until_ms, self.reported_ms = made_ms + backlog_ms, made_ms
        for arrival_ms, work_ms in self._on_the_way:
            self.busy_until_ms = max(self.busy_until_ms, arrival_ms) + work_ms

    def candidate(self, stage: int, must_leave: bool) -> Candidate:
        # Count our own sends now: the peer's next report is up to a gossip period away.
        on_the_way = self.writer.unconfirmed
        starved = must_leave and not any(self.queued[stage : stage + 1]) and stage not in on_the_way
        return Candidate(self.name, sum(self.queued) + len(on_the_way), self.compute_ms, self.link_ms, starved)


class PeerTable:
    """Holds live peers only: a reading that expires takes its peer with it."""

    def __init__(
        self, topology: Topology, node: str, boot: str, model: str, chance: random.Random, now_ms: float
    ) -> None:
        self._node, self._boot, self._model = node, boot, model
        self._live: dict[str, Peer] = {}
        self._hops: dict[int, list[Peer]] = {}
        self._streams = 0
        self._reviewed_ms = now_ms
        self.following = Following(topology, node, chance, now_ms)
        self.tune(topology)

    def tune(self, topology: Topology) -> None:
        self._topology = topology
        self.receivers = frozenset(() if topology.policy.scheduler == "local" else self.following.names)
        self._hops.clear()

    def __iter__(self) -> Iterator[Peer]:
        return iter(list(self._live.values()))

    def get(self, name: str) -> Peer | None:
        return self._live.get(name)

    def listens_to(self, name: str) -> bool:
        return not self._topology.is_large or name in self.following.names

    def add(self, name: str, state: State) -> Peer:
        self._streams += 1
        self._live[name] = Peer(name, state, EdgeWriter(f"{self._boot}.{self._streams}.{self._model}"))
        self._hops.clear()
        return self._live[name]

    def remove(self, peer: Peer) -> None:
        del self._live[peer.name]
        self._hops.clear()

    def silent(self, now_ms: float) -> list[Peer]:
        """Forgets the brokers on which a peer has gone quiet, and returns the peers that are left with none."""
        for peer in self._live.values():
            since_ms = now_ms - silence_ms(peer.state.gossip_ms)
            peer.heard_ms = {broker: at_ms for broker, at_ms in peer.heard_ms.items() if at_ms >= since_ms}
        return [peer for peer in self._live.values() if not peer.heard_ms]

    def judge(self, peer: Peer, now_ms: float) -> bool:
        """True if its fault has changed."""
        if now_ms - max(peer.writer.asked_ms, peer.detoured_ms) > MIN_SILENCE_MS / 2:
            peer.detours, peer.detoured_ms = peer.detours + 1, now_ms
        before, peer.fault = peer.fault, peer.fault_at(now_ms)
        if peer.fault != before:
            self._hops.clear()
        return peer.fault != before

    def review(self, now_ms: float) -> bool:
        """In a large fleet, swaps the silent and the busiest for others. True if those that it follows have changed."""
        period_ms = silence_ms(self._topology.policy.gossip_ms)
        if not self._topology.is_large or now_ms - self._reviewed_ms < REVIEW_SILENCES * period_ms:
            return False
        self._reviewed_ms = now_ms
        fit = {peer.name: peer.state.backlog_ms for peer in self if not peer.fault and peer.state.model == self._model}
        spare = max((name for name in fit if fit[name] > BUSY_MS), key=fit.__getitem__, default=None)
        if not self.following.review(fit.__contains__, spare, now_ms - period_ms, now_ms):
            return False
        self._live = {name: peer for name, peer in self._live.items() if self.listens_to(name)}
        self.tune(self._topology)
        return True

    def hops(self, stage: int) -> list[Peer]:
        """The live peers that a token for this stage may go to. One with a fault is a last resort."""
        if stage not in self._hops:
            able = {peer.name: peer for peer in self if self.uses(peer) and stage in peer.state.stages}
            names = {name for name, peer in able.items() if not peer.fault}
            if not names and stage not in self._topology.stages(self._node):
                names = {name for name, peer in able.items() if not peer.state.draining}
            hops = self._topology.next_hops(self._node, names.__contains__, self.following.names)
            self._hops[stage] = [able[name] for name in hops]
        return self._hops[stage]

    def uses(self, peer: Peer) -> bool:
        return peer.name in self.receivers and peer.state.model == self._model

    def longest_wait_ms(self) -> float:
        """What one stage could take at the back of the longest queue."""
        waits = (one.state.backlog_ms + (one.state.output_queue + 1) * one.compute_ms + one.link_ms for one in self)
        return max(waits, default=0.0)

    def hops_ms(self, size: float) -> dict[str, float]:
        """How long a token would take to each peer, with nothing ahead of it."""
        timed = [peer for peer in self if self.uses(peer) and peer.round_trips][:64]
        return {peer.name: round(peer.latency_ms + size * peer.ms_per_byte, 3) for peer in timed}

    def missing(self) -> list[str]:
        """The nodes that this one may pass work to, and cannot yet."""
        ready = {peer.name for peer in self._live.values() if peer.writer.open or not self.uses(peer)}
        return sorted(self.receivers - ready)
