"""Watches a source's results of the last minute, so that `doctor` can report a node that is up but does not answer."""

import threading
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass

from edgenet.errors import names
from edgenet.fabric.wire.messages import StreamState
from edgenet.fabric.wire.results import ANSWERED, Reason, Result

WINDOW_MS, SAMPLE_MS = 60_000.0, 1000.0
# Unanswered inputs are reported when they reach both this count and this share of all inputs.
LEAST_UNANSWERED, LEAST_SHARE = 5, 0.1
# A stream is starved if frames have come, but no answer, for this time plus this many deadlines.
STARVED_MS, STARVED_DEADLINES = 5000.0, 3
_ANSWER = "answer"


@dataclass(slots=True)
class _Progress:
    answers: int = 0
    frames: int = 0
    # When the first and the last frame since the last answer came.
    first_ms: float | None = None
    last_ms: float = 0.0


class OutcomeWatch:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Counts since the start: all results by reason (or `_ANSWER`), and the answers by stream.
        self._totals, self._answers = Counter[str](), Counter[str]()
        self._samples: deque[tuple[float, Counter[str]]] = deque()
        self._streams: dict[str, _Progress] = {}

    def __call__(self, result: Result) -> None:
        with self._lock:
            if result.status in ANSWERED:
                self._totals[_ANSWER] += 1
                self._answers[result.stream or ""] += 1
            elif result.reason not in (Reason.PACED, Reason.SHED):  # The user's policy asks for these drops.
                self._totals[result.reason or ""] += 1

    def troubles(self, streams: Mapping[str, StreamState], deadline_ms: float, now_ms: float) -> dict[str, str]:
        """Returns a text for each of `doctor`'s kinds of finding. Call it often, because it also takes the samples."""
        with self._lock:
            patience_ms = STARVED_MS + STARVED_DEADLINES * deadline_ms
            starved = [name for name, state in streams.items() if self._is_starved(name, state, patience_ms, now_ms)]
            text = f"Frames come from {names(starved)}, but none has been answered for over {patience_ms / 1000:.0f} s."
            return {"inputs_unanswered": self._unanswered(now_ms), "stream_unanswered": text if starved else ""}

    def _unanswered(self, now_ms: float) -> str:
        samples = self._samples
        if not samples or now_ms - samples[-1][0] >= SAMPLE_MS:
            samples.append((now_ms, self._totals.copy() if samples else Counter()))
        while now_ms - samples[0][0] > WINDOW_MS:
            samples.popleft()
        recent = self._totals - samples[0][1]
        total = recent.total()
        count = total - recent.pop(_ANSWER, 0)
        if count < max(LEAST_UNANSWERED, LEAST_SHARE * total):
            return ""
        reasons = ", ".join(f"{reason} {times:,}" for reason, times in recent.most_common())
        return f"{count:,} of its {total:,} inputs of the last minute got no answer: {reasons}."

    def _is_starved(self, name: str, state: StreamState, patience_ms: float, now_ms: float) -> bool:
        progress, frames = self._streams.setdefault(name, _Progress()), state.frames - state.thinned
        if progress.answers != self._answers[name]:
            progress.answers, progress.first_ms = self._answers[name], None
        elif frames > progress.frames:
            progress.first_ms, progress.last_ms = progress.first_ms or now_ms, now_ms
        progress.frames = frames
        if progress.first_ms is not None and now_ms - progress.last_ms > WINDOW_MS:
            progress.first_ms = None
        return progress.first_ms is not None and now_ms - progress.first_ms > patience_ms
