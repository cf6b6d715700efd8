"""Drives a stream's program on the calling thread, with no node. Each frame is answered before the next one comes."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import cast

from msgspec.structs import replace

from edgenet.bundle.arrays import Input
from edgenet.bundle.inputs import TooLarge
from edgenet.errors import InputError
from edgenet.fabric.core import events as ev
from edgenet.fabric.core.identity import LoadedModel
from edgenet.fabric.wire.results import Reason, Result
from edgenet.model.engine.process import RunFailed
from edgenet.model.engine.stages import Engine
from edgenet.model.tasks.task import leaves_at
from edgenet.streams.actions import Action, Answered, Frame
from edgenet.streams.guard import FRAME_MS
from edgenet.streams.program import StreamProgram


def failure(error: Exception) -> Result:
    reason = {TooLarge: Reason.TOO_LARGE, RunFailed: Reason.STAGE_FAILED}.get(type(error), Reason.BAD_INPUT)
    return Result(id="", input="", status=reason.status, reason=reason.value, detail=str(error))


def play(
    program: StreamProgram, frame: Frame, run: Callable[[ev.InputArrived], ev.Reply]
) -> tuple[Result, list[Action]]:
    """The frame's result, and what else the program asks for. `run` stands in for the core, and takes no time."""
    due, rest = deque(program.take(frame)), list[Action]()
    while not isinstance(action := due.popleft(), Answered):
        if isinstance(action, ev.InputArrived):
            due += program.hear(run(action), frame.clock_ms)
        else:
            rest.append(action)
    return action.result, rest


class InlineStream:
    """One camera's frames through an engine, with the guard over any student."""

    def __init__(
        self, engine: Engine, thresholds: Sequence[float], fps: float | None = None, codec: str = "raw"
    ) -> None:
        self._engine, self._thresholds, self._codec = engine, thresholds, codec
        self._model, self._program = LoadedModel("inline", engine.task, ()), StreamProgram()
        self._gap_ms, self._number = 1000 / fps if fps else FRAME_MS, 0
        self._warnings: list[str] = []

    def infer(self, data: Input) -> Result:
        """The result has only its status and its answer."""
        clock_ms = self._number * self._gap_ms
        result, rest = play(self._program, Frame("", data, clock_ms, clock_ms=clock_ms), self._run)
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
