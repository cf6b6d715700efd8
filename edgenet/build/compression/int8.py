"""Quantises the backbone to static int8, as far as validation shows that this costs little accuracy."""

import math
from collections.abc import Collection, Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, numpy_helper

from edgenet.build.backbones.chain import run_all, step_of
from edgenet.build.backbones.network import Network
from edgenet.build.backbones.scores import SCORES
from edgenet.build.backbones.survey import with_outputs
from edgenet.build.compression.equalisation import equalise
from edgenet.build.compression.layers import Activation
from edgenet.build.compression.ranges import measure_ranges
from edgenet.build.compression.rounding import round_weights
from edgenet.build.data.pictures import DataSet, Indices
from edgenet.build.exits.frontier import MARGIN_ERRORS
from edgenet.build.exits.taps import Tap, add_features
from edgenet.build.progress import Notes, say, track
from edgenet.build.recipe import Heads
from edgenet.bundle.manifest import PICTURE_INPUT, Scale
from edgenet.errors import InputError
from edgenet.fabric.wire.tensors import Tensors
from edgenet.model.cut.flow import Flow
from edgenet.model.cut.graft import PREFIX, Graft
from edgenet.model.engine.process import RunFailed
from edgenet.model.engine.quantise import quantise

CALIBRATION_PICTURES = 128
# The numbers of pictures for finding the sections that int8 harms most, and for a linear probe.
HARM_PICTURES, PROBE_PICTURES = 64, 2000
SECTIONS = 8


def calibration_pictures(data: DataSet) -> Iterator[Tensors]:
    return ({PICTURE_INPUT: data.batch([row])} for row in data.train[:CALIBRATION_PICTURES])


class Quantiser:
    def __init__(self, model: ModelProto, taps: Sequence[Tap], data: DataSet, keeps_head: bool) -> None:
        """Accuracy is measured with the backbone's head if that is kept. A linear probe stands in for a new head."""
        say("Quantising the backbone")
        self._taps, self._data, self._keeps_head = taps, data, keeps_head
        self._float = equalise(model, calibration_pictures(data))
        for place, node in enumerate(self._float.graph.node):  # The quantiser knows a node only by its name.
            node.name = f"{PREFIX}node{place}"
        self._flow = Flow(self._float)
        ranges = measure_ranges(self._float, calibration_pictures(data), (tap.tensor for tap in taps))
        self._ranges = {name: (one.low, one.high) for name, one in ranges.items()}
        self._rounded: dict[bool, ModelProto] = {}

    def choose(self, allowed_loss: float, notes: Notes) -> Network:
        """Quantises every layer if that loses at most `allowed_loss`, or else keeps the worst sections in float32."""
        in_float = Network(self._float, self._float)
        wanted = self._right(in_float, "Scoring the float backbone")
        try:
            for per_channel, sections in self._attempts(in_float):
                network = self._quantised(per_channel, set().union(*sections))
                got = self._right(network, "Scoring the int8 backbone")
                margin = 0.0 if self._keeps_head else MARGIN_ERRORS * math.sqrt((got != wanted).sum()) / len(got)
                is_kept = wanted.mean() - got.mean() - margin <= allowed_loss
                judge = "The backbone" if self._keeps_head else "A linear probe"
                figures = f"{got.mean():.1%} in int8 and {wanted.mean():.1%} in float32"
                say(f"{judge} scores {figures}: {'kept' if is_kept else 'too low'}")
                if is_kept:
                    if sections:
                        share = sum(map(len, sections)) / len(self._flow.nodes)
                        notes.warn(f"{share:.0%} of the layers stay in float32, because int8 cost too much accuracy.")
                    return network
            notes.warn("No stage is int8, because that cost too much accuracy. --max-accuracy-loss sets the limit.")
        except (RunFailed, InputError) as error:
            notes.warn(f"No stage is int8, because the backbone cannot be quantised: {error}")
        return in_float

    def _attempts(self, in_float: Network) -> Iterator[tuple[bool, list[set[str]]]]:
        """Yields the settings to try: whether weights get per-channel scales, and the sections to leave in float32."""
        yield True, []
        rows = self._data.validation[:HARM_PICTURES]
        exact = self._outputs(in_float, rows)

        def harm(per_channel: bool, skipped: Collection[str]) -> float:
            return float(((self._outputs(self._quantised(per_channel, skipped), rows) - exact) ** 2).mean())

        if not (per_channel := harm(True, ()) <= harm(False, ())):
            yield False, []
        sections = self._sections()
        every = set().union(*sections)
        harms = [harm(per_channel, every - one) for one in track(sections, "Finding the layers that int8 harms")]
        worst = [sections[index] for index in np.argsort(harms)[::-1]]
        yield from ((per_channel, worst[:count]) for count in (1, 2, 4, 6) if count < len(worst))

    def _sections(self) -> list[set[str]]:
        """Divides the nodes' names into a few consecutive sections, each of which ends at a tap or at the scores."""
        step = math.ceil(len(self._taps) / SECTIONS)
        ends = [*(tap.tensor for tap in self._taps[:-1][step - 1 :: step]), SCORES]
        within = [{self._flow.nodes[index].name for index in self._flow.ancestors([end])} for end in ends]
        return [names - before for before, names in zip([set(), *within], within, strict=False)]

    def _quantised(self, per_channel: bool, skipped: Collection[str]) -> Network:
        if per_channel not in self._rounded:
            self._rounded[per_channel] = round_weights(self._float, calibration_pictures(self._data), per_channel)
        nodes, tapped = self._flow.nodes, {tap.tensor for tap in self._taps}
        # Eight bits are too coarse for logits, on which thresholds depend.
        floats = {*skipped, *[node.name for node in nodes if node.op_type in ("Conv", "Gemm", "MatMul")][-1:]}
        # Skip activations that read a tap. The quantiser would fold them into the layer before, removing the tap.
        floats |= {node.name for node in nodes if node.op_type in ("Relu", "Clip") and node.input[0] in tapped}
        model = deepcopy(self._rounded[per_channel])
        unrounded = {name for node in nodes if node.name in floats for name in node.input}
        for weight, exact in zip(model.graph.initializer, self._float.graph.initializer, strict=True):
            if weight.name in unrounded:
                weight.CopyFrom(exact)
        example = next(calibration_pictures(self._data))
        model = quantise(model, example, self._ranges, per_channel, sorted(floats))
        _take_shape_from_input(model)
        return Network(model, self._float, _quantised_tensors(model))

    def _outputs(self, network: Network, rows: Indices, title: str = "") -> NDArray[Any]:
        graft, name, last = Graft(network.model), SCORES, self._taps[-1]
        if not self._keeps_head:
            name = add_features(graft, last, network.holding(last.tensor), Heads(grid=1, hidden=0)).name
        (column,) = run_all([step_of(with_outputs(graft.model, [name]))], [name], self._data, rows, title)
        return column.reshape(len(rows), -1)

    def _right(self, network: Network, title: str) -> NDArray[np.bool_]:
        rows = self._data.validation[: None if self._keeps_head else PROBE_PICTURES]
        outputs, truth = self._outputs(network, rows, title), self._data.truth[rows]
        right: NDArray[np.bool_] = (outputs if self._keeps_head else _probe(outputs, truth)).argmax(axis=1) == truth
        return right


