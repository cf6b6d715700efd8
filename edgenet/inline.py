"""Drives a stream's program on the calling thread, with no node. Each frame is answered before the next one comes."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import cast

from msgspec.structs import replace

from edgenet.bundle.arrays import Input
from edgenet.bundle.inputs import NoRoom, TooLarge
from edgenet.errors import InputError
from edgenet.fabric.core import events as ev
from edgenet.fabric.core.identity import LoadedModel, Outlook
from edgenet.fabric.topology.schema import Policy
from edgenet.fabric.wire.results import Reason, Result
from edgenet.model.engine.process import RunFailed
from edgenet.model.engine.stages import Engine
from edgenet.model.tasks.task import leaves_at
from edgenet.streams.actions import Action, Answered, Frame
from edgenet.streams.guard import FRAME_MS
from edgenet.streams.program import StreamProgram

_POLICY = Policy()
_REASONS: dict[type, Reason] = {TooLarge: Reason.TOO_LARGE, NoRoom: Reason.QUEUE_FULL, RunFailed: Reason.STAGE_FAILED}


def reason_of(error: Exception) -> Reason:
    return _REASONS.get(type(error), Reason.BAD_INPUT)


def failure(error: Exception) -> Result:
    reason = reason_of(error)
    return Result(id="", input="", status=reason.status, reason=reason.value, detail=str(error))


def play(
    program: StreamProgram, frame: Frame, run: Callable[[ev.InputArrived], ev.Reply], outlook: Outlook | None = None
) -> tuple[Result, list[Action]]:
    """The frame's result, and what else the program asks for. `run` stands in for the core, and takes no time."""
    due, rest = deque(program.take(frame, outlook)), list[Action]()
    while not isinstance(action := due.popleft(), Answered):
        if isinstance(action, ev.InputArrived):
            due += program.hear(run(action), frame.clock_ms)
        else:
            rest.append(action)
    return action.result, rest


class InlineStream:
    """One camera's frames through an engine, with the guard over any student. `has_gate` adds a camera's gate."""

    def __init__(
        self,
        engine: Engine,
        thresholds: Sequence[float],
        fps: float | None = None,
        codec: str = "raw",
        has_gate: bool = False,
    ) -> None:
        self._engine, self._thresholds, self._codec = engine, thresholds, codec
        self._model = LoadedModel("", engine.task, (), joins_inputs=engine.joins_inputs)
        self._program = StreamProgram(is_video=has_gate)
        self._gap_ms, self._number = 1000 / fps if fps else FRAME_MS, 0
        self._warnings: list[str] = []

    def infer(self, data: Input, clock_ms: float | None = None) -> Result:
        """The result has only its status and its answer. Without `clock_ms`, the frames are evenly spaced."""
        clock_ms = self._number * self._gap_ms if clock_ms is None else clock_ms
        outlook = Outlook("", clock_ms, self._model, _POLICY, 0.0, str) if self._program.has_gate else None
        result, rest = play(self._program, Frame("", data, clock_ms, clock_ms=clock_ms), self._run, outlook)
        self._warnings += [
            f"Frame {self._number}: {one.text}" for one in rest if isinstance(one, ev.Tell) and one.warning
        ]
        self._number += 1
        return result

    def _run(self, run: ev.InputArrived) -> ev.Reply:
        engine, data, at_ms = self._engine, cast(Input, run.data), run.scheduled_ms or 0.0
        result, starts = Result(id="", input="", status="ok"), engine.manifest.model_starts
        tensors, verdict = None, run.best
        try:
            if run.follows is None:
                tensors, verdict = engine.infer(engine.prepare(data), self._thresholds, self._codec)
                if starts and verdict:
                    return ev.Interim(run.ticket, self._number, verdict, self._model, at_ms)
            elif not leaves_at(engine.task, verdict, self._thresholds[(first := min(starts)) - 1]):
                taken = engine.receive(first, data, self._codec)
                tensors, verdict = engine.infer(taken, self._thresholds, self._codec, first)
            result = replace(result, **engine.task.fields(verdict, tensors))
        except (InputError, RunFailed) as error:
            result, verdict = failure(error), None
        return ev.Deliver(run.ticket, result, verdict, at_ms)

    def take_warnings(self) -> list[str]:
        taken, self._warnings = self._warnings, []
        return taken
