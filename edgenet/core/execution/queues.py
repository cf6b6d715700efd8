"""A node's two bounded queues of tokens."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from edgenet.wire import messages
from edgenet.wire.messages import Token
from edgenet.wire.tensors import WireTensor


@dataclass(slots=True, eq=False)
class Job:
    """A token while it is on this node."""

    token: Token
    expires_ms: float
    # The picture or the exact tensors. None for a token that came over a link and has only its packed ones.
    data: object = None
    # An upper bound on the token's size on the wire, once its tensors are packed.
    size: int = 0
    # The peer whose credit it holds, and how much of it.
    sender: str = ""
    held_bytes: int = 0
    # How it is to leave and, if a dispatcher has chosen that already, for which peer.
    codec: str = "raw"
    target: str = ""

    @property
    def stage(self) -> int:
        return self.token.stage

    def hold_packed(self, tensors: tuple[WireTensor, ...]) -> None:
        header = len(messages.pack(self.token))
        self.size = header + sum(len(tensor.data) + 4 * len(tensor.name) + 160 for tensor in tensors) + 32
        self.token = replace(self.token, tensors=tensors)


class JobQueue:
    """First in, first out. A job stays in its queue while it runs, so going round again never needs a new place."""

    def __init__(self, stage_count: int) -> None:
        self.size = 0
        self._jobs: deque[Job] = deque()
        self.by_stage = [0] * stage_count

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs)

    @property
    def full(self) -> bool:
        return len(self._jobs) >= self.size

    def has_room_for(self, stage: int) -> bool:
        """A full queue still takes one job of each stage it lacks, so that deeper work can always drain."""
        return not self.full or not self.by_stage[stage]

    def add(self, job: Job) -> None:
        self._jobs.append(job)
        self.by_stage[job.stage] += 1

    def remove(self, job: Job) -> None:
        self._jobs.remove(job)
        self.by_stage[job.stage] -= 1


def first_of(jobs: Iterator[Job]) -> Job | None:
    return next(jobs, None)
