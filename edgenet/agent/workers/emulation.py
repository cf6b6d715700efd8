"""A worker of an emulated board. It does the real work, and then waits for as long as that board would have needed."""

import threading

from msgspec.structs import replace

from edgenet.agent.workers.engines import ModelEngines
from edgenet.agent.workers.operations import execute
from edgenet.clock import now_ms
from edgenet.fabric.core import events as ev
from edgenet.fabric.edge.emulated import Emulation

MAX_CATCH_UP_MS = 10.0


class EmulatedWorker:
    def __init__(self, emulation: Emulation, stopped: threading.Event) -> None:
        self._emulation, self._stopped, self._late_ms = emulation, stopped, 0.0

    def execute(self, order: ev.Execute, model: ModelEngines) -> tuple[ev.Outcome, ...]:
        """Decoding an input takes this machine's time. Stages and tokens' codecs take the emulated board's time."""
        started_ms, outcomes, stage = now_ms(), execute(order, model.engines), order.stage
        ran = [one for one in outcomes if isinstance(one, ev.Ran)]
        if isinstance(outcomes[0], ev.Packed) and stage and model.model_ms:
            self._wait_until(started_ms + self._emulation.stretch() * model.timings.codec(stage, order.codec).pack_ms)
        elif ran and model.model_ms:  # Such a board runs no batches, but several mosaics may share one input.
            stretch, packed = self._emulation.stretch(), order.handles[0].packed
            unpack_ms, share = sum(one.unpack_ms for one in ran), sum(one.share / one.batch for one in ran)
            if stage and packed:
                unpack_ms = stretch * model.timings.codec(stage, packed[0].codec).unpack_ms
            self._wait_until(started_ms + unpack_ms + stretch * share * model.timings.stage_ms[stage])
            elapsed_ms = max(0.0, now_ms() - started_ms - unpack_ms)
            times = {"elapsed_ms": elapsed_ms * ran[0].batch / len(ran), "unpack_ms": unpack_ms / len(ran)}
            return tuple(replace(one, **times, pack=None) if isinstance(one, ev.Ran) else one for one in outcomes)
        elif ran and (stretch := self._emulation.stretch()) > 1:  # The board matches this machine until it throttles.
            self._wait_until(now_ms() + (stretch - 1) * sum(one.elapsed_ms / one.batch for one in ran))
            return tuple(
                replace(one, elapsed_ms=stretch * one.elapsed_ms) if isinstance(one, ev.Ran) else one
                for one in outcomes
            )
        return outcomes

    def _wait_until(self, at_ms: float) -> None:
        """A wait that ends late shortens the next, so that a busy machine emulates the same speed as an idle one."""
        at_ms -= self._late_ms
        self._stopped.wait((at_ms - now_ms()) / 1000)
        self._late_ms = min(MAX_CATCH_UP_MS, max(0.0, now_ms() - at_ms))
