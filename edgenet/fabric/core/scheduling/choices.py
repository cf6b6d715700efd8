"""The protocol for schedulers that go by time: what they are asked, and what they may answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """A request that is about to run a stage."""

    stage: int
    # What the exit before that stage said; None if there is none.
    confidence: float | None
    # Infinite if there is no deadline.
    remaining_ms: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Choice:
    """A place where the stage would end before the deadline. Times are estimates, from now."""

    node: str
    # None on this node, where nothing is encoded.
    codec: str | None
    # The time in queues, on the link and at the node; and until that node is done with the request.
    wait_ms: float
    finish_ms: float
    # The share of the node's input queue that is taken.
    fill: float
    # What it takes of this node's own time to encode the token.
    encode_ms: float = 0.0


class Scheduler(Protocol):
    """Each node makes one. It is called under the agent's lock, and must not block."""

    def choose(self, step: Step, choices: Sequence[Choice]) -> Choice | None:
        """One of the choices; or None to answer with the last exit, or if there is none yet, to drop the input."""
