"""The event loop: any thread hands the core an event, under one lock, and carries out the instructions that it gets."""

import logging
import time
from functools import partial
from typing import cast

from edgenet.agent.readings import Readings
from edgenet.agent.threads import Threads
from edgenet.agent.workers.pool import WorkerPool
from edgenet.clock import now_ms
from edgenet.fabric.core import events as ev
from edgenet.fabric.core.state_machine import Core
from edgenet.fabric.transport.client.network import Network
from edgenet.fabric.wire.envelopes import Publish
from edgenet.io_loop import Timers
from edgenet.streams.tickets import RunTicket

MAX_DRAIN_MS, DRAIN_GRACE_MS = 10_000.0, 300.0

log = logging.getLogger("edgenet")


class EventLoop(Readings):
    def __init__(
        self, node: str, core: Core, network: Network, workers: WorkerPool, timer: Timers, threads: Threads
    ) -> None:
        super().__init__(node, core)
        self._network, self._workers, self._timer, self._threads = network, workers, timer, threads
        self._on_timer = partial(self.handle, ev.TimerFired())

    def handle(self, event: ev.Event) -> None:
        """An error leaves the core in an unknown state, so it stops the node, whichever thread brought the event."""
        errors: list[Exception] = []
        try:
            # The lock covers the instructions too, or two threads could publish an edge's chunks out of order.
            with self.lock:
                unlocked = [one for one in self._core.handle(event, now_ms()) if not self._carry_out(one, errors)]
        except Exception as error:
            self._threads.fail(error)
            raise self._threads.failure or error from error
        # These run outside the lock, because logging may block, and a stream's program may be slow or ask for a run.
        for one in unlocked:
            try:
                if isinstance(one, ev.Tell):
                    log.log(logging.WARNING if one.warning else logging.INFO, "%s: %s", self.node, one.text)
                else:
                    cast(RunTicket, cast(ev.Reply, one).ticket).program.on_reply(cast(ev.Reply, one))
            except Exception as error:
                errors.append(error)
        if errors:  # Fail only after the loop, so that all the other inputs still get their results.
            self._threads.fail(errors[0])

    def _carry_out(self, instruction: ev.Instruction, errors: list[Exception]) -> bool:
        """Returns False for an instruction that must wait until the lock is free. No other instruction blocks."""
        try:
            match instruction:
                case ev.Execute():
                    self._workers.execute(instruction)
                case Publish():
                    self._network.publish(instruction)
                case ev.SetTimer(due_ms):
                    self._timer.add(due_ms, self._on_timer, key="core")
                case ev.Follow(names):
                    self._network.follow(sorted(names))
                case ev.KillWorker():
                    self._workers.kill(instruction)
                case ev.Unload(model):
                    self._workers.unload(model)
                case _:
                    return False
        except Exception as error:
            errors.append(error)
        return True

    def drain(self) -> None:
        """Takes no more inputs, asks its peers to send no more, and returns when its work is done or time is up."""
        self.is_draining = True
        self.handle(ev.Draining())
        give_up_ms, idle_since_ms = now_ms() + MAX_DRAIN_MS, now_ms()
        # Wait a grace period for tokens that peers sent before they heard of the drain.
        while now_ms() < min(give_up_ms, idle_since_ms + DRAIN_GRACE_MS * self._network.connected + 1):
            time.sleep(0.01)
            with self.lock:
                is_idle = self._core.is_idle
            idle_since_ms = idle_since_ms if is_idle or self._threads.failure else now_ms()

    def stop(self) -> bool:
        """Ends each open request as `stopped`. Returns False if the loop was already stopped."""
        self.handle(ev.Stopping())
        with self.lock:
            was_running = not self.stopping.is_set()
            self.stopping.set()
        return was_running
