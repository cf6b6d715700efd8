"""Holds a network both in float32 and in the precision that it will run in, and cuts the network into stages."""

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
    # The model that agents run. Without int8, this is `float_model`.
    model: ModelProto
    float_model: ModelProto
    # Maps the name of a float tensor to its 8-bit version in `model`.
    quantised: Mapping[str, Activation] = field(default_factory=dict)

    @property
    def logits(self) -> list[str]:
        return [tensor.name for tensor in self.model.graph.output]

    @property
    def in_float(self) -> "Network":
        return Network(self.float_model, self.float_model)

    def holding(self, tensor: str) -> Activation:
        """Returns the tensor in `model` that corresponds to a tensor of the float model."""
        return self.quantised.get(tensor, Activation(tensor))

    def cut(self, ends: Sequence[Sequence[str]], example: Tensors) -> tuple[list[Part], dict[str, Scale]]:
        """Cuts the model as `split` does. Also returns the scale of each quantised tensor that crosses a cut."""
        flow, costs = survey(self.model, example)
        # Compute the picture's shape in the first stage, so that the token need not carry the picture for that.
        needed = [flow.nodes[index] for index in sorted(flow.ancestors(name for names in ends for name in names))]
        looks = [node.output[0] for node in needed if node.op_type == "Shape" and node.input[0] == PICTURE_INPUT]
        parts = split(flow, [[*ends[0], *looks], *ends[1:]])
        passed = {name for part in parts for name in part.passes}
        scales = {
            one.name: replace(one.scale, channels_last=len(costs.seen[one.name].shape) == 4)
            for one in self.quantised.values()
            if one.scale and one.name in passed
        }
        # ONNX Runtime's integer kernels use channels-last order. Any other order costs two transposes at each cut.
        moved = {name for name, scale in scales.items() if scale.channels_last}
        return [with_channels_last(part, moved) for part in parts], scales


@dataclass(frozen=True)
class ExitNetwork:
    # The network's outputs are the exits' logits, in order.
    network: Network
    # The network without early exits. Compute is always given as a share of this model's time.
    backbone: ModelProto
    # Where each exit sits, as the user would name it.
    places: list[str]
    # Computes the float model's expected logits from the trained torch modules, to check the ONNX graph against.
    expected: Callable[[NDArray[np.float32]], Columns]
    # The feature maps that were candidates for an exit, if they are known.
    taps: Sequence[Tap] = ()
    # For a small data set: the training pictures' labels, and each exit's out-of-fold logits for those pictures.
    cross_validated: tuple[Indices, Columns] | None = None


@dataclass(frozen=True)
class Stages:
    parts: list[Part]
    logits: list[str]
    scales: dict[str, Scale]
    # The name of each exit's out-of-distribution score. Empty if the exits have no such check.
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
        """Returns the time up to and including each exit, as a share of the backbone's time."""
        *stage_ms, whole_ms = stopwatch.ms([*(part.model for part in self.parts), backbone])
        return [round(ms / whole_ms, 5) for ms in accumulate(stage_ms)]


def exit_costs(network: Network, stopwatch: Stopwatch) -> tuple[list[float], list[float]]:
    """Returns two lists: the backbone's time up to each output's head, and the time of each head itself.

    Times are shares of the whole backbone's time. The last output is the backbone's own.
    """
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
    """Whether any layer's weights are stored in 8 bits, or are quantised at run time."""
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
