"""Gives an old ONNX Runtime a copy of a stage at an opset that it loads. The bundle and its hash stay as they are."""

from pathlib import Path

from edgenet.bundle.manifest import sha256_of
from edgenet.bundle.opsets import OLDEST_OPSET, RUNTIME_FOR_OPSET, opset_of
from edgenet.errors import InputError, needing
from edgenet.formats.files import replacing
from edgenet.model.engine.runtimes import Runtime, cache_folder
from edgenet.release import MODELS

FOLDER = "opset15"


def for_old_runtime(path: Path, runtime: Runtime) -> Path:
    """The demo's copies are shipped, so that they need no onnx package."""
    version = runtime.version
    name = f"{sha256_of(path)[:16]}.onnx"
    for folder in (MODELS / FOLDER, cache_folder() / FOLDER):
        if (folder / name).exists():
            return folder / name
    with needing("plan", f"{path} is too new for ONNX Runtime {version}. Converting it"):
        import onnx

        from edgenet.model.engine.opsets import lowered
    model, obstacles = lowered(onnx.load(path))
    needed = RUNTIME_FOR_OPSET.get(opset_of(model))
    if obstacles and not (needed and runtime.is_at_least(int(needed.partition(".")[2]))):
        why = (
            f"It needs opset {opset_of(model)} for {', '.join(obstacles)}. Export the model with opset {OLDEST_OPSET}."
        )
        raise InputError(f"{path}: is too new for ONNX Runtime {version}. {why}")
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / name) as draft:
        draft.write_bytes(model.SerializeToString())
    return folder / name
