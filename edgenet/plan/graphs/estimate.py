"""How long a trace would take under a mapping. It is played on a fake clock, by the runtime's rules."""

import bisect
import math
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

import numpy as np

from edgenet.dataflow.schema import ActorMapping
from edgenet.plan.graphs.runs import Mapped, wired
from edgenet.plan.graphs.weights import Weight, Weights


@dataclass(frozen=True)
class Crossing:
    # The channel's place in the wiring, and the actors beyond it.
    channel: int
    far: frozenset[str]
    delay_ms: float
    ms_per_byte: float
    # A firing's time there over its time here.
    slowdown: float


@dataclass(eq=False)
class _Machine:
    slowdown: float
    # The thread that has the interpreter's lock, those that wait for it, and when the GPU is free.
    holder: "_Thread | None" = None
    waiting: deque["_Thread"] = field(default_factory=deque)
    gpu_free_ms: float = 0.0


@dataclass(eq=False)
class _Group:
    machine: _Machine
    ready: dict["_Actor", None] = field(default_factory=dict)
    asleep: list["_Thread"] = field(default_factory=list)


@dataclass(eq=False)
class _Actor:
    keys: ActorMapping
    weight: Weight
    is_on_gpu: bool
    group: _Group
    reads: list["_Fifo"] = field(default_factory=list)
    writes: list["_Fifo"] = field(default_factory=list)
    started: int = 0
    ended: int = 0
    done: set[int] = field(default_factory=set)


@dataclass(eq=False)
class _Fifo:
    writer: _Actor
    reader: _Actor
    totals: list[int]
    delay: int
    capacity: float
    # The firings whose tokens have come.
    arrived: int = 0


# A thread yields each stretch of work, in milliseconds and cores; or None to wait until it is resumed.
_Work = Generator[tuple[float, float] | None, None, None]


@dataclass(eq=False)
class _Thread:
    machine: _Machine
    work: _Work = field(init=False)
    left_ms: float = 0.0
    cores: float = 0.0


def estimate_ms(weights: Weights, switch_ms: float, mapping: Mapped, cut: Crossing | None = None) -> float:
    """`switch_ms` is what it costs to hand the interpreter to a thread that was waiting."""
    return _Replay(weights, switch_ms, mapping, cut).play()


def fitted_switch_ms(weights: Weights, runs: Sequence[tuple[Mapped, float]]) -> float:
    """The one figure that runs on a single thread cannot give. It is fitted to the times of runs on several."""

    def excess(switch_ms: float) -> float:
        return sum(estimate_ms(weights, switch_ms, mapping) / ms - 1 for mapping, ms in runs)

    tried: list[float] = np.geomspace(0.002, 1, 60).tolist()
    place = bisect.bisect(tried, 0.0, hi=len(tried) - 1, key=excess)
    return min(tried[max(0, place - 2) : place + 2], key=lambda ms: abs(excess(ms)))


