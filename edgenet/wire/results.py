"""The one outcome that each input gets, as it appears in `results.jsonl`, on the results topic and in Python."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, Literal

from msgspec import Struct

from edgenet.wire.messages import Verdict


class Reason(str, Enum):
    """Why a result is not `ok`. docs/results.md explains each."""

    QUEUE_FULL = "queue_full"
    PACED = "paced"
    DEADLINE = "deadline"
    GAVE_UP = "gave_up"
    NO_ROUTE = "no_route"
    STAGE_FAILED = "stage_failed"
    STOPPED = "stopped"
    BAD_INPUT = "bad_input"
    TOO_LARGE = "too_large"
    NO_RESULT = "no_result"

    @property
    def status(self) -> Literal["error", "dropped"]:
        """Of a result that has this reason and no answer."""
        return "error" if self in (Reason.BAD_INPUT, Reason.TOO_LARGE) else "dropped"


class Result(Struct, frozen=True, kw_only=True):
    id: str
    input: str
    status: Literal["ok", "degraded", "dropped", "error"]
    reason: str | None = None
    detail: str | None = None
    label: str | None = None
    confidence: float | None = None
    exit: int | None = None
    path: tuple[str, ...] = ()
    latency_ms: float = 0.0
    model: str = ""
    truth: str | None = None
    # The source that took the input and, in a run, when it arrived, in seconds from the run's start.
    node: str = ""
    arrival_s: float | None = None


def answer_fields(verdict: Verdict | None, labels: Sequence[str]) -> dict[str, Any]:
    """The fields of a `Result` that hold what an exit said."""
    if verdict is None:
        return {}
    return {"label": labels[verdict.label], "confidence": round(verdict.confidence, 6), "exit": verdict.exit}
