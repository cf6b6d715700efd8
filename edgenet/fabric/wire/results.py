"""The one outcome that each input gets, as it appears in `results.jsonl`, on the results topic and in Python."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, Literal, TypedDict

import msgspec
from msgspec import Struct

MAX_TOPIC_BYTES = 1_000_000
# The statuses of a result that a model has had its say on.
ANSWERED = ("ok", "degraded", "unknown")
_LATE = b',"late":true}'


class Reason(str, Enum):
    """Why a result is not `ok`. docs/results.md explains each."""

    QUEUE_FULL = "queue_full"
    PACED = "paced"
    SHED = "shed"
    DEADLINE = "deadline"
    GAVE_UP = "gave_up"
    NO_ROUTE = "no_route"
    STAGE_FAILED = "stage_failed"
    STOPPED = "stopped"
    BAD_INPUT = "bad_input"
    TOO_LARGE = "too_large"
    NO_RESULT = "no_result"
    UNFAMILIAR = "unfamiliar"
    LOW_CONFIDENCE = "low_confidence"

    @property
    def status(self) -> Literal["unknown", "error", "dropped"]:
        """Of a result that has this reason and no answer."""
        if self in (Reason.UNFAMILIAR, Reason.LOW_CONFIDENCE):
            return "unknown"
        return "error" if self in (Reason.BAD_INPUT, Reason.TOO_LARGE) else "dropped"


class Guess(TypedDict):
    label: str
    confidence: float


# Left, top, right and bottom, in pixels of the upright frame.
PixelBox = tuple[int, int, int, int]


class _Tracked(TypedDict, total=False):
    # On a stream with events.
    track: int


class DetectedObject(_Tracked):
    label: str
    confidence: float
    box: PixelBox


class Result(Struct, frozen=True, kw_only=True):
    id: str
    input: str
    status: Literal["ok", "degraded", "dropped", "error", "unknown"]
    reason: str | None = None
    detail: str | None = None
    label: str | None = None
    confidence: float | None = None
    exit: int | None = None
    top: tuple[Guess, ...] = ()
    # From a detector. They are `reused` from an earlier frame if nothing has changed since.
    frame_size: tuple[int, int] | None = None
    objects: tuple[DetectedObject, ...] | None = None
    reused: bool = False
    # In place of a label, from a model that is no classifier: arrays in Python, nested lists in JSON.
    outputs: dict[str, Any] | None = None
    path: tuple[str, ...] = ()
    latency_ms: float = 0.0
    model: str = ""
    truth: str | None = None
    # The source that took the input and, in a run, when it arrived, in seconds from the run's start.
    node: str = ""
    arrival_s: float | None = None
    # For a stream's frame: when it reached the node, by the node's clock, in ISO 8601.
    stream: str | None = None
    frame_time: str | None = None


# Arrays become lists. Whatever else a dataflow actor returns that JSON has no type for becomes its text.
to_json = msgspec.json.Encoder(enc_hook=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)).encode


def topic_warning(outputs: Mapping[str, Any]) -> str:
    """For a model whose outputs are like these, if the results topic would leave them out."""
    sample = Result(id="", input="", status="ok", outputs=dict(outputs))
    if _with_outputs(sample):
        return ""
    values = sum(array.size for array in outputs.values())
    return (
        f"The model's outputs have {values:,} values, which is over the results topic's {MAX_TOPIC_BYTES:,} bytes. "
        "Only results_log and Python get them. If it is a detector, `edgenet model import` gives its boxes instead."
    )


def _with_outputs(result: Result) -> bytes | None:
    values = sum(array.size for array in (result.outputs or {}).values())
    return payload if values <= MAX_TOPIC_BYTES // 2 and len(payload := to_json(result)) <= MAX_TOPIC_BYTES else None


def for_topic(result: Result) -> bytes:
    """A broker disconnects a client whose packet is too large, so the largest outputs are left out."""
    if payload := _with_outputs(result):
        return payload
    detail = f"the outputs are over the topic's limit of {MAX_TOPIC_BYTES:,} bytes"
    return to_json(msgspec.structs.replace(result, outputs=None, detail=detail))


def marked_late(payload: bytes) -> bytes:
    """A result or an event that has waited for a broker says so. A snapshot stays as it is."""
    return payload[:-1] + _LATE if payload.startswith(b"{") and not payload.endswith(_LATE) else payload
