"""Placement as an integer programme, for throughput and for memory limits. HiGHS solves it, through SciPy."""

import contextlib
import ctypes
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_matrix

from edgenet.errors import EdgenetError, InputError
from edgenet.research.plan.costs import Costs, Move, Resource

MAX_MOVES = 50_000
PATIENCE_S = 10
_OPTIMAL, _INFEASIBLE = 0, 2
# The first column is the period: the time between two answers, as a share of a period that is known to be possible.
_PERIOD = 0


def quickest_that_fits(costs: Costs) -> tuple[list[int], str]:
    programme = _Programme(costs, math.inf)
    best = programme.minimise(programme.latency_ms, math.inf)
    if best.status == _INFEASIBLE:
        needed = f"The blocks need {costs.memory_mb.sum():g} MB in all"
        raise InputError(f"No placement fits in memory. {needed}, and the limits are {costs.limits}.")
    if best.x is None:
        raise EdgenetError(f"No placement was found in {PATIENCE_S} s. Try --method oega, or merge some blocks.")
    return programme.placement(best.x), _doubt(best)


def steadiest(costs: Costs, known: list[int]) -> tuple[list[int], str]:
    """Finds the best throughput. `known` must fit in memory, and have the least latency at its own throughput."""
    if not (known_ms := costs.score(known, "throughput")):
        return known, ""
    programme = _Programme(costs, known_ms)
    best = programme.minimise(np.eye(1, len(programme.latency_ms))[0], math.inf)
    if best.x is None:
        return known, "The search for a better throughput came to no end, so this is the placement for latency."
    # Among the placements with that throughput, find the one with the least latency.
    chosen = programme.minimise(programme.latency_ms, best.fun * (1 + 1e-6))
    placement = programme.placement((best if chosen.x is None else chosen).x)
    # The solver's tolerance is relative to the known period, so solve again if the new period is far shorter.
    if costs.score(placement, "throughput") < known_ms / 100:
        return steadiest(costs, placement)
    return placement, _doubt(best)


def _doubt(best: Any) -> str:
    if best.status == _OPTIMAL:
        return ""
    return f"The search stopped after {PATIENCE_S} s; the best may be up to {best.mip_gap:.1%} better."


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """HiGHS prints notes through C's stdout whatever its options, which would spoil `--json`."""
    kept = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(kept, 1)
        os.close(kept)


class _Programme:
    """The programme has a binary column for each block on each node, and a column for each move between those."""

    def __init__(self, costs: Costs, known_ms: float) -> None:
        places = [[int(node) for node in np.flatnonzero(np.isfinite(row))] for row in costs.ms]
        steps = list(enumerate(itertools.pairwise([[costs.source], *places])))
        if (count := sum(len(starts) * len(ends) for _, (starts, ends) in steps)) > MAX_MOVES:
            raise InputError(
                f"For throughput or under memory limits, `exact` takes up to {MAX_MOVES:,} of blocks times nodes "
                f"squared, and this has {count:,}. Use --method oega, or fewer blocks or nodes."
            )
        self.latency_ms, self._known_ms, self._is_usable = [0.0], known_ms, list[bool]()
        self._entries: dict[Hashable, dict[int, float]] = defaultdict(dict)
        self._placed: dict[int, int] = {}
        for block, (starts, ends) in steps:
            for node in ends:
                rows: dict[Any, float] = {("in", block, node): -1, ("memory", node): costs.memory_mb[block]}
                rows |= {("out", block + 1, node): -1} if block + 1 < len(places) else {}
                loads = costs.answer_loads(node, costs.leaving[block])
                loads[node,] = costs.reach[block] * costs.ms[block, node]
                self._placed[self._column(costs.weights[block, node], rows, loads)] = node
            for move in (Move(block, start, end) for start in starts for end in ends):
                rows = {("out", block, move.start): 1, ("in", block, move.end): 1}
                is_move = move.start != move.end
                self._column(is_move * costs.move_ms(move), rows, costs.move_loads(move) if is_move else {})
        self._constraint = self._constrain(costs)

    def _column(self, latency_ms: float, rows: Mapping[Any, float], loads_ms: Mapping[Resource, float]) -> int:
        """Adds a column. One that alone exceeds the known period is fixed at 0, as huge values mislead the solver."""
        shares = {resource: ms / self._known_ms for resource, ms in loads_ms.items()}
        self._is_usable.append(is_usable := all(share <= 1 + 1e-9 for share in shares.values()))
        for row, value in {**rows, **(shares if is_usable else {})}.items():
            self._entries[row][len(self.latency_ms)] = value
        self.latency_ms.append(is_usable * latency_ms)
        return len(self.latency_ms) - 1

    def _constrain(self, costs: Costs) -> Any:
        bounds, cells = [], []
        for number, (row, entries) in enumerate(self._entries.items()):
            match row:
                case ("memory", int(node)):
                    bounds.append((0.0, costs.limits_mb[node]))
                case ("out", 0, _):
                    bounds.append((1.0, 1.0))
                case ("in" | "out", _, _):
                    bounds.append((0.0, 0.0))
                case _:  # No node or link is busy for longer than the period.
                    bounds.append((-math.inf, 0.0))
                    entries[_PERIOD] = -1
            cells += [(value, number, column) for column, value in entries.items()]
        values, rows, columns = zip(*cells, strict=True)
        return LinearConstraint(coo_matrix((values, (rows, columns))).tocsr(), *zip(*bounds, strict=True))

    @_silenced()
    def minimise(self, weights: Any, most_period: float) -> Any:
        count = len(self.latency_ms)
        return milp(
            weights,
            constraints=self._constraint,
            integrality=[column in self._placed for column in range(count)],
            bounds=Bounds(0, [most_period, *self._is_usable]),
            options={"time_limit": PATIENCE_S, "mip_rel_gap": 1e-9},
        )

    def placement(self, values: Any) -> list[int]:
        return [node for column, node in self._placed.items() if values[column] > 0.5]
