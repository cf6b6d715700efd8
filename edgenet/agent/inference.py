"""The inference thread: carries out the core's orders on the engine, one at a time."""

import queue
import threading
from collections.abc import Callable
from typing import cast

from edgenet.agent.alarms import now_ms
from edgenet.bundle.arrays import Input
from edgenet.bundle.manifest import Bundle
from edgenet.core import events as ev
from edgenet.engine.sessions import Processor, RunFailed
from edgenet.engine.slowdown import Slowdown
from edgenet.engine.stages import Engine
from edgenet.errors import InputError
from edgenet.topology.fleet import Topology
from edgenet.wire.results import Reason
from edgenet.wire.tensors import Malformed, Tensors, encode

MAX_CATCH_UP_MS = 10.0


class Inference:
    def __init__(self, topology: Topology, bundle: Bundle, node: str, threads: int | None) -> None:
        own, held, model_ms = topology.file.nodes[node], topology.stages(node), topology.emulation(node).model_ms
        processor = Processor(own.providers, own.precision, own.threads or threads)
        self.engine = Engine(bundle, processor, held, time_all=bool(model_ms))
        self._slowdown = Slowdown(self.engine, model_ms, topology.codec) if model_ms else None
        times = (self._slowdown or self.engine).stage_ms
        self.stage_ms = tuple(ms if stage in held else 0.0 for stage, ms in enumerate(times))
        self.warnings = list(self.engine.warnings)
        if self._slowdown and self._slowdown.factor < 1:
            real_ms = sum(self.engine.stage_ms)
            self.warnings.append(f"emulate.model_ms is {model_ms:g}, but this machine needs {real_ms:.3g} ms.")
        self._orders: queue.SimpleQueue[ev.RunStage | ev.PackTensors | None] = queue.SimpleQueue()
        self._stopped = threading.Event()
        self._late_ms = 0.0
        self._output_stage = None if bundle.manifest.labels else bundle.stage_count - 1

    def order(self, work: ev.RunStage | ev.PackTensors) -> None:
        self._orders.put(work)

    def run(self, report: Callable[[ev.Event], None]) -> None:
        while work := self._orders.get():
            try:
                event = self._run_stage(work) if isinstance(work, ev.RunStage) else self._pack(work)
            except InputError as error:
                event = ev.WorkFailed(Reason.BAD_INPUT, str(error))
            except (RunFailed, Malformed, MemoryError) as error:
                event = ev.WorkFailed(Reason.STAGE_FAILED, str(error) or "out of memory")
            report(event)

    def _run_stage(self, work: ev.RunStage) -> ev.Event:
        started_ms, slow = now_ms(), self._slowdown
        if work.stage == 0:
            tensors = self.engine.prepare(cast(Input, work.data))
        elif work.data is None:
            tensors = self.engine.unpack(work.stage, work.packed)
        else:
            tensors = cast(Tensors, work.data)
        passed, verdict = self.engine.run(work.stage, tensors)
        if slow:
            unpack_ms = slow.unpack_ms[work.stage] if work.data is None else 0.0
            self._wait_until(started_ms + unpack_ms + slow.stage_ms[work.stage])
        outputs = encode(passed, "raw") if work.stage == self._output_stage else None
        return ev.StageFinished(passed, verdict, now_ms() - started_ms, outputs)

    def _pack(self, work: ev.PackTensors) -> ev.Event:
        started_ms = now_ms()
        packed = self.engine.pack(work.stage, cast(Tensors, work.data), work.codec)
        if self._slowdown:
            self._wait_until(started_ms + self._slowdown.pack_ms[work.stage])
        return ev.TensorsPacked(packed)

    def _wait_until(self, at_ms: float) -> None:
        """A wait that ends late shortens the next, so that a busy machine emulates the same speed as an idle one."""
        at_ms -= self._late_ms
        self._stopped.wait((at_ms - now_ms()) / 1000)
        self._late_ms = min(MAX_CATCH_UP_MS, max(0.0, now_ms() - at_ms))

    def stop(self) -> None:
        self._stopped.set()
        self._orders.put(None)
