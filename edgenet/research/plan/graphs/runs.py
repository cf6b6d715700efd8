"""Runs a graph under a mapping, and times the whole run or each firing."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from edgenet.research.dataflow.behaviours import Instance, Values
from edgenet.research.dataflow.firing import Firing, Running, bytes_in
from edgenet.research.dataflow.graph import Contents
from edgenet.research.dataflow.runtime import GraphRuntime
from edgenet.research.dataflow.schema import ActorMapping
from edgenet.research.dataflow.wiring import Channel, Wiring

# A short run is repeated until ENOUGH_MS have passed. The quickest run counts, because it was disturbed least.
LEAST_RUNS, MOST_RUNS, ENOUGH_MS = 3, 15, 1500
KEPT_FIRINGS = 8

Mapped = Mapping[str, ActorMapping]


def wired(graph: Contents, mapping: Mapped) -> Wiring:
    return Wiring(dataclasses.replace(graph, mapping=dict(mapping)))


class Timed(GraphRuntime):
    """A timed run. `ms` is the time from when all actors are initialised to the end of the last firing."""

    def __init__(self, graph: Contents, mapping: Mapped, count: int) -> None:
        self.wiring = wired(graph, mapping)
        super().__init__(self.wiring, lambda *_: None, count)
        self._started = self._ended = 0.0

    def play(self) -> None:
        def start() -> None:
            self._started = time.perf_counter()

        self.run(start)

    def perform(self, actor: Running, instance: Instance, firings: list[Firing]) -> None:
        actor.fire(instance, firings)
        self._ended = time.perf_counter()

    @property
    def ms(self) -> float:
        return 1000 * (self._ended - self._started)


class Timing(NamedTuple):
    start_s: float
    ms: float
    cpu_ms: float


class Profiled(Timed):
    """Times each firing. All actors must share one thread, so that the process's CPU time is the firing's."""

    def __init__(self, graph: Contents, mapping: Mapped, count: int) -> None:
        super().__init__(graph, mapping, count)
        self.spans: dict[str, list[Timing]] = defaultdict(list)

    def perform(self, actor: Running, instance: Instance, firings: list[Firing]) -> None:
        cpu_s, start_s = time.process_time(), time.perf_counter()
        super().perform(actor, instance, firings)
        self.spans[actor.name].append(
            Timing(start_s, 1000 * (self._ended - start_s), 1000 * (time.process_time() - cpu_s))
        )


class Traced(Profiled):
    """Also records what each firing wrote, and keeps the inputs of each actor's first few firings."""

    def __init__(self, graph: Contents, mapping: Mapped, count: int) -> None:
        super().__init__(graph, mapping, count)
        self.batches: dict[Channel, list[Sequence[int]]] = defaultdict(list)
        self.bytes: dict[Channel, list[int]] = defaultdict(list)
        self.kept: dict[str, list[Values]] = defaultdict(list)

    def perform(self, actor: Running, instance: Instance, firings: list[Firing]) -> None:
        (firing,) = firings
        if len(self.kept[actor.name]) < KEPT_FIRINGS and (any(firing.rates) or not firing.rates):
            self.kept[actor.name].append(firing.values)
        super().perform(actor, instance, firings)
        for fifo, rate, batch in zip(actor.writes, firing.rates, firing.batches or (), strict=True):
            self.batches[fifo.channel].append(batch if fifo.channel.is_control else range(rate))
            self.bytes[fifo.channel].append(bytes_in(batch))


T = TypeVar("T", bound=Timed)


def quickest(make: Callable[[], T]) -> T:
    runs: list[T] = []
    while len(runs) < LEAST_RUNS or (len(runs) < MOST_RUNS and sum(run.ms for run in runs) < ENOUGH_MS):
        runs.append(make())
        runs[-1].play()
    return min(runs, key=lambda run: run.ms)