class _Replay:
    def __init__(self, weights: Weights, switch_ms: float, mapping: Mapped, cut: Crossing | None) -> None:
        self._weights, self._switch_ms, self._cut, trace = weights, switch_ms, cut, weights.trace
        self._machines = [_Machine(1.0), _Machine(cut.slowdown if cut else 1.0)]
        self._now_ms = self._link_free_ms = 0.0
        self._busy: list[_Thread] = []
        self._due: deque[_Thread] = deque()
        groups: dict[object, _Group] = {}
        self._actors: dict[str, _Actor] = {}
        for name, keys in mapping.items():
            machine, unit = self._machines[bool(cut and name in cut.far)], weights.unit(name, keys)
            if (key := (machine, keys.group or (name,))) not in groups:
                group = groups[key] = _Group(machine)
                for _ in range(keys.parallel):
                    thread = _Thread(machine)
                    thread.work = self._serve(thread, group)
                    self._due.append(thread)
            self._actors[name] = _Actor(
                keys, weights.units[name][unit], bool(unit and unit.provider != "cpu"), groups[key]
            )
        self._cut_fifo = None
        for place, (channel, totals) in enumerate(
            zip(wired(trace.wiring.graph, mapping).channels, trace.totals, strict=True)
        ):
            fifo = _Fifo(
                self._actors[channel.source.actor],
                self._actors[channel.sink.actor],
                totals,
                channel.delay,
                channel.capacity,
            )
            fifo.writer.writes.append(fifo)
            fifo.reader.reads.append(fifo)
            if cut and place == cut.channel:  # A write to an interface edge never blocks.
                self._cut_fifo, fifo.capacity = fifo, math.inf

    def play(self) -> float:
        """Infinite if it stops before the end."""
        for actor in self._actors.values():
            self._offer(actor)
        while self._due or self._busy:
            while self._due:
                thread = self._due.popleft()
                if stretch := next(thread.work, None):
                    thread.left_ms, thread.cores = stretch
                    self._busy.append(thread)
            if self._busy:
                self._advance()
        is_over = all(actor.ended == self._weights.trace.iterations for actor in self._actors.values())
        return self._now_ms if is_over else math.inf

    def _advance(self) -> None:
        """To the end of the next stretch. Threads share a machine's cores evenly."""
        cores, crowding, demand = self._weights.cores, self._weights.crowding, dict.fromkeys(self._machines, 0.0)
        for thread in self._busy:
            demand[thread.machine] += thread.cores
        factors = []
        for thread in self._busy:
            wanted = demand[thread.machine]
            slower = max(1.0, wanted / cores) * (
                1 + (crowding - 1) * min(1.0, (wanted - thread.cores) / max(1, cores - 1))
            )
            factors.append(1 + (slower - 1) * min(1.0, thread.cores))
        step_ms = min(thread.left_ms * factor for thread, factor in zip(self._busy, factors, strict=True))
        self._now_ms += step_ms
        for thread, factor in zip(self._busy.copy(), factors, strict=True):
            thread.left_ms -= step_ms / factor
            if thread.left_ms < 1e-9:
                self._busy.remove(thread)
                self._due.append(thread)

    # As in the runtime

    def _is_ready(self, actor: _Actor) -> bool:
        at, keys = actor.started, actor.keys
        return (
            at < self._weights.trace.iterations
            and at - actor.ended < keys.parallel * keys.batch
            and all(one.delay + one.totals[one.arrived] >= one.totals[at + 1] for one in actor.reads)
            and all(
                one.delay + one.totals[at + 1] - one.totals[one.reader.started] <= one.capacity for one in actor.writes
            )
        )

    def _offer(self, actor: _Actor) -> None:
        if actor not in actor.group.ready and self._is_ready(actor):
            actor.group.ready[actor] = None
            if actor.group.asleep:
                self._due.append(actor.group.asleep.pop())

    def _serve(self, thread: _Thread, group: _Group) -> _Work:
        while True:
            if not group.ready:
                self._unlock(thread)
                group.asleep.append(thread)
                yield None
                yield from self._lock(thread, has_slept=True)
                continue
            yield from self._lock(thread)
            if not group.ready:
                continue
            actor = next(iter(group.ready))
            del group.ready[actor]
            first = actor.started
            actor.started += 1
            while actor.started - first < actor.keys.batch and self._is_ready(actor):
                actor.started += 1
            numbers = range(first, actor.started)
            for one in (*(fifo.writer for fifo in actor.reads), actor):
                self._offer(one)
            yield from self._fire(thread, actor, numbers)
            self._end(actor, numbers)

    def _fire(self, thread: _Thread, actor: _Actor, numbers: range) -> _Work:
        """First what holds the interpreter's lock, and then the rest."""
        machine, weight = thread.machine, actor.weight
        ms = machine.slowdown * sum(weight.ms[numbers.start : numbers.stop])
        if len(numbers) > 1 and weight.batches:
            ms *= float(np.interp(len(numbers), list(weight.batches), list(weight.batches.values())))
        is_idle = all(
            one.totals[numbers.stop] == one.totals[numbers.start] for one in actor.reads[:1] + actor.writes[:1]
        )
        locked = 1.0 if is_idle or weight.locked > 0.9 else weight.locked
        yield machine.slowdown * self._weights.overhead_ms * len(numbers) + locked * ms, 1.0
        if locked < 1:
            self._unlock(thread)
            if actor.is_on_gpu:
                machine.gpu_free_ms = max(machine.gpu_free_ms, self._now_ms) + ms
                ms = machine.gpu_free_ms - self._now_ms
            yield (1 - locked) * ms, max(0.0, weight.cores - locked) / (1 - locked)
            yield from self._lock(thread)

    def _end(self, actor: _Actor, numbers: range) -> None:
        actor.done.update(numbers)
        while actor.ended in actor.done:
            for fifo in actor.writes:
                if fifo is self._cut_fifo:
                    carrier = _Thread(self._machines[0])
                    carrier.work = self._carry(fifo, actor.ended)
                    self._due.append(carrier)
                else:
                    fifo.arrived += 1
            actor.ended += 1
        for one in (*(fifo.reader for fifo in actor.writes), actor):
            self._offer(one)

    def _carry(self, fifo: _Fifo, number: int) -> _Work:
        assert self._cut is not None
        size = self._weights.trace.bytes[self._cut.channel][number]
        self._link_free_ms = max(self._link_free_ms, self._now_ms) + size * self._cut.ms_per_byte
        yield self._link_free_ms + self._cut.delay_ms - self._now_ms, 0.0
        fifo.arrived += 1
        self._offer(fifo.reader)

    # The interpreter's lock

    def _lock(self, thread: _Thread, has_slept: bool = False) -> _Work:
        machine = thread.machine
        must_wait = machine.holder not in (None, thread)
        if must_wait:
            machine.waiting.append(thread)
            yield None
        machine.holder = thread
        if must_wait or has_slept:
            yield machine.slowdown * self._switch_ms, 1.0

    def _unlock(self, thread: _Thread) -> None:
        machine = thread.machine
        if machine.holder is thread:
            machine.holder = machine.waiting.popleft() if machine.waiting else None
            self._due.extend(filter(None, [machine.holder]))
