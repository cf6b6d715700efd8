"""A trained network with its exits, and the same cut into stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from edgenet.build.chain import Columns, Step, run_all, step_of
from edgenet.build.data import DataSet, Indices
from edgenet.build.survey import survey
from edgenet.bundle.manifest import PICTURE_INPUT
from edgenet.cut.parts import Part, split
from edgenet.errors import EdgenetError

CHECKED_PICTURES = 16


@dataclass(frozen=True)
class ExitNetwork:
    # Its outputs are each exit's logits, in order.
    model: ModelProto
    # Where each exit sits, as the user would name it.
    places: list[str]
    # The multiply-adds of the backbone as it came, which all compute is a share of.
    whole: int
    # The same logits from what was trained, by another route.
    expected: Callable[[NDArray[np.float32]], Columns]

    @property
    def logits(self) -> list[str]:
        return [tensor.name for tensor in self.model.graph.output]


@dataclass(frozen=True)
class Stages:
    parts: list[Part]
    logits: list[str]
    # The compute up to and including each exit.
    costs: list[float]

    def steps(self) -> list[Step]:
        return [step_of(part.model) for part in self.parts]

    def scores(self, data: DataSet, rows: Indices, title: str = "") -> Columns:
        return run_all(self.steps(), self.logits, data, rows, title)


def cut_at_exits(network: ExitNetwork, data: DataSet) -> Stages:
    logits = network.logits
    flow, costs = survey(network.model, {PICTURE_INPUT: data.batch(data.train[:1])})
    ends = [[name] for name in logits]
    # A late look at the picture's shape must not keep the picture itself in the token.
    needed = [flow.nodes[index] for index in sorted(flow.ancestors(logits))]
    ends[0] += [node.output[0] for node in needed if node.op_type == "Shape" and node.input[0] == PICTURE_INPUT]
    shares = [costs.up_to(logits[: index + 1]) / network.whole for index in range(len(logits))]
    stages = Stages(split(flow, ends), logits, shares)
    rows = data.validation[:CHECKED_PICTURES]
    require_close(stages.scores(data, rows), network.expected(data.batch(rows)), "The chained stages")
    return stages


def require_close(got: Sequence[NDArray[np.float32]], expected: Sequence[NDArray[np.float32]], what: str) -> None:
    for index, (one, other) in enumerate(zip(got, expected, strict=True)):
        gap, scale = float(np.abs(one - other).max()), float(np.abs(other).max())
        if not gap <= 1e-4 + 0.005 * scale:
            raise EdgenetError(
                f"{what} do not match the source model: output {index} is off by {gap:.3g} in {scale:.3g}."
            )
