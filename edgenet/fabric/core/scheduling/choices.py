"""The interface of time-based schedulers: what a scheduler is asked, and what it may answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """A request that is about to run a stage."""

    stage: int
    # The confidence of the exit before that stage. None if there is no such exit.
    confidence: float | None
    # Infinite if there is no deadline.
    remaining_ms: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Choice:
    """A place where the stage would end before the deadline. Times are estimates, from now."""

    node: str
    # None on this node, where nothing is encoded.
    codec: str | None
    # `wait_ms` is the time in queues, on the link and at the node. `finish_ms` is the time until the node is done.
    wait_ms: float
    finish_ms: float
    # The share of the node's input queue that is taken.
    fill: float
    # The time that this node would spend encoding the token.
    encode_ms: float = 0.0


class Scheduler(Protocol):
    """Each node makes one instance. The scheduler is called under the agent's lock, and must not block."""

    def choose(self, step: Step, choices: Sequence[Choice]) -> Choice | None:
        """Returns one of the choices, or None to answer with the latest exit. Before any exit, None drops the input."""
