"""Runs a sample of inputs through every stage beside the real work, for the accuracy floor."""

from edgenet.core import events as ev
from edgenet.core.scheduling.agreement import Agreement
from edgenet.wire.messages import Verdict

# The share of a busy node's time that audits get, so that the floor is still known under constant load; and their
# share while the floor is in doubt and the node is overloaded, when knowing it sooner is worth some inputs.
BUSY_SHARE, URGENT_SHARE = 0.1, 0.5


class Audits:
    """One at a time, on the newest input, which is chosen before anything is known of it."""

    def __init__(self, agreement: Agreement, stage_count: int) -> None:
        self.agreement, self._stage_count = agreement, stage_count
        self._next: object = None
        self._data: object = None
        self._verdicts: list[Verdict | None] = []
        self._owed_ms, self._share = 0.0, BUSY_SHARE
        self._was_short = False

    def offer(self, data: object) -> None:
        self._next = data

    def worked(self, elapsed_ms: float, is_overloaded: bool) -> None:
        self._share = URGENT_SHARE if is_overloaded and self.agreement.is_in_doubt else BUSY_SHARE
        self._owed_ms = min(elapsed_ms, self._owed_ms + self._share * elapsed_ms)

    def start(self, is_idle: bool) -> tuple[int, ev.Handle] | None:
        """The stage to run next and its input, if an audit's turn has come."""
        if not is_idle and self._owed_ms <= 0:
            return None
        if self._data is None:
            self._data, self._next, self._verdicts = self._next, None, []
        return None if self._data is None else (len(self._verdicts), ev.Handle(self._data))

    def end(self, outcome: ev.Outcome | None, is_idle: bool) -> list[ev.Instruction]:
        """None if the worker was lost."""
        self._data = None
        if not isinstance(outcome, ev.Ran):
            return []
        self._owed_ms -= 0 if is_idle else (1 - self._share) * (outcome.unpack_ms + outcome.elapsed_ms)
        self._verdicts.append(outcome.verdict)
        if len(self._verdicts) < self._stage_count:
            self._data = outcome.data
            return []
        news: list[ev.Instruction] = []
        if self.agreement.add(self._verdicts):
            news.append(
                ev.Tell("The scene has changed: early answers agree less. Raising the thresholds.", warning=True)
            )
        if self.agreement.is_short and not self._was_short:
            text = f"Only {self.agreement.measured:.0%} of answers agree with the last exit, at the highest thresholds."
            news.append(ev.Tell(f"{text} Raise policy.threshold.", warning=True))
        self._was_short = self.agreement.is_short
        return news
