"""An answer is one label for the whole picture."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgenet.bundle.manifest import Stage
from edgenet.fabric.wire.messages import Verdict
from edgenet.fabric.wire.results import Guess, Reason, Result
from edgenet.fabric.wire.tensors import Malformed, Tensors

_DOUBTS = {
    Reason.UNFAMILIAR: "the picture is unlike those that the model was built from",
    Reason.LOW_CONFIDENCE: "the best label's confidence is under policy.min_confidence",
}


@dataclass(frozen=True)
class Classification:
    labels: Sequence[str]
    stages: Sequence[Stage]
    top_k: int = 1
    min_confidence: float = 0.0

    @property
    def first_exit(self) -> int:
        return next((index for index, stage in enumerate(self.stages) if stage.logits), 0)

    def verdict(self, stage: int, tensors: Tensors) -> Verdict | None:
        """The confidence is the highest softmax probability, as in the thesis."""
        if not (logits := self.stages[stage].logits):
            return None
        scores = tensors[logits].ravel().astype(np.float64)
        label_of = self.stages[stage].classes or range(len(self.labels))
        if len(scores) != len(label_of):
            raise ValueError(f"exit {stage} gave {len(scores)} scores for {len(label_of)} labels")
        label = int(scores.argmax())
        if not math.isfinite(scores[label]):
            raise ValueError(f"exit {stage} gave scores that are not finite")
        odds = np.exp((scores - scores[label]) / self.stages[stage].temperature)
        confidence = 1 / float(odds.sum())
        others = (-scores).argsort(kind="stable")[1 : self.top_k].tolist()
        guesses = tuple((label_of[other], odds.item(other) * confidence) for other in others if label_of[other] >= 0)
        check = self.stages[stage].ood_score
        # The first model of a cascade may have classes that the bundle lacks. Such a class counts as unfamiliar.
        is_unfamiliar = label_of[label] < 0 or bool(check and not tensors[check].item() <= 0)
        return Verdict(stage, max(0, label_of[label]), confidence, guesses, is_unfamiliar)

    def _doubt(self, verdict: Verdict) -> Reason | None:
        if verdict.unfamiliar:
            return Reason.UNFAMILIAR
        return Reason.LOW_CONFIDENCE if verdict.confidence < self.min_confidence else None

    def exit_confidence(self, verdict: Verdict) -> float:
        return 0.0 if self._doubt(verdict) else verdict.confidence

    def outputs(self, stage: int, passed: Tensors) -> None:
        return None

    def check(self, verdict: Verdict) -> None:
        highest = max((verdict.label, *(label for label, _ in verdict.others)))
        if highest >= len(self.labels) or verdict.exit >= len(self.stages):
            raise Malformed("a verdict that this model cannot give")

    def is_answer(self, verdict: Verdict | None, outputs: Tensors | None) -> bool:
        return verdict is not None

    def agree(self, one: Verdict, other: Verdict) -> float:
        return one.label == other.label

    def fields(self, verdict: Verdict | None, outputs: Tensors | None) -> dict[str, Any]:
        if verdict is None:
            return {}
        guesses = ((verdict.label, verdict.confidence), *verdict.others)
        top = tuple(Guess(label=self.labels[label], confidence=round(share, 6)) for label, share in guesses)
        if doubt := self._doubt(verdict):
            return {
                "status": doubt.status,
                "reason": doubt.value,
                "detail": _DOUBTS[doubt],
                "exit": verdict.exit,
                "top": top,
            }
        return {**top[0], "exit": verdict.exit, "top": top}

    def is_right(self, result: Result) -> bool:
        return result.label == result.truth
