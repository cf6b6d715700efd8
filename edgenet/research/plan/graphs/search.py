"""Looks for the quickest mapping by small changes, starting with the actors on the critical path."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from msgspec.structs import replace

from edgenet.research.dataflow.schema import ActorMapping
from edgenet.research.plan.graphs.estimate import Crossing, estimate_ms
from edgenet.research.plan.graphs.runs import Mapped
from edgenet.research.plan.graphs.weights import Unit, Weights

# All estimates together may replay BUDGET firings, about half a minute's work. LEAST_ESTIMATES are always allowed.
BUDGET, LEAST_ESTIMATES = 600_000, 60
# The share of the run time that a change must save. A smaller gain is within the error of the estimate.
LEAST_GAIN = 0.01
BUFFERS = (None, 8, 16)


@dataclass(frozen=True)
class Candidate:
    mapping: Mapped
    cut: Crossing | None
    ms: float


class Estimated(Protocol):
    @property
    def ms(self) -> float: ...


E = TypeVar("E", bound=Estimated)
Part = TypeVar("Part")


def descend(best: E, parts: Sequence[Part], changed: Callable[[E, Part], Iterable[E]]) -> E:
    """Local search: tries the changes to each part and keeps those that gain enough, until no change does."""
    before = None
    while best is not before:
        before = best
        for part in parts:
            for candidate in changed(best, part):
                best = candidate if candidate.ms < (1 - LEAST_GAIN) * best.ms else best
    return best


class Search:
    def __init__(
        self, weights: Weights, switch_ms: float, cuts: Sequence[Crossing | None], first: Sequence[str]
    ) -> None:
        self._weights, self._switch_ms, self._cuts, self._wiring = weights, switch_ms, cuts, weights.trace.wiring
        self._order = list(dict.fromkeys([*first, *weights.units]))
        self._most = max(LEAST_ESTIMATES, BUDGET // (weights.trace.iterations * len(self._order)))
        self.estimates = 0

    def estimate(self, mapping: Mapped, cut: Crossing | None) -> Candidate:
        self.estimates += 1
        return Candidate(mapping, cut, estimate_ms(self._weights, self._switch_ms, mapping, cut))

    def best(self, given: Candidate) -> list[Candidate]:
        """Runs a local search from each of the two best starting points. Returns both results, the quickest first."""
        starts = [given, *(self.estimate(mapping, given.cut) for mapping in self._starts(given.mapping))]
        first, second = sorted(starts, key=lambda one: one.ms)[:2]
        ends = [self._descend(first, self._most * 2 // 3), self._descend(second, self._most)]
        return sorted(ends, key=lambda one: one.ms)

    def _starts(self, given: Mapped) -> Iterator[Mapped]:
        """Yields three mappings for each processor: one thread for all, one for each model, and one for each actor."""
        units = dict.fromkeys(unit for own in self._weights.units.values() for unit in own if unit) or [None]
        for unit in units:
            on_unit = {name: self._on(name, replace(one, parallel=1), unit) for name, one in given.items()}
            for shares in (set(given), {name for name in given if None in self._weights.units[name]}, set()):
                yield {name: replace(one, group="main" if name in shares else None) for name, one in on_unit.items()}

    def _on(self, name: str, keys: ActorMapping, unit: Unit | None) -> ActorMapping:
        if unit is None or unit not in self._weights.units[name]:
            return keys
        return replace(keys, providers=[unit.provider], threads=unit.threads)

    def _descend(self, start: Candidate, most: int) -> Candidate:
        def changed(best: Candidate, name: str | None) -> Iterator[Candidate]:
            for mapping, cut in self._changes(best, name):
                if self.estimates < most and (mapping, cut) != (best.mapping, best.cut):
                    yield self.estimate(mapping, cut)

        return descend(start, [None, *self._order], changed)

    def _changes(self, start: Candidate, name: str | None) -> Iterator[tuple[Mapped, Crossing | None]]:
        """Yields the changes to try for one actor, or for the whole graph if `name` is None."""
        mapping = start.mapping

        def everywhere(**keys: Any) -> Mapped:
            return {name: replace(one, **keys) for name, one in mapping.items()}

        if name is None:
            yield from ((mapping, cut) for cut in self._cuts)
            yield from ((everywhere(buffer_firings=buffer), start.cut) for buffer in BUFFERS)
            return
        own, units, actor = mapping[name], self._weights.units[name], self._wiring.graph.actors[name]
        channels = (one for one in self._wiring.channels if name in (one.source.actor, one.sink.actor))
        for other in dict.fromkeys(port.actor for one in channels for port in (one.source, one.sink)):
            if other != name and mapping[other].parallel == 1:
                thread = mapping[other].group or other
                joined = {one: replace(mapping[one], group=thread, parallel=1) for one in (name, other)}
                yield {**mapping, **joined}, start.cut
        widths = {1, 2, self._weights.cores} if actor.stateless and self._wiring.inputs[name] else {1}
        for unit in units:
            moved = self._on(name, own, unit)
            for keys in (moved, *(replace(moved, group=None, parallel=width) for width in sorted(widths))):
                yield {**mapping, name: keys}, start.cut
        for batch in units[self._weights.unit(name, own)].batches:
            # A batch forms only if the FIFOs before and after the actor have room for it.
            roomy = everywhere(buffer_firings=max(own.buffer_firings or 0, 2 * batch)) if batch > 2 else mapping
            yield {**roomy, name: replace(roomy[name], batch=batch)}, start.cut
