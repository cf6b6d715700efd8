"""ONNX opsets: which one a model has, and the oldest ONNX Runtime that loads each."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx import ModelProto

RUNTIME_FOR_OPSET = {15: "1.10", 16: "1.11", 17: "1.12", 18: "1.14", 19: "1.16", 20: "1.17", 21: "1.18"}
# The newest opset that a Jetson Nano's ONNX Runtime loads.
OLDEST_OPSET = min(RUNTIME_FOR_OPSET)


def opset_of(model: "ModelProto") -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), OLDEST_OPSET)
