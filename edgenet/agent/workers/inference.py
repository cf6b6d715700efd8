"""The inference thread: carries out the core's orders on the engine, one at a time."""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import cast

from edgenet.bundle.arrays import Input
from edgenet.bundle.manifest import Bundle
from edgenet.clock import now_ms
from edgenet.core import events as ev
from edgenet.core.peers.exchange import Identity
from edgenet.engine.sessions import Processor, RunFailed
from edgenet.engine.stages import Engine
from edgenet.engine.timings import Timings, recorded_timings
from edgenet.errors import InputError
from edgenet.topology.fleet import Topology
from edgenet.topology.schema import CODECS
from edgenet.wire.results import Reason
from edgenet.wire.tensors import CodecCost, Malformed, Tensors, encode

MAX_CATCH_UP_MS = 10.0


def identity_of(topology: Topology, bundle: Bundle, node: str, boot: str, timings: Timings) -> Identity:
    held = topology.stages(node)
    stage_ms = tuple(ms if stage in held else 0.0 for stage, ms in enumerate(timings.stage_ms))
    return Identity(node, boot, bundle.model_id, bundle.manifest.labels, stage_ms, codecs=timings.codecs)


class Inference:
    def __init__(self, topology: Topology, bundle: Bundle, node: str, threads: int | None) -> None:
        own, held, model_ms = topology.file.nodes[node], topology.stages(node), topology.emulation(node).model_ms
        self.processor = Processor(own.providers, own.precision, own.threads or threads)
        self.engine = Engine(bundle, self.processor, held)
        self.engine.top_k = topology.file.outputs.top_k
        self._model_ms, self._recorded = model_ms, recorded_timings(bundle) if model_ms else None
        # How many times slower the emulated device is than this machine.
        self.slowdown = model_ms / sum(self._recorded.stage_ms) if model_ms and self._recorded else 1.0
        self._time(topology.codecs)
        self.warnings = list(self.engine.warnings)
        if model_ms and (real_ms := model_ms / self.slowdown) > model_ms:
            self.warnings.append(f"emulate.model_ms is {model_ms:g}, but this machine needs {real_ms:.3g} ms.")
        if topology.deadline_ms and 0 in held and (first_ms := self.timings.stage_ms[0]) > topology.deadline_ms / 1.2:
            text = f"Stage 0 takes {first_ms:.0f} ms here, and the deadline is {topology.deadline_ms:g} ms."
            self.warnings.append(f"{text} Raise policy.deadline_ms, or set it to 0.")
        self._orders: queue.SimpleQueue[ev.RunStage | ev.PackTensors | None] = queue.SimpleQueue()
        self._stopped = threading.Event()
        self._late_ms = 0.0
        self._output_stage = None if bundle.manifest.labels else bundle.stage_count - 1

    def _time(self, codecs: Sequence[str]) -> None:
        self._timed = set(codecs)
        measured = self._recorded.only(codecs) if self._recorded else Timings.of(self.engine, codecs)
        self.timings = measured.slowed(self._model_ms) if self._model_ms else measured

    def costs_of(self, codecs: Sequence[str]) -> list[dict[str, CodecCost]]:
        """Times first those that the node did not start with."""
        if not self._timed.issuperset(codecs):
            self._time(CODECS)
        return self.timings.only(codecs).codecs

    def order(self, work: ev.RunStage | ev.PackTensors) -> None:
        self._orders.put(work)

    def run(self, report: Callable[[ev.Event], None]) -> None:
        while work := self._orders.get():
            try:
                event = self._run_stage(work) if isinstance(work, ev.RunStage) else self._pack(work)
            except InputError as error:
                event = ev.WorkFailed(Reason.BAD_INPUT, str(error))
            except (RunFailed, Malformed, MemoryError) as error:
                event = ev.WorkFailed(Reason.STAGE_FAILED, str(error) or "out of memory", isinstance(error, Malformed))
            report(event)

    def _run_stage(self, work: ev.RunStage) -> ev.Event:
        started_ms, slow = now_ms(), self.timings
        if work.data is None:
            tensors = self.engine.unpack(work.stage, work.packed)
        else:
            tensors = cast(Tensors, work.data) if work.stage else self.engine.prepare(cast(Input, work.data))
        decode_ms = 0.0 if work.stage else now_ms() - started_ms
        passed, verdict = self.engine.run(work.stage, tensors)
        if self._model_ms:
            unpack_ms = slow.codec(work.stage, work.packed[0].codec).unpack_ms if work.stage and work.packed else 0.0
            self._wait_until(started_ms + decode_ms + unpack_ms + slow.stage_ms[work.stage])
        outputs = encode(passed, "raw") if work.stage == self._output_stage else None
        return ev.StageFinished(passed, verdict, now_ms() - started_ms, outputs, decode_ms)

    def _pack(self, work: ev.PackTensors) -> ev.Event:
        started_ms = now_ms()
        if work.stage == 0:
            packed = self.engine.pack_input(cast(Input, work.data), work.codec)
            return ev.TensorsPacked(packed, decode_ms=now_ms() - started_ms)
        packed = self.engine.pack(work.stage, cast(Tensors, work.data), work.codec)
        if self._model_ms:
            self._wait_until(started_ms + self.timings.codec(work.stage, work.codec).pack_ms)
        return ev.TensorsPacked(packed)

    def _wait_until(self, at_ms: float) -> None:
        """A wait that ends late shortens the next, so that a busy machine emulates the same speed as an idle one."""
        at_ms -= self._late_ms
        self._stopped.wait((at_ms - now_ms()) / 1000)
        self._late_ms = min(MAX_CATCH_UP_MS, max(0.0, now_ms() - at_ms))

    def stop(self) -> None:
        self._stopped.set()
        self._orders.put(None)
