"""Tells which operators an ONNX file uses. A board has no onnx package, so the search reads the file's bytes."""

import mmap
from pathlib import Path

# In protobuf, a node's `op_type` is this byte, the name's length, and the name.
_OP_TYPE = b"\x22"
_CHOOSING = ("TopK", "NonMaxSuppression", "ArgMax", "ArgMin", "NonZero", "Compress", "Unique")
_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli")


def _uses_any(path: Path, *operators: str) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return any(data.find(_OP_TYPE + bytes([len(name)]) + name.encode()) >= 0 for name in operators)


def has_layer_norm(path: Path) -> bool:
    """Whether the file has a layer norm, whole or expanded for opset 15. Its squares overflow fp16 from 256 on."""
    return _uses_any(path, "LayerNormalization") or (_uses_any(path, "Pow") and _uses_any(path, "ReduceMean"))


def may_reorder(path: Path) -> bool:
    """Whether two correct runs may give the model's values in different places, as when rounding breaks a tie."""
    return _uses_any(path, *_CHOOSING, *_RANDOM)
