"""What a worker does with one `Execute`: decodes a picture, runs a stage on a batch, or packs a token."""

import threading
from typing import cast

import numpy as np
from msgspec.structs import replace

from edgenet.agent.workers.engines import ModelEngines
from edgenet.bundle.arrays import Input
from edgenet.bundle.manifest import ORIGINAL
from edgenet.clock import now_ms
from edgenet.errors import InputError
from edgenet.fabric.core import events as ev
from edgenet.fabric.edge.emulated import Emulation
from edgenet.fabric.wire.messages import Verdict
from edgenet.fabric.wire.results import Reason
from edgenet.fabric.wire.tensors import Malformed, Tensors, encode
from edgenet.model.engine.process import RunFailed
from edgenet.model.engine.stages import Engine

MAX_CATCH_UP_MS = 10.0
# Copying so many bytes takes less time than a `pack` would need to get here and back.
PACKED_AT_ONCE_BYTES = 128 << 10

_FAILURES = (InputError, RunFailed, Malformed, MemoryError)


class Operations:
    """Each worker has its own. All of its methods let ProcessEnded through."""

    def __init__(self, stopped: threading.Event, emulation: Emulation) -> None:
        self._stopped, self._emulation, self._late_ms = stopped, emulation, 0.0

    def execute(self, order: ev.Execute, model: ModelEngines) -> tuple[ev.Outcome, ...]:
        # A decoder needs no stage, so any engine will do.
        engine = model.engines[order.worker % len(model.engines)]
        if len(order.handles) > 1 and (outcomes := self._run_batch(order, engine)):
            return outcomes
        each: list[ev.Outcome] = []
        for handle in order.handles:
            try:
                if order.operation == "run":
                    each.append(self._run(order, handle, engine, model))
                elif order.operation == "pack":
                    each.append(self._pack(order, handle, engine, model))
                else:
                    each.append(ev.Prepared(*_unpacked(engine, 0, handle)))
            except InputError as error:
                each.append(ev.Failed(Reason.BAD_INPUT, str(error)))
            except _FAILURES as error:
                each.append(ev.Failed(Reason.STAGE_FAILED, str(error) or "out of memory", isinstance(error, Malformed)))
        return tuple(each)

    def _run(self, order: ev.Execute, handle: ev.Handle, engine: Engine, model: ModelEngines) -> ev.Ran:
        stage, started_ms = order.stage, now_ms()
        tensors, unpack_ms = _unpacked(engine, stage, handle)
        passed, verdict = engine.run(stage, tensors, may_stay=True)
        stretch = self._emulation.stretch()
        if model.model_ms:  # An emulated board decodes a picture as fast as this machine, but not a token.
            if stage and handle.packed:
                unpack_ms = stretch * model.timings.codec(stage, handle.packed[0].codec).unpack_ms
            self._wait_until(started_ms + unpack_ms + stretch * model.timings.stage_ms[stage])
        else:
            self._stretch(started_ms + unpack_ms, stretch)
        elapsed_ms = max(0.0, now_ms() - started_ms - unpack_ms)
        return _ran(
            engine, stage, passed, verdict, elapsed_ms, unpack_ms, may_pack=order.codec == "raw" and not model.model_ms
        )

    def _run_batch(self, order: ev.Execute, engine: Engine) -> tuple[ev.Outcome, ...]:
        """Nothing if it fails. Its tokens then run one by one, so that a bad one fails alone."""
        try:
            unpacked = [_unpacked(engine, order.stage, handle) for handle in order.handles]
            started_ms = now_ms()
            made = engine.run_batch(order.stage, [tensors for tensors, _ in unpacked])
        except _FAILURES:
            return ()
        self._stretch(started_ms, self._emulation.stretch())
        elapsed_ms = now_ms() - started_ms
        pairs = zip(made, unpacked, strict=True)
        each = (
            _ran(engine, order.stage, *own, elapsed_ms, ms, may_pack=order.codec == "raw") for own, (_, ms) in pairs
        )
        return tuple(replace(ran, batch=len(made)) for ran in each)

    def _pack(self, order: ev.Execute, handle: ev.Handle, engine: Engine, model: ModelEngines) -> ev.Packed:
        started_ms = now_ms()
        if order.stage == 0:
            packed = engine.pack_input(cast(Input, handle.data), order.codec)
            return ev.Packed(packed, decode_ms=now_ms() - started_ms)
        packed = engine.pack(order.stage, cast(Tensors, handle.data), order.codec)
        if model.model_ms:
            pack_ms = model.timings.codec(order.stage, order.codec).pack_ms
            self._wait_until(started_ms + self._emulation.stretch() * pack_ms)
        return ev.Packed(packed)

    def _stretch(self, started_ms: float, times: float) -> None:
        """For a board that is as quick as this machine until it throttles."""
        if times > 1:
            self._wait_until(started_ms + times * (now_ms() - started_ms))

    def _wait_until(self, at_ms: float) -> None:
        """A wait that ends late shortens the next, so that a busy machine emulates the same speed as an idle one."""
        at_ms -= self._late_ms
        self._stopped.wait((at_ms - now_ms()) / 1000)
        self._late_ms = min(MAX_CATCH_UP_MS, max(0.0, now_ms() - at_ms))


def _unpacked(engine: Engine, stage: int, handle: ev.Handle) -> tuple[Tensors, float]:
    """The stage's input tensors, and how long it took to make them."""
    if handle.data is not None and (stage or handle.is_prepared):
        return cast(Tensors, handle.data), 0.0
    started_ms = now_ms()
    tensors = engine.unpack(stage, handle.packed) if handle.data is None else engine.prepare(cast(Input, handle.data))
    return tensors, now_ms() - started_ms


def _ran(
    engine: Engine,
    stage: int,
    passed: Tensors,
    verdict: Verdict | None,
    elapsed_ms: float,
    unpack_ms: float,
    may_pack: bool,
) -> ev.Ran:
    if (outputs := engine.task.outputs(stage, passed)) is not None:
        return ev.Ran(passed, verdict, elapsed_ms, unpack_ms, outputs=encode(outputs, "raw"))
    is_small = (
        may_pack
        and ORIGINAL not in passed
        and all(isinstance(one, np.ndarray) for one in passed.values())
        and 0 < sum(array.nbytes for array in passed.values()) <= PACKED_AT_ONCE_BYTES
    )
    return ev.Ran(
        passed, verdict, elapsed_ms, unpack_ms, packed=engine.pack(stage + 1, passed, "raw") if is_small else None
    )
