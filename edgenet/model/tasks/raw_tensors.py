"""An answer is the model's output tensors, whatever they mean. Such a model has no early exits."""

from dataclasses import dataclass
from typing import Any

from edgenet.fabric.wire.messages import Verdict
from edgenet.fabric.wire.results import Result
from edgenet.fabric.wire.tensors import Malformed, Tensors


@dataclass(frozen=True)
class RawTensors:
    stage_count: int

    @property
    def first_exit(self) -> int:
        return self.stage_count - 1

    def verdict(self, stage: int, tensors: Tensors) -> None:
        return None

    def exit_confidence(self, verdict: Verdict) -> float:
        return 0.0

    def outputs(self, stage: int, passed: Tensors) -> Tensors | None:
        return passed if stage == self.stage_count - 1 else None

    def check(self, verdict: Verdict) -> None:
        raise Malformed("a verdict from a model that has no exits")

    def is_answer(self, verdict: Verdict | None, outputs: Tensors | None) -> bool:
        return outputs is not None

    def agree(self, one: Verdict, other: Verdict) -> float:
        return one == other

    def fields(self, verdict: Verdict | None, outputs: Tensors | None) -> dict[str, Any]:
        return {} if outputs is None else {"outputs": dict(outputs)}

    def is_right(self, result: Result) -> bool:
        return False
