"""Finds the quickest routes through a profile's network. The quickest route depends on the size of the data."""

import itertools
import math
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgenet.errors import InputError
from edgenet.research.plan.profile import Profile

# The limit on the number of blocks multiplied by the number of hops between nodes.
MAX_STEPS = 50_000_000

Floats = NDArray[np.float64]


class Route(NamedTuple):
    ms: float
    # The nodes along the route, including both ends.
    nodes: tuple[int, ...]


class _Way(NamedTuple):
    head: int
    tail: int
    delay_ms: float
    ms_per_byte: float
    # The node between `tail` and `head` that forwards chunks as they arrive, if there is one.
    relay: tuple[int, ...] = ()


class Routes:
    """A node's number is its index in `names`."""

    def __init__(self, profile: Profile) -> None:
        self.names = profile.nodes
        self.number = {name: number for number, name in enumerate(self.names)}
        links = [
            _Way(self.number[head], self.number[tail], link.delay_ms, 8e-3 / link.mbit)
            for link in profile.links
            for head, tail in ((link.a, link.b), (link.b, link.a))
        ]
        self.ms_per_byte = {(way.tail, way.head): way.ms_per_byte for way in links}
        hubs = {self.number[name] for name in set(self.names) - set(profile.hosts)} if profile.chunk_bytes else set()
        spokes = {hub: [way for way in links if way.tail == hub] for hub in hubs}
        count = len(links) + sum(len(own) ** 2 for own in spokes.values())
        if count * len(profile.blocks) > MAX_STEPS:
            raise InputError(f"Blocks times ways between nodes come to over {MAX_STEPS:,}. Merge blocks or drop links.")
        through = [
            _in_pieces(one, other, profile.chunk_bytes or 0)
            for own in spokes.values()
            for one, other in itertools.permutations(own, 2)
        ]
        self._ways = sorted([*links, *through, *(_Way(node, node, 0, 0) for node in self.number.values())])
        heads, tails, self._delay_ms, self._ms_per_byte = (
            np.array(one) for one in list(zip(*self._ways, strict=True))[:4]
        )
        self._tails, self._starts = tails, np.searchsorted(heads, range(len(self.names) + 1))
        self._known: dict[tuple[int, int, float], Route] = {}

    def only(self, node: int) -> Floats:
        ready_ms = np.full(len(self.names), math.inf)
        ready_ms[node] = 0
        return ready_ms

    def spread(self, ready_ms: Floats, size: float, weight: float = 1.0, to: int | None = None) -> Floats:
        """Returns each node's earliest arrival time, given its `ready_ms`. With `to`, only that node's is final."""
        costs, starts = weight * (self._delay_ms + size * self._ms_per_byte), self._starts[:-1]
        while True:
            sooner_ms: Floats = np.minimum.reduceat(ready_ms[self._tails] + costs, starts)
            if not np.count_nonzero(sooner_ms < (ready_ms if to is None else np.minimum(ready_ms, ready_ms[to]))):
                return sooner_ms
            ready_ms = sooner_ms

    def traced(self, ready_ms: Floats, arrival_ms: Floats, size: float, weight: float, to: int) -> tuple[int, ...]:
        """Returns the route by which `spread` reached `to`. Among equally quick routes, takes the fewest hops."""
        onward: dict[int, tuple[int, ...]] = {to: (to,)}
        pending = deque([to])
        while arrival_ms[node := pending.popleft()] != ready_ms[node]:
            own = slice(self._starts[node], self._starts[node + 1])
            costs = weight * (self._delay_ms[own] + size * self._ms_per_byte[own])
            for place in np.flatnonzero(arrival_ms[self._tails[own]] + costs <= arrival_ms[node]):
                if (way := self._ways[own.start + place]).tail not in onward:
                    onward[way.tail] = (way.tail, *way.relay, *onward[node])
                    pending.append(way.tail)
        return onward[node]

    def between(self, start: int, end: int, size: float) -> Route:
        """Returns the quickest route. `start` and `end` must be connected."""
        if (start, end, size) not in self._known:
            arrival_ms = self.spread(ready_ms := self.only(start), size, to=end)
            self._known[start, end, size] = Route(
                float(arrival_ms[end]), self.traced(ready_ms, arrival_ms, size, 1, end)
            )
        return self._known[start, end, size]


def _in_pieces(one: _Way, other: _Way, chunk_bytes: float) -> _Way:
    """Joins two links through a relay. The slower link sets the rate, and the quicker adds the time of one chunk."""
    quick, slow = sorted((one.ms_per_byte, other.ms_per_byte))
    return _Way(one.head, other.head, one.delay_ms + other.delay_ms + chunk_bytes * quick, slow, (one.tail,))
