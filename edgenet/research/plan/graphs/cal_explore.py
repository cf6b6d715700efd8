"""`edgenet graph explore` for a CAL network: which thread runs each actor, and how large each FIFO is."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from msgspec import structs

from edgenet.formats import tomlfile
from edgenet.model.engine.runtimes import usable_cores
from edgenet.research.cal.c_backend import Executable
from edgenet.research.cal.checked import Actor, Connection, Program
from edgenet.research.cal.files import CalFile, Partitioning, mapping_of, moved, partitioning_of, renumbered
from edgenet.research.cal.natives import Natives
from edgenet.research.cal.outcome import require_no_deadlock
from edgenet.research.plan.graphs.cal_estimate import Estimator
from edgenet.research.plan.graphs.outcome import Outcome, Times
from edgenet.research.plan.graphs.runs import ENOUGH_MS, LEAST_RUNS, MOST_RUNS
from edgenet.research.plan.graphs.search import LEAST_ESTIMATES, descend

# The most firings that all estimates together may replay. That takes about half a minute.
BUDGET = 1_000_000_000
MOST_ESTIMATES = 5000
MAX_CAPACITY = 1 << 16

log = logging.getLogger("edgenet")


@dataclass(frozen=True)
class _Candidate:
    partitioning: Partitioning
    ms: float


class CalExploration:
    def __init__(self, file: CalFile, program: Program, count: int | None, folder: Path) -> None:
        """Builds the executables in `folder`, which must exist for as long as estimates and runs are needed."""
        keys = structs.replace(file.cal, backend="c")
        self._file, self._program, self._count = structs.replace(file, cal=keys), program, count
        self._cores, self.given = usable_cores(), partitioning_of(file, program)
        log.info("Tracing and timing %s.", program.name)
        natives, alone = Natives(program, keys, folder), replace(self.given, threads=(0,) * len(program.actors))
        self._executable = Executable(program, keys, natives, folder)
        self.estimator = Estimator(program, Executable(program, keys, natives, folder, True), alone, count, folder)
        require_no_deadlock(program, alone, self.estimator.outcome)
        # Trial partitions on two threads: split the actors at 25%, 50% or 75% of their order, or alternate them.
        places = range(len(program.actors))
        ways = [[int(place >= len(places) * share) for place in places] for share in (0.25, 0.5, 0.75)]
        splits = {renumbered(way) for way in (*ways, [place % 2 for place in places]) if self._cores > 1} - {
            alone.threads
        }
        partitionings = [replace(alone, threads=threads) for threads in sorted(splits)]
        alone_ms, *times = self.measured_ms([alone, *partitionings])
        self.estimator.fit(alone_ms, list(zip(partitionings, times, strict=True)))
        self._most = min(MOST_ESTIMATES, max(LEAST_ESTIMATES, BUDGET // self.estimator.firings))
        self._known: dict[Partitioning, _Candidate] = {}
        self._chosen = self.given

    def measured_ms(self, partitionings: Sequence[Partitioning]) -> list[float]:
        """Times the partitionings in turns, so that background load affects all alike. Scaled to the trace's length."""
        rounds: list[list[float]] = []
        while len(rounds) < LEAST_RUNS or (len(rounds) < MOST_RUNS and np.sum(rounds) < ENOUGH_MS * len(partitionings)):
            outcomes = (
                self._executable.run(partitioning, self._count, is_quiet=True) for partitioning in partitionings
            )
            rounds.append([1000 * one.seconds * self.estimator.firings / sum(one.firings) for one in outcomes])
        return list(map(float, np.median(rounds, axis=0)))

    def _estimated(self, partitioning: Partitioning) -> _Candidate:
        if partitioning not in self._known:
            self._known[partitioning] = _Candidate(partitioning, self.estimator.estimate_ms(partitioning))
        return self._known[partitioning]

    def _starts(self) -> Iterator[Partitioning]:
        """Yields starting points: a pipeline of equal loads, and the heaviest actors on the least loaded threads."""
        loads = np.array(self.estimator.loads_ms()) + 1e-9
        in_order = ((np.cumsum(loads) - loads / 2) / loads.sum() * self._cores).astype(int).tolist()
        dealt, totals = [0] * len(loads), np.zeros(self._cores)
        for actor in np.argsort(-loads):
            dealt[actor] = int(totals.argmin())
            totals[dealt[actor]] += loads[actor]
        roomy = tuple(max(size, min(MAX_CAPACITY, 16 * size)) for size in self.given.capacities)
        for threads in (in_order, dealt):
            yield from (Partitioning(renumbered(threads), capacities) for capacities in (self.given.capacities, roomy))

    def _changed(self, best: _Candidate, part: Actor | Connection) -> Iterator[_Candidate]:
        threads, sizes, at = best.partitioning.threads, best.partitioning.capacities, part.number
        if isinstance(part, Actor):
            ways = (renumbered([*threads[:at], thread, *threads[at + 1 :]]) for thread in range(self._cores))
            partitionings = [Partitioning(way, sizes) for way in ways]
        else:
            tried = (size for size in (sizes[at] * 4, sizes[at] * 16) if size <= MAX_CAPACITY)
            partitionings = [Partitioning(threads, (*sizes[:at], size, *sizes[at + 1 :])) for size in tried]
        yield from (self._estimated(partitioning) for partitioning in partitionings if len(self._known) < self._most)

    def _trimmed(self, best: _Candidate) -> _Candidate:
        """Returns each FIFO to its given size, as long as the estimate grows by at most 0.5% in all."""
        limit_ms = 1.005 * best.ms
        for at, size in enumerate(self.given.capacities):
            sizes = best.partitioning.capacities
            smaller = self._estimated(replace(best.partitioning, capacities=(*sizes[:at], size, *sizes[at + 1 :])))
            best = smaller if smaller.ms <= limit_ms else best
        return best

    def search(self) -> Outcome:
        program, critical = self._program, self.estimator.critical_path_ms()
        log.info("Searching.")
        given = self._estimated(self.given)
        parts: list[Actor | Connection] = [
            *sorted(program.actors, key=lambda actor: -critical.get(actor.name, 0)),
            *program.connections,
        ]
        starts = sorted(map(self._estimated, self._starts()), key=lambda one: one.ms)[:2]
        ends = [self._trimmed(descend(start, parts, self._changed)) for start in starts]
        finalists = [given, *dict.fromkeys(one for one in ends if one.ms < given.ms)]
        times = self.measured_ms([one.partitioning for one in finalists])
        best = times.index(min(times))
        self._chosen = finalists[best].partitioning
        return Outcome(
            iterations=None,
            firings=self.estimator.firings,
            critical_path_ms={name: round(ms, 3) for name, ms in critical.items()},
            mappings_weighed=len(self._known),
            given=Times(round(given.ms, 3), round(times[0], 3)),
            chosen=Times(round(finalists[best].ms, 3), round(times[best], 3)),
            mapping=tomlfile.given_keys(mapping_of(self._chosen, program)),
        )

    def write(self, title: str, out: Path) -> None:
        out.parent.mkdir(parents=True, exist_ok=True)
        file = structs.replace(moved(self._file, Path(), out.parent), mapping=mapping_of(self._chosen, self._program))
        comment = f"{Path(title).name}, with the mapping that `edgenet graph explore` chose."
        out.write_text(tomlfile.as_text(file, comment), encoding="utf-8")
