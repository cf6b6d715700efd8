"""The execution trace graph: every firing of one run, and what each had to wait for. No mapping changes it."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import networkx as nx

from edgenet.errors import InputError
from edgenet.research.dataflow.wiring import Wiring
from edgenet.research.plan.graphs.runs import Traced

# An actor, and the number of its firing.
Event = tuple[str, int]


@dataclass(frozen=True)
class Trace:
    wiring: Wiring
    # Each actor fires once in each iteration.
    iterations: int
    # By channel and firing: placeholders for the tokens, and their size in bytes. Control tokens keep their values.
    batches: list[list[Sequence[int]]]
    bytes: list[list[int]]

    @classmethod
    def of(cls, run: Traced) -> "Trace":
        iterations, channels = min(actor.ended for actor in run.actors.values()), run.wiring.channels
        if iterations < 2:
            raise InputError(f"{run.wiring.graph.name}: ended after {iterations} iterations, too few to learn from.")
        return cls(run.wiring, iterations, [run.batches[one] for one in channels], [run.bytes[one] for one in channels])

    def dependencies(self) -> Iterator[tuple[Event, Event]]:
        """A firing depends on the firing whose tokens it reads, and on its actor's previous one if there is state."""
        for channel, batches in zip(self.wiring.channels, self.batches, strict=True):
            back = channel.delay // channel.rate
            for number in range(back, self.iterations):
                if batches[number]:
                    yield (channel.source.actor, number - back), (channel.sink.actor, number)
        for name, actor in self.wiring.graph.actors.items():
            if not actor.stateless:
                yield from itertools.pairwise((name, number) for number in range(self.iterations))

    def critical_path(self, ms: Mapping[str, Sequence[float]]) -> dict[str, float]:
        """Each actor's milliseconds on the longest chain of firings, which no number of threads can shorten."""
        graph: nx.DiGraph[Event] = nx.DiGraph()
        start = ("", -1)
        events = ((name, number) for name in ms for number in range(self.iterations))
        pairs = itertools.chain(((start, event) for event in events), self.dependencies())
        graph.add_weighted_edges_from((before, after, ms[after[0]][after[1]]) for before, after in pairs)
        shares: Counter[str] = Counter()
        for name, number in nx.dag_longest_path(graph)[1:]:
            shares.update({name: ms[name][number]})
        return dict(shares.most_common())
