"""Decides which actor fires next on each thread, for the runtime and for the estimator with its fake clock."""

import math
from collections import defaultdict
from collections.abc import Callable

import networkx as nx

from edgenet.research.dataflow.fifo import Fifo
from edgenet.research.dataflow.firing import Firing, Running
from edgenet.research.dataflow.wiring import Channel, Wiring


class Schedule:
    """Tracks the actors that are ready to fire. An iteration exists once every source has given its tokens for it.

    Initial tokens would let some actors run ahead, into iterations that never exist if a source ends. Those actors
    wait.
    """

    def __init__(
        self,
        wiring: Wiring,
        count: int | None,
        on_ready: Callable[[object], None],
        group_of: Callable[[Running], object],
    ) -> None:
        """`on_ready` is called with the group each time that an actor of the group becomes ready."""
        self._on_ready, self._limit = on_ready, math.inf if count is None else count
        self.fifos = {channel: Fifo(channel) for channel in wiring.channels}
        controls: dict[str, list[Channel]] = defaultdict(list)
        for channel in wiring.controls:
            controls[channel.source.actor].append(channel)
            controls[channel.sink.actor].append(channel)
        self.actors = {name: Running(name, wiring, self.fifos, controls[name]) for name in wiring.graph.actors}
        self.group_of = {actor: group_of(actor) for actor in self.actors.values()}
        self.ready: dict[object, dict[Running, None]] = {group: {} for group in self.group_of.values()}
        sources, waits = {name for name in self.actors if not wiring.inputs[name]}, wiring.waits()
        self._sources = [self.actors[name] for name in sources]
        # The sources and the actors that they wait for. These must be able to fire before their iteration exists.
        early = sources.union(*(nx.ancestors(waits, name) for name in sources if name in waits))
        self._early = {self.actors[name] for name in early}
        # How many iterations exist, and the actors and the outputs that wait for a later iteration.
        self._given = 0 if sources else math.inf
        self._ahead: dict[Running, None] = {}
        self._held: list[tuple[Running, Firing]] = []

    def _may_fire(self, actor: Running) -> bool:
        if actor.started >= self._limit or not actor.is_ready():
            return False
        if is_ahead := actor.started >= self._given and actor not in self._early:
            self._ahead[actor] = None
        return not is_ahead

    def offer(self, actor: Running) -> None:
        """Marks the actor as ready if it may fire. It stays ready, as no other actor takes its tokens or its room."""
        ready = self.ready[group := self.group_of[actor]]
        if actor not in ready and self._may_fire(actor):
            ready[actor] = None
            self._on_ready(group)

    def offer_all(self) -> None:
        for actor in self.actors.values():
            self.offer(actor)

    def take(self, group: object) -> tuple[Running, list[Firing]]:
        """Starts the group's first ready actor. A batch never waits for more firings, because that could deadlock."""
        del self.ready[group][actor := next(iter(self.ready[group]))]
        firings = [actor.begin()]
        while len(firings) < actor.keys.batch and self._may_fire(actor):
            firings.append(actor.begin())
        for fifo in actor.reads:
            self.offer(self.actors[fifo.channel.source.actor])
        self.offer(actor)
        return actor, firings

    def finish(self, actor: Running, firings: list[Firing]) -> list[tuple[Running, Firing]]:
        """Returns the firings whose graph outputs are now due. A firing with no `batches` means its source ended."""
        if firings[0].batches is None:
            actor.is_exhausted, self._limit = True, min(self._limit, actor.ended)
            return []
        self._held += [(actor, one) for firing in firings for one in actor.end(firing) if one.output is not None]
        following = [self.actors[fifo.channel.sink.actor] for fifo in actor.writes]
        if not actor.setting.inputs:
            self._given = min(source.ended for source in self._sources)
            following, self._ahead = [*following, *self._ahead], {}
        for one in (*following, actor):
            self.offer(one)
        due = [pair for pair in self._held if pair[1].number < self._given]
        self._held = [pair for pair in self._held if pair[1].number >= self._given]
        return due

    def stop(self) -> None:
        """Starts no further iteration, and lets every actor catch up with the actor that is furthest ahead."""
        furthest = max(actor.started + (actor in self.ready[group]) for actor, group in self.group_of.items())
        self._limit = min(self._limit, furthest)
