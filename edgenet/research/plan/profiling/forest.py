"""Predicts layers' times on a node from its calibration, by random forest (Li et al., 2023)."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from msgspec.structs import astuple
from sklearn.ensemble import RandomForestRegressor

from edgenet.build.backbones.survey import survey
from edgenet.bundle.manifest import Bundle
from edgenet.errors import InputError, names
from edgenet.fabric.wire.tensors import Tensors
from edgenet.research.plan.profile import Calibration
from edgenet.research.plan.profiling.layers import Layer, LayerKind, layers_of, plain_layer
from edgenet.research.plan.routes import Floats

MIN_ROWS = 20
_FIELDS = len(Layer._fields)

log = logging.getLogger("edgenet")


class Forest:
    """Trees cannot extrapolate beyond the times that they have seen, so the forest learns the time per unit of work."""

    def __init__(self, node: str, calibration: Calibration) -> None:
        rows, self._now = calibration.rows, astuple(calibration.now)
        if len(rows) < MIN_ROWS or any(
            len(row) != _FIELDS + len(self._now) + 1 or min(row[1:_FIELDS]) < 1 for row in rows
        ):
            raise InputError(f"The calibration of {node} is damaged, or has under {MIN_ROWS} layers. Make it again.")
        layers = [Layer(*map(int, row[:_FIELDS])) for row in rows]
        features = [_features(layer, row[_FIELDS:-1]) for layer, row in zip(layers, rows, strict=True)]
        times = np.maximum([row[-1] for row in rows], 1e-3)
        self._trees = RandomForestRegressor(200, max_features=0.5, random_state=0)
        self._trees.fit(features, np.log(times / _work(layers)))

    def ms(self, layers: Sequence[Layer]) -> Floats:
        return np.asarray(
            np.exp(self._trees.predict([_features(layer, self._now) for layer in layers])) * _work(layers)
        )


def _work(layers: Sequence[Layer]) -> Floats:
    """Touching a value takes about as long as ten multiply-adds, and starting a layer as long as 200,000."""
    return np.array([layer.steps + 10 * layer.values + 200_000 for layer in layers], float)


def _features(layer: Layer, conditions: Sequence[float]) -> list[float]:
    widths = (layer.channels_in // layer.groups, layer.channels_out // layer.groups, layer.channels_out)
    alignments = [min(32, width & -width) for width in widths]
    fills = [width / (-(-width // 16) * 16) for width in widths]
    sizes = [layer.places, layer.weights, layer.steps, layer.values, layer.steps / layer.values]
    return [*layer, *widths[:2], *alignments, *fills, *sizes, *conditions]


def predict_stages(
    calibrations: Mapping[str, Calibration], bundle: Bundle, examples: Sequence[Tensors]
) -> list[dict[str, float]]:
    stages, unknown = [], set()
    for stage, example in zip(bundle.manifest.stages, examples, strict=True):
        flow, costs = survey(onnx.load(bundle.folder / stage.file), example)
        found = layers_of(flow, costs)
        unknown |= {one.nodes[0].op_type for one in found if not one.is_known}
        # At each end of a stage, the runtime copies tensors into or out of its own layout.
        ends = [plain_layer(LayerKind.COPY, costs.shapes.get(name, ())) for name in (*flow.inputs, *flow.outputs)]
        stages.append([*(one.layer for one in found), *ends])
    if unknown:
        log.warning("The calibration has nothing like %s, so the times may be far off.", names(sorted(unknown)))
    forests = {node: Forest(node, calibration) for node, calibration in calibrations.items()}
    return [{node: round(float(forest.ms(layers).sum()), 4) for node, forest in forests.items()} for layers in stages]
