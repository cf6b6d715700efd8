"""Adapts an ONNX model's picture input, however it was exported, to take a batch of one float32 picture."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from edgenet.build.backbones.batch import with_batch_of_one
from edgenet.build.backbones.survey import session_of
from edgenet.build.data.preprocessing import IMAGENET, PictureOptions, resolve
from edgenet.bundle.arrays import TensorSpec
from edgenet.bundle.opsets import opset_of
from edgenet.bundle.pictures import Preprocess
from edgenet.errors import InputError
from edgenet.model.cut.flow import Flow
from edgenet.model.cut.graft import PREFIX, rename
from edgenet.model.cut.points import VIEWS
from edgenet.model.engine.process import RunFailed

MAX_BATCH = 256
# The name prefix of the tensors between the new float input and the model's original input.
CONVERTED = f"{PREFIX}input/"

_LOWEST_LEVEL = {"uint8": 0, "int8": -128}
_FLOATS = ("float32", "float16", "float64")


class PictureInput:
    def __init__(self, model: ModelProto, spec: TensorSpec) -> None:
        self._model, self._spec, shape = model, spec, spec.shape
        # The axis that the model's input lacks, if it has only three.
        self._missing: int | None = None
        if len(shape) == 3:
            self._missing = 0 if shape[0] == 3 or shape[2] in (1, 3) else 1
            shape = (*shape[: self._missing], 1, *shape[self._missing :])
        is_picture = len(shape) == 4 and spec.dtype in (*_FLOATS, *_LOWEST_LEVEL) and (shape[0] or 1) <= MAX_BATCH
        self._batch = shape[0] or 1 if is_picture else 1
        # Each possible reading of the shape, as the `Preprocess` fields it fixes. Empty if the input is no picture.
        self.forms = list(_forms(shape)) if is_picture else []
        self._own_scale = self._find_scale()

    def _find_scale(self) -> tuple[float, float] | None:
        """The scale and zero point that the model reads an 8-bit input with."""
        flow, name = Flow(self._model), self._spec.name
        readers = flow.readers()
        while readers[name] and readers[name][0].op_type in VIEWS | {"Transpose"}:
            name = readers[name][0].output[0]
        for node in readers[name]:
            if node.op_type in ("DequantizeLinear", "QLinearConv"):
                scale, zero = (flow.constant(one) for one in [*node.input, ""][1:3])
                if scale is not None and scale.size == 1:
                    return float(scale.item()), 0.0 if zero is None else float(zero.item())
        return None

    @property
    def scaling(self) -> dict[str, Any]:
        """The mean and std that an 8-bit input implies. Empty for a float input."""
        if (lowest := _LOWEST_LEVEL.get(self._spec.dtype)) is None:
            return {}
        if self._own_scale and _gap(self._range_of(*self._own_scale), (-2.12, 2.64)) < 0.15:
            return dict(IMAGENET)
        return {"mean": (-lowest / 255,), "std": (1 / 255,)}

    def _range_of(self, scale: float, zero: float) -> tuple[float, float]:
        lowest = _LOWEST_LEVEL[self._spec.dtype]
        return scale * (lowest - zero), scale * (lowest + 255 - zero)

    def adapted(self, options: PictureOptions, defaults: dict[str, Any], name: str) -> tuple[ModelProto, Preprocess]:
        """Returns the model with a float input called `name`, and its preprocessing, for the first form that runs."""
        problems = []
        for fixed in self.forms:
            try:
                preprocess = resolve(options, defaults, fixed)
            except InputError as error:
                problems.append(str(error))
                continue
            shape = (self._batch, preprocess.height, preprocess.width, preprocess.depth)
            noise = preprocess.normalise(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
            model = self.taking_floats(preprocess, name)
            try:
                if self._batch > 1:
                    return with_batch_of_one(model, noise), preprocess
                session_of(model).run({name: noise})
                return model, preprocess
            except RunFailed as error:
                failure = f"does not run on a picture of {list(noise.shape)}: {error}"
                problems.append(f"The model {failure}. Give the --size and --channels that it was trained with.")
            except InputError as error:
                problems.append(f"{str(error).rstrip('.')}.")
        raise InputError(next((text for text in problems if not text.startswith("--channels")), problems[0]))

    def taking_floats(self, preprocess: Preprocess, name: str) -> ModelProto:
        """Like `adapted`, but for a known form. The model keeps its batch size, and is not run."""
        graph, spec = (model := deepcopy(self._model)).graph, self._spec
        declared = next(tensor for tensor in graph.input if tensor.name == spec.name)
        steps: list[tuple[str, list[Any], dict[str, Any]]] = []
        shape = list(spec.shape)
        if self._missing is not None:
            shape.insert(self._missing, 1)
            steps.append(("Gather", [np.array(0, np.int64)], {"axis": self._missing}))
        if spec.dtype in _LOWEST_LEVEL:
            scale, zero = self._levels_for(preprocess)
            if opset_of(model) >= 10:
                steps.append(("QuantizeLinear", [np.array(scale, np.float32), np.array(zero, spec.dtype)], {}))
            else:  # Older opsets lack QuantizeLinear, and Cast truncates, so round explicitly.
                steps += [("Div", [np.float32(scale)], {}), ("Add", [np.float32(zero + 0.5)], {}), ("Floor", [], {})]
        if spec.dtype != "float32" and not (steps and steps[-1][0] == "QuantizeLinear"):
            steps.append(("Cast", [], {"to": declared.type.tensor_type.elem_type}))
        tensors = [name, *(f"{CONVERTED}{place}" for place in range(len(steps)))]
        rename(graph, spec.name, tensors[-1])
        for place, (operator, values, attributes) in enumerate(steps):
            constants = [f"{tensors[place + 1]}/{at}" for at in range(len(values))]
            graph.initializer.extend(map(numpy_helper.from_array, map(np.asarray, values), constants))
            node = helper.make_node(operator, [tensors[place], *constants], [tensors[place + 1]], **attributes)
            graph.node.insert(place, node)
        if steps:
            declared.CopyFrom(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return model

    def _levels_for(self, preprocess: Preprocess) -> tuple[float, float]:
        """Returns the scale and zero point whose range best matches the normalised pixels.

        The user's options may describe either the 8-bit levels or the real values that the levels stand for.
        """
        ends = preprocess.normalise(np.array([0, 255], np.uint8).repeat(preprocess.depth).reshape(1, 1, 2, -1))
        lowest = _LOWEST_LEVEL[self._spec.dtype]
        choices = [
            (1.0, 0.0),
            *filter(None, [self._own_scale]),
            (1.0, lowest),
            (1 / 255, lowest),
            (1 / 127.5, lowest + 128),
        ]
        return min(choices, key=lambda one: round(_gap(self._range_of(*one), (ends.min(), ends.max())), 1))


def _gap(one: tuple[float, float], other: tuple[float, float]) -> float:
    return float(abs(one[0] - other[0]) + abs(one[1] - other[1])) / max(one[1] - one[0], other[1] - other[0])


def _forms(shape: tuple[int | None, ...]) -> Iterator[dict[str, Any]]:
    layouts = (("nchw", shape[1], shape[2:]), ("nhwc", shape[3], shape[1:3]))
    declared = [one for one in layouts if one[1] in (1, 3)]
    for layout, depth, sides in declared[:1] or [one for one in layouts if one[1] is None]:
        fixed = {key: side for key, side in zip(("height", "width"), sides, strict=True) if side}
        for channels in ("rgb", "gray") if depth is None else ("gray" if depth == 1 else "rgb",):
            yield {"layout": layout, "channels": channels, **fixed}
