"""The node's workers as the core sees them: which are idle, what work each has, and which have hung or ended."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edgenet.core import events as ev
from edgenet.core.execution.queues import Job
from edgenet.core.identity import Identity

# Work that has taken so long, and so many times its usual time, has hung, and peers are told to send no more.
HUNG_MS, HUNG_TIMES = 1000.0, 10
# The same, for ending its process. Loading a model again takes seconds, so this waits much longer.
KILL_MS, KILL_TIMES = 10_000.0, 30


@dataclass(slots=True, eq=False)
class Work:
    order: ev.Execute
    # None of them in an audit.
    jobs: Sequence[Job]
    hung_ms: float
    kill_ms: float


class Workers:
    """Workers are numbered from 0, and the decoders come after them."""

    def __init__(self, me: Identity, emit: Callable[[ev.Instruction], None]) -> None:
        self._count, self._emit = me.workers, emit
        self.idle = list(range(me.workers))
        self.idle_decoders = list(range(me.workers, me.workers + me.decoders))
        self._ids = itertools.count()
        self._running: dict[int, Work] = {}
        # Each worker and model whose process has ended, until another has loaded that model.
        self._down: set[tuple[int, str]] = set()

    def idle_for(self, model: str) -> int | None:
        """The one that worked last, because its memory is still in the caches."""
        if not self._down:
            return self.idle[-1] if self.idle else None
        return next((worker for worker in reversed(self.idle) if (worker, model) not in self._down), None)

    def start(
        self,
        worker: int,
        model: str,
        operation: ev.Operation,
        stage: int,
        handles: tuple[ev.Handle, ...],
        jobs: Sequence[Job],
        usual_ms: float,
        now_ms: float,
        codec: str = "",
    ) -> None:
        (self.idle if worker < self._count else self.idle_decoders).remove(worker)
        order = ev.Execute(next(self._ids), worker, model, operation, stage, handles, codec)
        for job in jobs:
            job.is_busy = True
        # Twice the patience for each crash, in case the work is only slow.
        patience_ms = max(KILL_MS, KILL_TIMES * usual_ms) * 2 ** (jobs[0].crashes if jobs else 0)
        hung_ms = now_ms + max(HUNG_MS, HUNG_TIMES * usual_ms)
        self._running[order.work] = Work(order, jobs, hung_ms, now_ms + patience_ms)
        self._emit(order)

    def finish(self, id: int, is_lost: bool = False) -> Work:
        work = self._running.pop(id)
        worker = work.order.worker
        (self.idle if worker < self._count else self.idle_decoders).append(worker)
        if is_lost:
            self._down.add((worker, work.order.model))
        for job in work.jobs:
            job.is_busy = False
        return work

    def restarted(self, worker: int, model: str) -> None:
        self._down.discard((worker, model))

    def forget(self, model: str) -> None:
        self._down = {pair for pair in self._down if pair[1] != model}

    def has_work_for(self, model: str) -> bool:
        return any(work.order.model == model for work in self._running.values())

    def are_down(self, model: str) -> bool:
        return bool(self._down) and all((worker, model) in self._down for worker in range(self._count))

    def are_stuck(self, model: str, now_ms: float) -> bool:
        """Whether every worker has hung, or is down for this model."""
        hung = {work.order.worker for work in self._running.values() if now_ms > work.hung_ms}
        return all(worker in hung or (worker, model) in self._down for worker in range(self._count))

    def kill_hung(self, model: str, now_ms: float) -> None:
        """For a model that runs in processes. A thread cannot be ended, and so no decoder can."""
        for work in self._running.values():
            order = work.order
            if order.model == model and order.worker < self._count and now_ms > work.kill_ms:
                work.kill_ms = math.inf
                self._emit(ev.KillWorker(order.work, order.worker, model))
