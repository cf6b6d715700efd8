"""One ONNX file on one processor: tuned for a device that shares its cores, and never moved to the CPU in silence."""

import os
import platform
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
from numpy.typing import NDArray

from edgenet.bundle.manifest import sha256_of
from edgenet.errors import EdgenetError, InputError
from edgenet.wire.tensors import Tensors

try:
    import onnxruntime as ort

    from edgenet.engine.host import open_session
    from edgenet.engine.process import ProcessEnded, RemoteSession, WorkerProcess
except ImportError as error:
    raise EdgenetError(
        f"ONNX Runtime cannot be loaded: {error}. On a Jetson, install the onnxruntime-gpu wheel for your JetPack; "
        "elsewhere, pip install onnxruntime."
    ) from None

RUNTIME_VERSION: str = ort.__version__
PROVIDERS = {"tensorrt": "TensorrtExecutionProvider", "cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}
# Where a provider's tensors can stay between two models.
DEVICES = {"tensorrt": "cuda", "cuda": "cuda"}
MAX_DEFAULT_THREADS = 4
BUILDS = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino", "onnxruntime-rocm", "onnxruntime-training")

_JETPACK_RELEASE = Path("/etc/nv_tegra_release")


class RunFailed(EdgenetError):
    """A model could not compute on the tensors that it was given."""


@dataclass(frozen=True)
class Processor:
    """What to run on. With no providers, the best that this build of ONNX Runtime has."""

    providers: Sequence[str] = ()
    precision: str = "auto"
    threads: int | None = None

    @property
    def wanted(self) -> list[str]:
        if self.providers:
            return list(self.providers)
        # A Jetson's owner expects the GPU, so there a CPU-only build counts as a fall-back.
        has_gpu = "tegra" in platform.release()
        return [name for name in PROVIDERS if is_installed(name) or (name == "cuda" and has_gpu)]

    @property
    def available(self) -> list[str]:
        return [name for name in self.wanted if is_installed(name)] or ["cpu"]


def clash() -> str:
    """ONNX Runtime's builds share one folder, so that the last to be installed overwrites the others."""
    found = {name for name in BUILDS if any(True for _ in metadata.distributions(name=name))}
    return f"{' and '.join(sorted(found))} are installed over each other." if len(found) > 1 else ""


def usable_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity() or [0]) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def default_threads(nodes: int = 1) -> int:
    """For each of so many nodes on this machine."""
    return max(1, min(MAX_DEFAULT_THREADS, usable_cores() // nodes))


def is_installed(provider: str) -> bool:
    return PROVIDERS[provider] in ort.get_available_providers()


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "edgenet"


def engine_cache(digest: str, precision: str) -> Path:
    """TensorRT names an engine by the graph's structure alone, so each set of weights needs a folder to itself."""
    jetpack = _JETPACK_RELEASE.read_text().split(",")[:2] if _JETPACK_RELEASE.exists() else []
    system = "".join(filter(str.isalnum, "".join([*jetpack, platform.release()])))
    return cache_folder() / "tensorrt" / f"{digest[:16]}-{precision}-ort{RUNTIME_VERSION}-{system}"


def provider_options(provider: str, digest: str, precision: str) -> dict[str, Any]:
    if provider == "cuda":
        return {"cudnn_conv_algo_search": "HEURISTIC"}
    if provider != "tensorrt":
        return {}
    precision = "fp32" if precision == "fp32" else "fp16"
    options: dict[str, Any] = {"trt_fp16_enable": precision == "fp16"}
    if digest:
        cache = engine_cache(digest, precision)
        cache.mkdir(parents=True, exist_ok=True)
        options |= {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(cache)}
    return options


class Session:
    def __init__(
        self, path: Path, processor: Processor, digest: str = "", process: WorkerProcess | None = None
    ) -> None:
        """`digest` is the file's SHA-256, under which TensorRT's engines are kept. It runs in `process`, or here."""
        wanted, installed = processor.wanted, processor.available
        opener = process.open_session if process else open_session
        try:
            providers = [(PROVIDERS[name], provider_options(name, digest, processor.precision)) for name in installed]
            opened: tuple[Any, dict[str, Any]] = opener(str(path), providers, processor.threads or default_threads())
        except Exception as error:  # ONNX Runtime's errors share no base class.
            why = f"its process {error.how}" if isinstance(error, ProcessEnded) else gist(error)
            raise InputError(f"{path}: ONNX Runtime {RUNTIME_VERSION} cannot load it: {why}") from None
        self._session, facts = opened
        self.provider = next(name for name, long_name in PROVIDERS.items() if long_name == facts["provider"])
        self.precision = "fp16" if self.provider == "tensorrt" and processor.precision != "fp32" else "fp32"
        self.inputs: list[str] = list(facts["inputs"])
        self.outputs: list[str] = facts["outputs"]
        self.ranks: dict[str, int] = {name: len(shape) for name, shape in facts["inputs"].items()}
        self.batches: dict[str, object] = {name: shape[0] for name, shape in facts["inputs"].items() if shape}
        self.device = DEVICES.get(self.provider)
        self.warnings: list[str] = []
        if self.provider != wanted[0]:
            why = "could not start" if wanted[0] in installed else "is not in this build of ONNX Runtime"
            if self.provider not in wanted:
                raise EdgenetError(f'{wanted[0]} {why}. Install a GPU build, or add "cpu" to the node\'s providers.')
            self.warnings.append(f"Falling back to {self.provider}: {wanted[0]} {why}.")
        if processor.precision == "fp16" and self.precision != "fp16":
            self.warnings.append(f"Running in fp32: fp16 needs tensorrt, and the provider is {self.provider}.")

    @classmethod
    def of_file(cls, path: Path, processor: Processor) -> "Session":
        """For a file that no manifest gives a hash of."""
        return cls(path, processor, sha256_of(path) if "tensorrt" in processor.wanted else "")

    def run_resident(self, tensors: Mapping[str, Any], kept: Collection[str]) -> dict[str, Any]:
        """As `run`, but the `kept` outputs stay on the device, and inputs may be such outputs."""
        try:
            binding = self._session.io_binding()
            for name in self.inputs:
                if isinstance(tensors[name], ort.OrtValue):
                    binding.bind_ortvalue_input(name, tensors[name])
                else:
                    binding.bind_cpu_input(name, tensors[name])
            for name in self.outputs:
                binding.bind_output(name, self.device if name in kept else "cpu")
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            made = dict(zip(self.outputs, binding.get_outputs(), strict=True))
        except Exception as error:
            raise RunFailed(gist(error)) from None
        return {name: value if name in kept else value.numpy() for name, value in made.items()}

    def run(self, tensors: Tensors) -> dict[str, NDArray[Any]]:
        """Takes the tensors that it needs and ignores the rest."""
        try:
            values = self._session.run(self.outputs, {name: tensors[name] for name in self.inputs})
        except KeyError as missing:
            raise RunFailed(f"the tensor {missing} is missing") from None
        except ProcessEnded:
            raise
        except Exception as error:
            raise RunFailed(gist(error)) from None
        return dict(zip(self.outputs, values, strict=True))

    def close(self) -> None:
        """In this process, letting go of the object is enough."""
        if isinstance(self._session, RemoteSession):
            self._session.close()


def gist(error: Exception) -> str:
    return " ".join(str(error).split(" : ", 3)[-1].split())[:400]