def _probe(features: NDArray[Any], truth: Indices) -> NDArray[Any]:
    """Returns each picture's leave-one-out scores from a ridge regression."""
    deviation = features.std(axis=0)
    rows = ((features - features.mean(axis=0)) / (deviation + 0.25 * deviation.mean() + 1e-6)).astype(np.float64)
    gram = rows.T @ rows
    solved = np.linalg.solve(gram + (gram.diagonal().mean() / 3 + 1e-6) * np.eye(len(gram)), rows.T)
    wanted = (truth[:, None] == np.arange(truth.max() + 1)).astype(np.float64)
    leverage = (rows * solved.T).sum(axis=1, keepdims=True) + 1 / len(rows)
    left_out: NDArray[Any] = wanted - (wanted - wanted.mean(axis=0) - rows @ (solved @ wanted)) / (1 - leverage)
    return left_out


def _quantised_tensors(model: ModelProto) -> dict[str, Activation]:
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    found = {}
    for node in model.graph.node:
        if node.op_type == "QuantizeLinear" and len(node.input) == 3 and stored.keys() >= {*node.input[1:]}:
            step, zero = (stored[name] for name in node.input[1:])
            if zero.data_type == TensorProto.UINT8 and math.prod(zero.dims) == 1:
                scale = Scale(scale=numpy_helper.to_array(step).item(), zero_point=numpy_helper.to_array(zero).item())
                found[node.input[0]] = Activation(node.output[0], scale)
    return found


def _take_shape_from_input(model: ModelProto) -> None:
    """Makes Shape nodes read the picture itself. Otherwise a token would have to carry the quantised picture."""
    copies = {PICTURE_INPUT}
    for node in model.graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear") and node.input[0] in copies:
            copies.add(node.output[0])
        elif node.op_type == "Shape" and node.input[0] in copies:
            node.input[0] = PICTURE_INPUT
