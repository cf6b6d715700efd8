"""What the core is told, and what it tells the threads around it to do.

Inputs and local tensors are `object`s here: the core holds them and hands them back, but never looks inside.
"""

from collections.abc import Callable, Mapping
from typing import Literal

from msgspec import Struct

from edgenet.fabric.core.identity import LoadedModel
from edgenet.fabric.core.scheduling.users import UsersScheduler
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.wire.envelopes import BrokerChanged, MessageArrived, Publish
from edgenet.fabric.wire.messages import Verdict, Vitals
from edgenet.fabric.wire.results import Reason, Result
from edgenet.fabric.wire.tensors import WireTensor

# Work, and what comes of it

Operation = Literal["prepare", "run", "pack"]


class Handle(Struct, frozen=True):
    """One token's data. A token that came over a link has only `packed`."""

    data: object
    packed: tuple[WireTensor, ...] = ()
    # At stage 0: `data` holds the model's input tensors, and is no longer the encoded input.
    is_prepared: bool = False


class Prepared(Struct, frozen=True):
    data: object
    elapsed_ms: float


class Ran(Struct, frozen=True):
    data: object
    verdict: Verdict | None
    # Of the stage alone, for the whole batch; and of decoding this token before it.
    elapsed_ms: float
    unpack_ms: float = 0.0
    # What goes home beside the verdict, if the request ends here.
    outputs: tuple[WireTensor, ...] | None = None
    # Gives `data` in the `raw` codec. It is set where that takes less time than asking a worker would.
    pack: Callable[[], tuple[WireTensor, ...]] | None = None
    # How many tokens ran together. If a batch fails, its tokens run one by one.
    batch: int = 1


class Packed(Struct, frozen=True):
    tensors: tuple[WireTensor, ...]
    # Of an input: the time to decode it and make the copy.
    decode_ms: float = 0.0


class Failed(Struct, frozen=True):
    reason: Reason
    detail: str
    # The token's fault, and none of this node's.
    is_malformed: bool = False


Outcome = Prepared | Ran | Packed | Failed


# Events


class InputArrived(Struct, frozen=True):
    """`ticket` comes back with the result. An input with no `scheduled_ms` waits until the node can take it."""

    ticket: object
    name: str
    data: object
    scheduled_ms: float | None
    # Set for an input that is known to be bad already, so that it still gets its one result.
    fault: tuple[Reason, str | None] | None = None
    # Empty for an input that comes from no stream.
    stream: str = ""
    # A live frame waits for room only until its stream has a newer one.
    is_live: bool = False
    # A name from `ModelSwitched`. Empty for the fleet's model.
    model: str = ""
    # Without a deadline, an input waits its turn, and only `give_up_s` cuts it short.
    has_deadline: bool = True
    # Its giver holds back while a few inputs wait, so the input is never dropped for want of room.
    giver_waits: bool = False
    # The memory that `data` takes.
    size: int = 0
    # The input must be decoded before the first stage, and a peer may be sent a reduced copy in its place.
    is_encoded: bool = False
    # The best answer so far. The request gives this one if it gets no better one.
    best: Verdict | None = None
    # The `request` of an `Interim`. This request then runs the next model, unless `best` is confident enough.
    follows: int | None = None

    @property
    def can_wait(self) -> bool:
        return self.is_live or self.scheduled_ms is None or not self.has_deadline


class Done(Struct, frozen=True):
    work: int
    # One for each of the work's handles.
    outcomes: tuple[Outcome, ...]


class WorkerLost(Struct, frozen=True):
    """The process that had this work has ended. Its worker runs that model again after `WorkerReady`."""

    work: int
    detail: str
    # It had ended before it was given the work, which is therefore not the cause.
    was_idle: bool = False


class WorkerReady(Struct, frozen=True):
    worker: int
    model: str


class ModelAdded(Struct, frozen=True):
    """From now on the model serves peers. For a model that is still here, this only calls off its retirement."""

    loaded: LoadedModel
    topology: Topology
    # The user's own.
    scheduler: UsersScheduler | None = None


class PolicyChanged(Struct, frozen=True):
    """The same nodes and shape under another policy. Adaptation starts again."""

    loaded: LoadedModel
    topology: Topology
    scheduler: UsersScheduler | None = None


class ModelSwitched(Struct, frozen=True):
    """New inputs go to this model. A request that is under way keeps the model that it started on."""

    model: str
    # By name, the models that streams have in its place. None of these is retired.
    named: Mapping[str, str] = {}


class ModelRetired(Struct, frozen=True):
    """Answered by `Unload` once neither this node nor its peers have work for the model."""

    model: str


class GossipDue(Struct, frozen=True):
    vitals: Vitals
    # What the threads have counted, to be told along with the core's own counts.
    counts: Mapping[str, int] = {}
    # The fields of `State` that only the threads know.
    fields: Mapping[str, object] = {}


class TimerFired(Struct, frozen=True):
    pass


class Draining(Struct, frozen=True):
    """Take no more inputs, have peers send no more, and finish what is here."""


class Stopping(Struct, frozen=True):
    pass


Event = (
    InputArrived
    | Done
    | WorkerLost
    | WorkerReady
    | MessageArrived
    | BrokerChanged
    | ModelAdded
    | PolicyChanged
    | ModelSwitched
    | ModelRetired
    | GossipDue
    | TimerFired
    | Draining
    | Stopping
)


# Instructions


class Execute(Struct, frozen=True):
    """Answered by `Done` or `WorkerLost` with the same `work`. A worker has one at a time.

    `prepare` decodes an input, `run` runs the stage on a batch, and `pack` encodes the stage's input in `codec`.
    """

    work: int
    worker: int
    model: str
    operation: Operation
    stage: int
    handles: tuple[Handle, ...]
    codec: str = ""


class KillWorker(Struct, frozen=True):
    """End the process in which this work has hung."""

    work: int
    worker: int
    model: str


class Unload(Struct, frozen=True):
    model: str


class Follow(Struct, frozen=True):
    """In a large fleet: the only nodes whose gossip and status are wanted."""

    names: tuple[str, ...]


class Accept(Struct, frozen=True):
    """An input that was waiting has been taken, and its latency counts from then."""

    ticket: object
    at_ms: float


class Deliver(Struct, frozen=True):
    ticket: object
    result: Result
    # What the exit said, of which the result was made.
    verdict: Verdict | None
    # When the request ended, which is where the result's latency stops.
    ended_ms: float


class Interim(Struct, frozen=True):
    """The first model of a cascade has answered. An `InputArrived` that `follows` the request must come back."""

    ticket: object
    request: int
    verdict: Verdict
    model: LoadedModel
    # Where the input's latency starts.
    arrived_ms: float


class Skip(Struct, frozen=True):
    """A live frame that will never be an input."""

    ticket: object


class SetTimer(Struct, frozen=True):
    """Replaces the one timer. Answered by TimerFired."""

    at_ms: float


class Tell(Struct, frozen=True):
    """Something for the log."""

    text: str
    warning: bool = False


# These go to whoever gave the input.
Reply = Accept | Interim | Deliver | Skip
Instruction = Execute | KillWorker | Unload | Publish | Follow | SetTimer | Tell | Reply
