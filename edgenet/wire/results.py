"""The one outcome that each input gets, as it appears in `results.jsonl`, on the results topic and in Python."""

from enum import Enum
from typing import Literal

from msgspec import Struct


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
