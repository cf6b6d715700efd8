"""The node's workers as the core sees them: which are idle, what work each has, and which have hung or ended."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edgenet.fabric.core import events as ev
from edgenet.fabric.core.execution.queues import Job
from edgenet.fabric.core.identity import Identity

# Work has hung once it has taken both HUNG_MS and HUNG_TIMES its usual time. Peers are then told to send no more.
HUNG_MS, HUNG_TIMES = 1000.0, 10
# The limits for killing the work's process. They are much higher, because loading a model again takes seconds.
KILL_MS, KILL_TIMES = 10_000.0, 30


@dataclass(slots=True, eq=False)
class Work:
    order: ev.Execute
    # Empty while the worker runs an audit.
    jobs: Sequence[Job]
    started_ms: float
    hung_ms: float
    kill_ms: float


class Workers:
    """Workers are numbered from 0, and the decoders come after them."""

    def __init__(self, me: Identity, emit: Callable[[ev.Instruction], None]) -> None:
        self._count, self._emit = me.workers, emit
        self.idle = list(range(me.workers))
        self.idle_decoders = list(range(me.workers, me.workers + me.decoders))
        # The time at work, summed over the workers. Decoders do not count.
        self.busy_ms = 0.0
        self._ids = itertools.count()
        self._running: dict[int, Work] = {}
        # The workers that can run each model now. A worker whose process has ended is left out until it restarts.
        self._able: dict[str, set[int]] = {}

    def add(self, model: str, count: int) -> None:
        self._able[model] = set(range(count))

    def forget(self, model: str) -> None:
        del self._able[model]

    def idle_for(self, model: str) -> list[int]:
        """Returns the model's idle workers. The last one worked most recently, so its caches are warm."""
        able = self._able[model]
        return [worker for worker in self.idle if worker in able]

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
        # Double the time limit after each crash, in case the work is only slow.
        patience_ms = max(KILL_MS, KILL_TIMES * usual_ms) * 2 ** (jobs[0].crashes if jobs else 0)
        hung_ms = now_ms + max(HUNG_MS, HUNG_TIMES * usual_ms)
        self._running[order.work] = Work(order, jobs, now_ms, hung_ms, now_ms + patience_ms)
        self._emit(order)

    def finish(self, id: int, now_ms: float, is_lost: bool = False) -> Work:
        work = self._running.pop(id)
        worker = work.order.worker
        (self.idle if worker < self._count else self.idle_decoders).append(worker)
        if worker < self._count:
            self.busy_ms += now_ms - work.started_ms
        if is_lost:
            self._able[work.order.model].discard(worker)
        for job in work.jobs:
            job.is_busy = False
        return work

    def restarted(self, worker: int, model: str) -> None:
        if model in self._able:
            self._able[model].add(worker)

    def has_work_for(self, model: str) -> bool:
        return any(work.order.model == model for work in self._running.values())

    def are_down(self, model: str) -> bool:
        return not self._able[model]

    def are_stuck(self, model: str, now_ms: float) -> bool:
        """Whether each of the model's workers has hung or is down."""
        hung = {work.order.worker for work in self._running.values() if now_ms > work.hung_ms}
        return self._able[model] <= hung

    def kill_hung(self, model: str, now_ms: float) -> None:
        """Kills the hung worker processes of a model. Decoders are left alone, because a thread cannot be killed."""
        for work in self._running.values():
            order = work.order
            if order.model == model and order.worker < self._count and now_ms > work.kill_ms:
                work.kill_ms = math.inf
                self._emit(ev.KillWorker(order.work, order.worker, model))
