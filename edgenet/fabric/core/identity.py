"""What the core knows of its own node, and of each model that the node's workers have loaded."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from edgenet.fabric.wire.tensors import CodecCost
from edgenet.model.tasks.task import Task


@dataclass(frozen=True)
class Identity:
    node: str
    boot: str
    # How many run stages and codecs; and how many only decode large inputs, beside those.
    workers: int = 1
    decoders: int = 0


@dataclass(frozen=True)
class LoadedModel:
    id: str
    task: Task
    # Measured at warm-up; 0 for a stage that this node does not hold.
    stage_ms: tuple[float, ...]
    # For each stage's input, as far as this node can make it: the codecs that it may leave in.
    codecs: Sequence[Mapping[str, CodecCost]] = ()
    # For each stage, the sizes of batch that pay, each with its time as a multiple of one token's.
    batch_costs: Sequence[Mapping[int, float]] = ()
    # It runs on the first so many of the node's workers. None for all.
    workers: int | None = None
    provider: str = "cpu"
    precision: str = "fp32"
    onnxruntime: str = ""
    # It runs in worker processes, which can be ended if they hang.
    is_isolated: bool = False


def chance_of(seed: int | None, node: str, use: object) -> random.Random:
    """A generator for each node and use, so that one more draw here changes nothing there."""
    return random.Random(None if seed is None else f"{seed}/{node}/{use}")
