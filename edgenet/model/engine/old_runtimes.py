"""Gives an old ONNX Runtime a copy of a stage at an opset that it loads. The bundle and its hash stay as they are."""

from pathlib import Path

from edgenet.bundle.manifest import sha256_of
from edgenet.bundle.opsets import OLDEST_OPSET, RUNTIME_FOR_OPSET, opset_of
from edgenet.errors import InputError, needing
from edgenet.formats.files import replacing
from edgenet.model.engine.file_versions import versions_in
from edgenet.model.engine.runtimes import Runtime, cache_folder
from edgenet.release import MODELS

FOLDER = "opset15"
# The first minor release of ONNX Runtime that loads each version of the file format, and of each set of operators.
_FIRST_RELEASES = {
    "format": {9: 16, 10: 18, 11: 23},
    "ai.onnx": {opset: int(release.partition(".")[2]) for opset, release in RUNTIME_FOR_OPSET.items()},
    "ai.onnx.ml": {3: 11, 4: 17, 5: 18},
}


def loadable_file(path: Path, runtime: Runtime) -> Path:
    """Returns `path`, or a converted copy if the file is too new for the runtime."""
    if all(_supports(runtime, kind, version) for kind, version in versions_in(path).items()):
        return path
    name = f"{sha256_of(path)[:16]}.onnx"
    # The demo's copies are shipped, so that the demo needs no onnx package.
    if (shipped := MODELS / FOLDER / name).exists():
        return shipped
    if not (cached := cache_folder() / FOLDER / name).exists():
        _convert(path, cached, runtime)
    return cached


def _supports(runtime: Runtime, kind: str, version: int) -> bool:
    releases = _FIRST_RELEASES.get(kind, {})
    return all(runtime.is_at_least(minor) for listed, minor in releases.items() if listed <= version)


def _convert(path: Path, copy: Path, runtime: Runtime) -> None:
    with needing("plan", f"{path} is too new for ONNX Runtime {runtime.version}. Converting it"):
        import onnx

        from edgenet.model.engine.opsets import lowered
    model, obstacles = lowered(onnx.load(path))
    if not _supports(runtime, "ai.onnx", opset := opset_of(model)):
        why = f"It needs opset {opset} for {', '.join(obstacles)}. Export the model with opset {OLDEST_OPSET}."
        raise InputError(f"{path}: is too new for ONNX Runtime {runtime.version}. {why}")
    copy.parent.mkdir(parents=True, exist_ok=True)
    with replacing(copy) as draft:
        draft.write_bytes(model.SerializeToString())
