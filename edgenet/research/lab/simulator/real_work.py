"""A simulated fleet whose workers run the real models on the real inputs. Only the time that they take is modelled."""

from msgspec.structs import replace

from edgenet.agent.workers.operations import execute
from edgenet.bundle.mosaic import Mosaic
from edgenet.fabric.core import events as ev
from edgenet.model.engine.timings import Timings
from edgenet.research.lab.simulator.recorded import RecordedBoard, RecordedFleet

# Turning a picture into a model's input is taken to cost as much as reading a copy of that size.
_PREPARING = "resized"


class RealWorkFleet(RecordedFleet):
    """A camera's regions depend on its earlier answers and on the load, so their answers cannot be recorded."""

    def perform(self, board: RecordedBoard, work: ev.Execute) -> tuple[float, ev.Done]:
        model, stretch = board.models[work.model], board.emulation.stretch()
        engine, total_ms, timed = model.recording.engine, 0.0, list[ev.Outcome]()
        for handle, outcome in zip(work.handles, execute(work, [engine]), strict=True):
            share = engine.input_shape.load(handle.data.size) if isinstance(handle.data, Mosaic) else 1.0
            share = outcome.share if isinstance(outcome, ev.Ran) and handle.packed else share
            ms, outcome = _timed(work, handle, outcome, model.timings, share, stretch)
            total_ms, timed = total_ms + ms, [*timed, outcome]
        return total_ms, ev.Done(work.work, tuple(timed))


def _timed(
    work: ev.Execute, handle: ev.Handle, outcome: ev.Outcome, timings: Timings, share: float, stretch: float
) -> tuple[float, ev.Outcome]:
    """The outcome with the modelled times in place of this machine's; and how long it keeps the worker."""
    stage, unpack_ms = work.stage, 0.0
    # As on an emulated board, an input is decoded at this machine's speed, and a token at the board's.
    factor = share * stretch if stage else share
    if handle.packed and (stage or handle.packed[0].codec != "raw"):
        unpack_ms = factor * timings.codec(stage, handle.packed[0].codec).unpack_ms
    elif not (stage or handle.is_prepared):
        unpack_ms = factor * timings.codec(0, _PREPARING).unpack_ms
    match outcome:
        case ev.Ran():
            elapsed_ms = stretch * outcome.share * timings.stage_ms[stage]
            timed = replace(outcome, elapsed_ms=elapsed_ms, unpack_ms=unpack_ms, pack=None)
            return unpack_ms + elapsed_ms / outcome.batch, timed
        case ev.Prepared():
            return unpack_ms, replace(outcome, elapsed_ms=unpack_ms)
        case ev.Packed():
            return unpack_ms + factor * timings.codec(stage, work.codec).pack_ms, replace(outcome, decode_ms=unpack_ms)
    return unpack_ms, outcome
