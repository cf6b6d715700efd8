"""Runs one camera's frames through an engine in turn, with a guard over any student, as a source would."""

from collections.abc import Sequence

from edgenet.fabric.wire.messages import Verdict
from edgenet.fabric.wire.tensors import Tensors
from edgenet.model.engine.stages import Engine
from edgenet.model.tasks.guard import FRAME_MS


class FootagePlayer:
    def __init__(
        self, engine: Engine, thresholds: Sequence[float], fps: float | None = None, codec: str = "raw"
    ) -> None:
        self._engine, self._thresholds, self._codec = engine, thresholds, codec
        self._guard, self._gap_ms, self._number = engine.task.guard(), 1000 / fps if fps else FRAME_MS, 0
        self._warnings: list[str] = []

    def infer(self, tensors: Tensors) -> tuple[Tensors, Verdict | None]:
        if not (guard := self._guard):
            return self._engine.infer(tensors, self._thresholds, self._codec)
        number, verdict = self._number, None
        self._number += 1
        try:
            tensors, verdict = self._engine.infer(
                tensors,
                self._thresholds,
                self._codec,
                lambda first: guard.review(first, number, number * self._gap_ms, True),
            )
        finally:
            if (news := guard.learn(number, verdict)) and news[1]:
                self._warnings.append(f"At frame {number}, the scene {news[0]}")
        return tensors, verdict

    def take_warnings(self) -> list[str]:
        taken, self._warnings = self._warnings, []
        return taken
