"""The protocol that each kind of model implements, and the rule by which an input leaves at an exit."""

from typing import Any, Protocol

from edgenet.fabric.wire.messages import Verdict
from edgenet.fabric.wire.results import Result
from edgenet.fabric.wire.tensors import Tensors


class Task(Protocol):
    @property
    def first_exit(self) -> int:
        """The first stage after which there is an answer."""

    def verdict(self, stage: int, tensors: Tensors) -> Verdict | None:
        """Decodes the stage's exit, if it has one. Raises ValueError if the tensors hold no answer."""

    def exit_confidence(self, verdict: Verdict) -> float:
        """The confidence to compare with a threshold. It is 0 for an unusable verdict, so a later exit answers."""

    def outputs(self, stage: int, passed: Tensors) -> Tensors | None:
        """The tensors that return to the source as the answer if a request ends after this stage."""

    def check(self, verdict: Verdict) -> None:
        """Raises Malformed for a peer's verdict that this model cannot have given."""

    def is_answer(self, verdict: Verdict | None, outputs: Tensors | None) -> bool:
        """Whether a peer has sent all that a result needs."""

    def agree(self, one: Verdict, other: Verdict) -> float:
        """How closely two verdicts agree, from 0 to 1."""

    def fields(self, verdict: Verdict | None, outputs: Tensors | None) -> dict[str, Any]:
        """The fields of a `Result` that hold the answer, or that say why the model gives none."""

    def is_right(self, result: Result) -> bool:
        """Whether the result matches its truth, which must be known."""


def is_confident(confidence: float, threshold: float) -> bool:
    """The exit rule. A threshold of 1 turns its exit off."""
    return confidence > threshold


def leaves_at(task: Task, verdict: Verdict | None, threshold: float) -> bool:
    """`verdict` is None for a stage with no exit."""
    return verdict is not None and is_confident(task.exit_confidence(verdict), threshold)
