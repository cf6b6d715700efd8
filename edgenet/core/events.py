"""What the core is told, and what it tells the threads around it to do.

Pictures and local tensors are `object`s here: the core holds them and hands them back, but never looks inside.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from edgenet.bundle.arrays import held_bytes
from edgenet.core.scheduling.choices import Scheduler
from edgenet.topology.fleet import Topology
from edgenet.wire.envelopes import BrokerChanged, MessageArrived, Publish
from edgenet.wire.messages import Verdict, Vitals
from edgenet.wire.results import Reason, Result
from edgenet.wire.tensors import CodecCost, WireTensor


@dataclass(frozen=True, slots=True)
class InputArrived:
    """`ticket` comes back with the result. An input with no `scheduled_ms` waits until the node can take it."""

    ticket: object
    name: str
    data: object
    scheduled_ms: float | None
    # Set for an input that is known to be bad already, so that it still gets its one result.
    fault: tuple[Reason, str] | None = None
    # The live stream that it is a frame of. It then waits for room only until that stream has a newer one.
    stream: str | None = None

    @property
    def size(self) -> int:
        return held_bytes(self.data)


@dataclass(frozen=True, slots=True)
class StageFinished:
    data: object
    verdict: Verdict | None
    elapsed_ms: float
    # From the last stage of a model that is no classifier.
    outputs: tuple[WireTensor, ...] | None = None
    # Of stage 0: the part of `elapsed_ms` that went into decoding the input.
    decode_ms: float = 0.0


@dataclass(frozen=True, slots=True)
class TensorsPacked:
    tensors: tuple[WireTensor, ...]
    # Of an input: the time to decode it and make the copy.
    decode_ms: float = 0.0


@dataclass(frozen=True, slots=True)
class WorkFailed:
    reason: Reason
    detail: str
    # The token's fault, and none of this node's.
    is_malformed: bool = False


@dataclass(frozen=True, slots=True)
class GossipDue:
    vitals: Vitals
    # What the threads have counted, to be told along with the core's own counts.
    counts: dict[str, int] = field(default_factory=dict)
    # The fields of `State` that only the threads know.
    fields: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class PolicyChanged:
    """The same nodes and shape under another policy. Adaptation starts again."""

    topology: Topology
    codecs: Sequence[Mapping[str, CodecCost]] = ()
    scheduler: Scheduler | None = None


@dataclass(frozen=True, slots=True)
class TimerFired:
    pass


@dataclass(frozen=True, slots=True)
class Draining:
    """Take no more inputs, have peers send no more, and finish what is here."""


@dataclass(frozen=True, slots=True)
class Stopping:
    pass


Event = (
    InputArrived
    | StageFinished
    | TensorsPacked
    | WorkFailed
    | MessageArrived
    | BrokerChanged
    | GossipDue
    | PolicyChanged
    | TimerFired
    | Draining
    | Stopping
)


@dataclass(frozen=True, slots=True)
class RunStage:
    """On `packed` if the token came over a link, else on `data`. Answered by StageFinished or WorkFailed."""

    stage: int
    data: object
    packed: tuple[WireTensor, ...] = ()


@dataclass(frozen=True, slots=True)
class PackTensors:
    """Encodes the input of `stage` for a link. Answered by TensorsPacked or WorkFailed."""

    stage: int
    data: object
    codec: str


@dataclass(frozen=True, slots=True)
class Follow:
    """In a large fleet: the only nodes whose gossip and status are wanted."""

    names: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Accept:
    """An input that was waiting has been taken, and its latency counts from now."""

    ticket: object


@dataclass(frozen=True, slots=True)
class Deliver:
    ticket: object
    result: Result
    # Requests are numbered from 0 as they are taken, and each gets one of these.
    number: int


@dataclass(frozen=True, slots=True)
class Skip:
    """A live frame that will never be an input."""

    ticket: object


@dataclass(frozen=True, slots=True)
class SetTimer:
    """Replaces the one timer. Answered by TimerFired."""

    at_ms: float


@dataclass(frozen=True, slots=True)
class Tell:
    """Something for the log."""

    text: str
    warning: bool = False


Instruction = RunStage | PackTensors | Publish | Follow | Accept | Deliver | Skip | SetTimer | Tell
