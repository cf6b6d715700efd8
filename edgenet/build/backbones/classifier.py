"""A user's ONNX classifier, brought to the form of an exported one: a float picture in, one row of logits out."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper

from edgenet.build.backbones.survey import session_of
from edgenet.build.data.preprocessing import IMAGENET, declared_by
from edgenet.bundle.manifest import PICTURE_INPUT
from edgenet.cut.files import input_specs, load_model
from edgenet.cut.flow import Flow
from edgenet.cut.graft import PREFIX, Graft, rename
from edgenet.engine.sessions import RunFailed
from edgenet.errors import InputError

SCORES = f"{PREFIX}scores"
# The first with a scale for each channel, which int8 needs.
MIN_OPSET = 13

_OTHERWISE = "`edgenet model split` takes any model."


class OnnxClassifier:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._model, self.warnings = load_model(path, MIN_OPSET)
        specs = input_specs(Flow(self._model))
        fixed = declared_by(specs[0]) if len(specs) == 1 else None
        if fixed is None or specs[0].dtype not in ("float32", "float16", "uint8"):
            raise InputError(f"{path}: takes {'; '.join(map(str, specs))}, which is not one picture. {_OTHERWISE}")
        self.fixed, self.takes_bytes = fixed, specs[0].dtype == "uint8"
        self.assumed: dict[str, Any] = {"mean": (0.0,), "std": (1 / 255,)} if self.takes_bytes else dict(IMAGENET)
        self._take_floats(specs[0].name)

    def _take_floats(self, name: str) -> None:
        graph = self._model.graph
        declared = next(tensor for tensor in graph.input if tensor.name == name)
        kind = declared.type.tensor_type.elem_type
        if kind == TensorProto.FLOAT:
            rename(graph, name, PICTURE_INPUT)
            return
        rename(graph, name, cast := f"{PREFIX}cast")
        declared.name, declared.type.tensor_type.elem_type = PICTURE_INPUT, TensorProto.FLOAT
        graph.node.insert(0, helper.make_node("Cast", [f"{PREFIX}whole"], [cast], to=kind))
        graph.node.insert(
            0, helper.make_node("Round" if self.takes_bytes else "Identity", [PICTURE_INPUT], [f"{PREFIX}whole"])
        )

    def with_logits(self, example: NDArray[np.float32]) -> tuple[ModelProto, int]:
        """The model, and how many classes it has."""
        try:
            outputs = session_of(self._model).run({PICTURE_INPUT: example})
        except RunFailed as error:
            raise InputError(f"{self._path}: does not run on a picture of {list(example.shape)}: {error}.") from None
        rows = {
            name: value
            for name, value in outputs.items()
            if isinstance(value, np.ndarray)
            and value.dtype.kind == "f"
            and value.ndim > 1
            and 1 < value.size == max(value.shape)
        }
        if len(rows) != 1:
            raise InputError(
                f"{self._path}: has {len(rows)} outputs that are a row of class scores, not one. {_OTHERWISE}"
            )
        ((name, row),) = rows.items()
        graft = Graft(self._model)
        name = graft.add("Cast", name, to=TensorProto.FLOAT) if row.dtype != np.float32 else name
        # A second softmax on top of the model's own would leave no answer confident.
        if row.min() >= 0 and abs(row.sum(dtype=np.float64) - 1) < 0.01:
            name = graft.add("Log", graft.add("Max", name, graft.constant(1e-30)))
        return graft.giving([graft.add("Flatten", name, output=SCORES)]), row.size
