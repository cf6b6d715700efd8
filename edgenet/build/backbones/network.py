"""A network in float32 and in the precision that it will run in; and the same cut into stages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto

from edgenet.build.backbones.chain import Columns, Step, run_all, step_of
from edgenet.build.backbones.survey import survey
from edgenet.build.backbones.timing import Stopwatch
from edgenet.build.compression.layers import Activation
from edgenet.build.data.pictures import DataSet, Indices
from edgenet.build.exits.taps import Tap
from edgenet.bundle.manifest import PICTURE_INPUT, Scale
from edgenet.errors import EdgenetError
from edgenet.fabric.wire.tensors import Tensors
from edgenet.model.cut.flow import Flow
from edgenet.model.cut.parts import Part, split, with_channels_last

CHECKED_PICTURES = 16
OWN_HEAD = "the backbone's head"


@dataclass(frozen=True)
class Network:
    # What agents run. Without int8, it is the float model itself.
    model: ModelProto
    float_model: ModelProto
    # For each tensor of the float model that `model` holds in 8 bits.
    quantised: Mapping[str, Activation] = field(default_factory=dict)

    @property
    def logits(self) -> list[str]:
        return [tensor.name for tensor in self.model.graph.output]

    @property
    def in_float(self) -> "Network":
        return Network(self.float_model, self.float_model)

    def holding(self, tensor: str) -> Activation:
        """Where `model` has a tensor of the float model."""
        return self.quantised.get(tensor, Activation(tensor))

    def cut(self, ends: Sequence[Sequence[str]], example: Tensors) -> tuple[list[Part], dict[str, Scale]]:
        """As `split`, with the scale of each quantised tensor that is passed on."""
        flow, costs = survey(self.model, example)
        # A late look at the picture's shape must not keep the picture itself in the token.
        needed = [flow.nodes[index] for index in sorted(flow.ancestors(name for names in ends for name in names))]
        looks = [node.output[0] for node in needed if node.op_type == "Shape" and node.input[0] == PICTURE_INPUT]
        parts = split(flow, [[*ends[0], *looks], *ends[1:]])
        passed = {name for part in parts for name in part.passes}
        scales = {
            one.name: replace(one.scale, channels_last=len(costs.seen[one.name].shape) == 4)
            for one in self.quantised.values()
            if one.scale and one.name in passed
        }
        # ONNX Runtime's integer kernels want that order. Any other would be transposed on both sides of each cut.
        moved = {name for name, scale in scales.items() if scale.channels_last}
        return [with_channels_last(part, moved) for part in parts], scales


@dataclass(frozen=True)
class ExitNetwork:
    # Its outputs are each exit's logits, in order.
    network: Network
    # With no early exits. All compute is a share of its time.
    backbone: ModelProto
    # Where each exit sits, as the user would name it.
    places: list[str]
    # The float model's logits from what was trained, by another route.
    expected: Callable[[NDArray[np.float32]], Columns]
    # The feature maps that exits were tried at, where those are known.
    taps: Sequence[Tap] = ()
    # For a small data set: the training pictures' truth, and their logits from exits that did not learn from them.
    cross_validated: tuple[Indices, Columns] | None = None


@dataclass(frozen=True)
class Stages:
    parts: list[Part]
    logits: list[str]
    scales: dict[str, Scale]
    # Each exit's out-of-distribution score, or none.
    checks: Sequence[str] = ()

    @classmethod
    def of(cls, network: Network, example: Tensors, checks: Sequence[str] = ()) -> "Stages":
        ends = [[name, *checks[index : index + 1]] for index, name in enumerate(network.logits)]
        parts, scales = network.cut(ends, example)
        return cls(parts, network.logits, scales, checks)

    @property
    def int8(self) -> list[int]:
        return [index for index, part in enumerate(self.parts) if is_quantised(part.model)]

    def steps(self) -> list[Step]:
        return [step_of(part.model) for part in self.parts]

    def scores(self, data: DataSet, rows: Indices, title: str = "") -> Columns:
        return run_all(self.steps(), self.logits, data, rows, title)

    def costs(self, backbone: ModelProto, stopwatch: Stopwatch) -> list[float]:
        """The time up to and including each exit, as a share of the backbone's."""
        *stage_ms, whole_ms = stopwatch.ms([*(part.model for part in self.parts), backbone])
        return [round(ms / whole_ms, 5) for ms in accumulate(stage_ms)]


def exit_costs(network: Network, stopwatch: Stopwatch) -> tuple[list[float], list[float]]:
    """For each output, the backbone's time up to its head, and the head's own. The last output is the backbone's."""
    flow, (*exits, own) = Flow(network.model), network.logits
    trunk, ends = flow.ancestors([own]), []
    for name in exits:
        reads = {read for index in flow.ancestors([name]) - trunk for read in flow.reads[index]}
        ends += [sorted(read for read in reads & flow.activations if flow.producer.get(read) in trunk), [name]]
    parts, _ = network.cut([*ends, [own]], stopwatch.example)
    times = stopwatch.ms([part.model for part in parts])
    whole_ms = sum(times[::2])
    return [ms / whole_ms for ms in accumulate(times[::2])], [ms / whole_ms for ms in (*times[1::2], 0.0)]


def is_quantised(model: ModelProto) -> bool:
    """Whether any layer's weights are in 8 bits, or are made so when it runs."""
    graph, kinds = model.graph, (TensorProto.INT8, TensorProto.UINT8)
    rounded = {node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    return any(len(one.dims) > 1 and (one.data_type in kinds or one.name in rounded) for one in graph.initializer)


def require_close(
    got: Sequence[NDArray[np.float32]], expected: Sequence[NDArray[np.float32]], what: str, share: float = 0.005
) -> None:
    for index, (one, other) in enumerate(zip(got, expected, strict=True)):
        gap, scale = float(np.abs(one - other).max()), float(np.abs(other).max())
        if not gap <= 1e-4 + share * scale:
            raise EdgenetError(
                f"{what} do not match the source model: output {index} is off by {gap:.3g} in {scale:.3g}."
            )
