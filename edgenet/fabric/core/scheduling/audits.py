"""Runs a sample of inputs through every stage beside the real work, for the accuracy floor."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgenet.fabric.core import events as ev
from edgenet.fabric.core.scheduling.agreement import Agreement
from edgenet.fabric.wire.messages import Verdict

# Audits get BUSY_SHARE of a busy node's time, so that the floor stays known under constant load. They get URGENT_SHARE
# while the floor is in doubt and the node is overloaded: knowing the floor sooner is then worth losing some inputs.
BUSY_SHARE, URGENT_SHARE = 0.1, 0.5
# The most finished audits to keep whose request is still open or was dropped. The oldest is forgotten first.
MAX_UNANSWERED = 64


@dataclass(slots=True)
class _Audit:
    request: int
    # The input of the audit's next stage.
    data: object
    verdicts: list[Verdict | None]
    # The answer that the audited request got.
    answer: Verdict | None = None


class Audits:
    """Runs one audit at a time. Each audit takes the newest input, however easy or hard that input is."""

    def __init__(self, agreement: Agreement, stage_count: int) -> None:
        self.agreement, self._stage_count = agreement, stage_count
        self._next: _Audit | None = None
        self._running: _Audit | None = None
        # By request, the last exit's verdict of each audit that ended before its request did.
        self._ended: dict[int, Verdict] = {}
        self._owed_ms, self._share = 0.0, BUSY_SHARE
        self._was_short = False

    def offer(self, request: int, data: object, earlier: Sequence[Verdict | None] = ()) -> None:
        """`earlier` has a verdict for each stage before the request's first, where the audit also starts."""
        self._next = _Audit(request, data, list(earlier))

    def answered(self, request: int, answer: Verdict) -> None:
        if last := self._ended.pop(request, None):
            self.agreement.add_answer(answer, last)
        for audit in (self._next, self._running):
            if audit and audit.request == request:
                audit.answer = answer

    def worked(self, elapsed_ms: float, is_overloaded: bool) -> None:
        self._share = URGENT_SHARE if is_overloaded and self.agreement.is_in_doubt else BUSY_SHARE
        self._owed_ms = min(elapsed_ms, self._owed_ms + self._share * elapsed_ms)

    def start(self, is_idle: bool) -> tuple[int, ev.Handle] | None:
        """The stage to run next and its input, if an audit's turn has come."""
        if not is_idle and self._owed_ms <= 0:
            return None
        if self._running is None:
            self._running, self._next = self._next, None
        return (len(audit.verdicts), ev.Handle(audit.data)) if (audit := self._running) else None

    def end(self, outcome: ev.Outcome | None, is_idle: bool) -> list[ev.Instruction]:
        """Takes the outcome of an audit's stage. `outcome` is None if the worker was lost."""
        audit, self._running = self._running, None
        if audit is None or not isinstance(outcome, ev.Ran):
            return []
        self._owed_ms -= 0 if is_idle else (1 - self._share) * (outcome.unpack_ms + outcome.elapsed_ms)
        audit.verdicts.append(outcome.verdict)
        if len(audit.verdicts) < self._stage_count:
            audit.data, self._running = outcome.data, audit
            return []
        if outcome.verdict and audit.answer:
            self.agreement.add_answer(audit.answer, outcome.verdict)
        elif outcome.verdict:
            self._ended[audit.request] = outcome.verdict
            if len(self._ended) > MAX_UNANSWERED:
                del self._ended[next(iter(self._ended))]
        news: list[ev.Instruction] = []
        if self.agreement.add(audit.verdicts):
            news.append(
                ev.Tell("The scene has changed: early answers agree less. Raising the thresholds.", warning=True)
            )
        if self.agreement.is_short and not self._was_short:
            text = f"Only {self.agreement.measured:.0%} of answers agree with the last exit, at the highest thresholds."
            news.append(ev.Tell(f"{text} Raise policy.threshold.", warning=True))
        self._was_short = self.agreement.is_short
        return news
