"""Estimates a CAL network's run time under a mapping, from its trace and the measured times of its generated code."""

import ctypes
import itertools
import math
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from edgenet.errors import InputError
from edgenet.research.cal.c_backend import Executable
from edgenet.research.cal.checked import BURST, NO_LIMIT, PATIENCE, Program
from edgenet.research.cal.files import Partitioning
from edgenet.research.cal.natives import compile_c

MAX_FIRINGS = 30_000_000
# Profiling is repeated until it has ENOUGH_SAMPLES samples, or has run MOST_PROFILES times.
ENOUGH_SAMPLES, MOST_PROFILES = 5000, 100
# A cache line of tokens is prefetched, so it costs only the share STREAMED of a line that a core must wait for.
LINE_BYTES, STREAMED = 64, 0.125

_TABLES = (
    "thread",
    "trace_start",
    "first_action",
    "turn_ns",
    "trace",
    "action_ns",
    "pulls",
    "first_move",
    "move_fifo",
    "move_count",
    "writer",
    "reader",
    "capacity",
    "token_bytes",
)


class _Model(ctypes.Structure):
    """Mirrors the struct in replay.c."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("actors", "fifos", "burst", "patience")),
        *((name, ctypes.c_double) for name in ("sync_ns", "byte_ns")),
        *((name, ctypes.c_void_p) for name in _TABLES),
    )


def _starts(lengths: ArrayLike) -> ArrayLike:
    return np.append(0, np.cumsum(lengths))


class Estimator:
    def __init__(
        self, program: Program, profiled: Executable, alone: Partitioning, count: int | None, folder: Path
    ) -> None:
        """Traces the program once on one thread, and then samples where that thread spends its time."""
        self._program, actors, actions, fifos = program, program.actors, program.actions, program.connections
        self.outcome = outcome = profiled.run(alone, count, MAX_FIRINGS, is_quiet=True)
        trace, samples = np.frombuffer(profiled.trace, np.uint16), np.zeros(len(actions) + len(actors))
        for _ in range(MOST_PROFILES):
            if (again := profiled.run(alone, count, is_quiet=True)).firings != outcome.firings:
                raise InputError(
                    f"{program.name}: fired differently when it was run again. Its sources must start over."
                )
            if (samples := samples + again.samples).sum() >= ENOUGH_SAMPLES:
                break
        if not samples.any():
            raise InputError(f"{program.name}: ends too soon to be timed. Give it more input.")
        weights = samples / np.maximum(1, [*outcome.firings, *outcome.turns])
        moves = [
            [(actor.reads[port].number, -rate) for port, rate in action.takes.items()]
            + [(fifo.number, rate) for port, rate in action.gives.items() for fifo in actor.writes[port]]
            for actor in actors
            for action in actor.actions
        ]
        counts = {
            "trace_start": _starts([sum(outcome.firings[one.number] for one in actor.actions) for actor in actors]),
            "first_action": _starts([len(actor.actions) for actor in actors]),
            "pulls": [action.pulls for action in actions],
            "first_move": _starts(list(map(len, moves))),
            "move_fifo": [fifo for own in moves for fifo, _ in own],
            "move_count": [count for own in moves for _, count in own],
            "writer": [(fifo.writer or fifo.reader).number for fifo in fifos],
            "reader": [fifo.reader.number for fifo in fifos],
            "token_bytes": [array(fifo.type.storage).itemsize for fifo in fifos],
        }
        self._tables = {name: np.array(values, np.int64) for name, values in counts.items()} | {"trace": trace}
        self._weights, self._alone, self._sync_ns, self._crowding = weights, alone, 0.0, 1.0
        library = ctypes.CDLL(
            str(compile_c([Path(__file__).with_name("replay.c")], folder / "replay.so", "-shared", "-fPIC"))
        )
        self._replay, self._replay.restype = library.replay, ctypes.c_double
        self.firings, self.estimates = len(trace), 0

    def _played_ms(self, partitioning: Partitioning, weights: ArrayLike, sync_ns: float) -> float:
        action_ns, turn_ns = np.split(np.array(weights, float), [len(self._program.actions)])
        tables = self._tables | {"action_ns": action_ns, "turn_ns": turn_ns}
        tables |= {
            "thread": np.array(partitioning.threads, np.int64),
            "capacity": np.array(partitioning.capacities, np.int64),
        }
        counts = len(partitioning.threads), len(partitioning.capacities), BURST, PATIENCE
        model = _Model(
            *counts, sync_ns, sync_ns * STREAMED / LINE_BYTES, *(tables[name].ctypes.data for name in _TABLES)
        )
        return float(self._replay(ctypes.byref(model))) / 1e6

    def estimate_ms(self, partitioning: Partitioning) -> float:
        self.estimates += 1
        return self._played_ms(partitioning, self._weights, self._sync_ns) * (
            self._crowding if any(partitioning.threads) else 1
        )

    def fit(self, alone_ms: float, runs: Sequence[tuple[Partitioning, float]]) -> None:
        """Scales the sampled shares of time to `alone_ms`, the run time on one thread.

        `runs` on several threads give the cost of a FIFO between two cores, and a core's slowdown while others work.
        """
        self._weights = self._weights * alone_ms / self._played_ms(self._alone, self._weights, 0)
        fits = []
        for sync_ns in (0, *np.geomspace(10, 640, 13)) if runs else ():
            errors = np.log([ms / self._played_ms(partitioning, self._weights, sync_ns) for partitioning, ms in runs])
            crowding = max(0.0, errors.mean())
            fits.append((((errors - crowding) ** 2).sum(), sync_ns, math.exp(crowding)))
        _, self._sync_ns, self._crowding = min(fits, default=(0, 0.0, 1.0))

    def loads_ms(self) -> list[float]:
        """Returns the time that each actor spends in its actions."""
        spent = self._weights[: len(self.outcome.firings)] * self.outcome.firings / 1e6
        return [float(spent[start:end].sum()) for start, end in itertools.pairwise(self._tables["first_action"])]

    def critical_path_ms(self) -> dict[str, float]:
        """Returns the time that each of the busiest actors spends on the critical path.

        With a thread for each actor and unbounded FIFOs, only the trace's dependencies limit the run time. An actor's
        part of the critical path is found by slowing the actor a little, and measuring how much the run time grows.
        """
        actors, nudge = self._program.actors, 1e-3
        free = Partitioning(tuple(range(len(actors))), (NO_LIMIT,) * len(self._alone.capacities))
        weights = np.append(self._weights[: -len(actors)], np.zeros(len(actors)))
        whole_ms, shares = self._played_ms(free, weights, 0), {}
        for actor in sorted(actors, key=lambda one: -self.loads_ms()[one.number])[:12]:
            slower = weights.copy()
            slower[[action.number for action in actor.actions]] *= 1 + nudge
            shares[actor.name] = (self._played_ms(free, slower, 0) - whole_ms) / nudge
        return {name: ms for name, ms in sorted(shares.items(), key=lambda pair: -pair[1]) if ms > whole_ms / 1000}
