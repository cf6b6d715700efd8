"""What the core knows of its own node, and of each model that the node's workers have loaded."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from edgenet.fabric.topology.schema import Policy
from edgenet.fabric.wire.tensors import CodecCost
from edgenet.model.tasks.task import Task


@dataclass(frozen=True)
class Identity:
    node: str
    boot: str
    # Workers run stages and codecs. Decoders are further threads that only decode large inputs.
    workers: int = 1
    decoders: int = 0


@dataclass(frozen=True)
class LoadedModel:
    id: str
    task: Task
    # Measured at warm-up; 0 for a stage that this node does not hold.
    stage_ms: tuple[float, ...]
    # For each stage whose input this node can produce: the codecs in which that input may be sent, with their costs.
    codecs: Sequence[Mapping[str, CodecCost]] = ()
    # For each stage: the worthwhile batch sizes, each with the batch's time as a multiple of one token's time.
    batch_costs: Sequence[Mapping[int, float]] = ()
    # How many of the node's workers run this model, counted from worker 0. None means all workers.
    workers: int | None = None
    provider: str = "cpu"
    precision: str = "fp32"
    onnxruntime: str = ""
    # True if the model runs in worker processes, which can be killed if they hang.
    is_isolated: bool = False
    # True if a small input takes as long as a whole one, so that it pays to run several as one.
    joins_inputs: bool = False


@dataclass(slots=True)
class Outlook:
    """What a run would meet on a node at one moment. A stream's program reads it to answer frames with no run."""

    node: str
    now_ms: float
    model: LoadedModel
    policy: Policy
    # 0 for a node with room to spare, rising to 1 for a node that is about to lose inputs.
    pressure: float
    # Gives an id for a result. Any thread may call it.
    new_id: Callable[[], str]


def chance_of(seed: int | None, node: str, use: object) -> random.Random:
    """Returns a separate random generator for each node and use, so that a draw from one never affects another."""
    return random.Random(None if seed is None else f"{seed}/{node}/{use}")
