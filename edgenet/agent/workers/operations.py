"""What a worker does with one `Execute`: decodes an input, runs a stage on a batch, or packs a token."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np
from msgspec.structs import replace

from edgenet.bundle.arrays import Input
from edgenet.clock import now_ms
from edgenet.errors import InputError
from edgenet.fabric.core import events as ev
from edgenet.fabric.wire.messages import Verdict
from edgenet.fabric.wire.results import Reason
from edgenet.fabric.wire.tensors import Malformed, Tensors, encode
from edgenet.model.engine.process import RunFailed
from edgenet.model.engine.stages import Carried, Engine

# A token up to this size is packed at once. Copying it is quicker than sending a `pack` order to a worker and back.
PACKED_AT_ONCE_BYTES = 128 << 10

_FAILURES = (InputError, RunFailed, Malformed, MemoryError)


def execute(order: ev.Execute, engines: Sequence[Engine]) -> tuple[ev.Outcome, ...]:
    """Returns an outcome for each of the order's handles. Raises ProcessEnded if the worker's process ends."""
    # A decoder needs no stage, so any engine will do.
    engine = engines[order.worker % len(engines)]
    if len(order.handles) > 1 and (outcomes := _run_batch(order, engine)):
        return outcomes
    return tuple([_execute_one(order, handle, engine) for handle in order.handles])


def _execute_one(order: ev.Execute, handle: ev.Handle, engine: Engine) -> ev.Outcome:
    try:
        if order.operation == "pack":
            return _pack(order, handle, engine)
        tensors, unpack_ms = _unpacked(engine, order.stage, handle)
        if order.operation == "prepare":
            return ev.Prepared(tensors, unpack_ms)
        started_ms = now_ms()
        passed, verdict = engine.run(order.stage, tensors, may_stay=True)
        elapsed_ms = now_ms() - started_ms
        if order.stage and not handle.packed:  # A cascade's later model decodes the input as a part of its first stage.
            elapsed_ms, unpack_ms = elapsed_ms + unpack_ms, 0.0
        ran = _ran(engine, order.stage, passed, verdict, elapsed_ms, unpack_ms)
        return ran if (share := engine.share_of(tensors)) == 1 else replace(ran, share=share)
    except InputError as error:
        return ev.Failed(Reason.BAD_INPUT, str(error))
    except _FAILURES as error:
        return ev.Failed(Reason.STAGE_FAILED, str(error) or "out of memory", isinstance(error, Malformed))


def _run_batch(order: ev.Execute, engine: Engine) -> tuple[ev.Outcome, ...]:
    """Returns no outcomes if the batch fails. The tokens then run one by one, so that only a bad token fails."""
    try:
        unpacked = [_unpacked(engine, order.stage, handle) for handle in order.handles]
        started_ms = now_ms()
        made = engine.run_batch(order.stage, [tensors for tensors, _ in unpacked])
    except _FAILURES:
        return ()
    elapsed_ms, pairs = now_ms() - started_ms, zip(made, unpacked, strict=True)
    return tuple(replace(_ran(engine, order.stage, *own, elapsed_ms, ms), batch=len(made)) for own, (_, ms) in pairs)


def _pack(order: ev.Execute, handle: ev.Handle, engine: Engine) -> ev.Packed:
    if order.stage:
        return ev.Packed(engine.pack(order.stage, cast(Carried, handle.data), order.codec))
    started_ms = now_ms()
    return ev.Packed(engine.pack_input(cast(Input, handle.data), order.codec), decode_ms=now_ms() - started_ms)


def _unpacked(engine: Engine, stage: int, handle: ev.Handle) -> tuple[Tensors, float]:
    """The stage's input tensors, and how long it took to make them."""
    if handle.is_prepared:
        return cast(Tensors, handle.data), 0.0
    started_ms = now_ms()
    if handle.data is None:
        tensors = engine.unpack(stage, handle.packed)
    else:
        tensors = (
            engine.receive(stage, cast(Carried, handle.data)) if stage else engine.prepare(cast(Input, handle.data))
        )
    return tensors, now_ms() - started_ms


def _ran(
    engine: Engine, stage: int, passed: Tensors, verdict: Verdict | None, elapsed_ms: float, unpack_ms: float
) -> ev.Ran:
    if (outputs := engine.task.outputs(stage, passed)) is not None:
        return ev.Ran(passed, verdict, elapsed_ms, unpack_ms, outputs=encode(outputs, "raw"))
    size = sum(one.nbytes if isinstance(one, np.ndarray) else PACKED_AT_ONCE_BYTES + 1 for one in passed.values())
    pack = partial(engine.pack, stage + 1, passed, "raw") if 0 < size <= PACKED_AT_ONCE_BYTES else None
    return ev.Ran(passed, verdict, elapsed_ms, unpack_ms, pack=pack)
