"""Runs a thread for each worker and decoder, holds their models, and restarts any worker process that ends."""

import logging
import queue
import threading
from collections.abc import Callable
from functools import partial

from edgenet.agent.threads import Threads
from edgenet.agent.workers.emulation import EmulatedWorker
from edgenet.agent.workers.engines import ModelEngines
from edgenet.agent.workers.operations import execute
from edgenet.errors import EdgenetError, refusing
from edgenet.fabric.core import events as ev
from edgenet.fabric.core.identity import Identity
from edgenet.fabric.edge.emulated import Emulation
from edgenet.fabric.topology.schema import Emulate
from edgenet.model.engine.process import ProcessEnded, ProcessGroup

FIRST_RETRY_S, LONGEST_RETRY_S = 1.0, 60.0

log = logging.getLogger("edgenet")


class WorkerPool:
    """The methods that carry out the core's instructions never block."""

    def __init__(
        self,
        me: Identity,
        threads: Threads,
        group: ProcessGroup,
        emulation: Emulation,
        report: Callable[[ev.Event], None],
    ) -> None:
        self._emulation = emulation
        self._me, self._threads, self._group, self._report = me, threads, group, report
        # By id. Changed only under the event loop's lock.
        self.models: dict[str, ModelEngines] = {}
        # By worker. A worker's thread starts with its first order, because a node may never need its decoders.
        self._orders: dict[int, queue.SimpleQueue[ev.Execute | None]] = {}
        self._stopped = threading.Event()

    def execute(self, order: ev.Execute) -> None:
        if order.worker not in self._orders:
            orders = self._orders[order.worker] = queue.SimpleQueue()
            self._threads.spawn("worker" if order.worker < self._me.workers else "decoder", partial(self._work, orders))
        self._orders[order.worker].put(order)

    def kill(self, order: ev.KillWorker) -> None:
        if process := self.models[order.model].engines[order.worker].process:
            process.kill("hung and was ended")

    def unload(self, id: str) -> None:
        self._threads.spawn("unloading", self.models.pop(id).close)

    @property
    def pids(self) -> tuple[int, ...]:
        return tuple(process.pid for model in list(self.models.values()) for process in model.processes)

    def stop(self) -> None:
        self._stopped.set()
        for orders in self._orders.values():
            orders.put(None)
        self._group.close()

    def free(self) -> None:
        """Closes the models. Call this only after the workers have ended."""
        for model in list(self.models.values()):
            model.close()

    def _work(self, orders: queue.SimpleQueue[ev.Execute | None]) -> None:
        is_emulated = self._emulation.keys != Emulate()
        emulated = EmulatedWorker(self._emulation, self._stopped) if is_emulated else None
        while order := orders.get():
            try:
                model = self.models[order.model]
                outcomes = emulated.execute(order, model) if emulated else execute(order, model.engines)
            except ProcessEnded as error:
                restart = partial(self._restart, order.worker, self.models[order.model])
                self._report(ev.WorkerLost(order.work, error.how, error.was_idle))
                # Restart on another thread, so that the worker can go on with the node's other models.
                self._threads.spawn("restart", restart, is_awaited=False)
            else:
                self._report(ev.Done(order.work, outcomes))

    def _restart(self, worker: int, model: ModelEngines) -> None:
        wait_s = FIRST_RETRY_S
        while self._is_wanted(model):
            try:
                with refusing():
                    model.restart(worker)
                break
            except EdgenetError as error:
                if not self._is_wanted(model):
                    break
                log.warning(
                    "%s: worker %d cannot start, and tries again in %g s: %s", self._me.node, worker, wait_s, error
                )
                self._stopped.wait(wait_s)
                wait_s = min(LONGEST_RETRY_S, 2 * wait_s)
        if self._is_wanted(model):
            self._report(ev.WorkerReady(worker, model.bundle.model_id))
        else:
            model.close()

    def _is_wanted(self, model: ModelEngines) -> bool:
        return self.models.get(model.bundle.model_id) is model and not self._stopped.is_set()
