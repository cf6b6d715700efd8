"""A bundle's stages, loaded and warm: what an agent's workers and `model eval` both run."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import cast

import numpy as np
from msgspec.structs import replace

from edgenet.bundle.arrays import Input, given_arrays
from edgenet.bundle.manifest import EXAMPLE, ORIGINAL, Bundle
from edgenet.bundle.pictures import COPY_FORMATS, Picture
from edgenet.engine import pictures
from edgenet.engine.process import ProcessEnded, WorkerProcess
from edgenet.engine.sessions import Processor, RunFailed, Session
from edgenet.errors import InputError
from edgenet.tasks import task_for
from edgenet.wire import tensors as codecs
from edgenet.wire.messages import Verdict
from edgenet.wire.results import topic_warning
from edgenet.wire.tensors import Tensors, WireTensor

# An encoder takes TENSOR and gives CODE; a decoder does the reverse.
TENSOR, CODE = "tensor", "code"
WARM_UP_RUNS = 100
WARM_UP_MS = 150.0


class Engine:
    def __init__(
        self,
        bundle: Bundle,
        processor: Processor,
        held: Collection[int] | None = None,
        time_all: bool = False,
        process: WorkerProcess | None = None,
    ) -> None:
        """Loads the `held` stages, or all. With `time_all` it also times, and then lets go of, the others.

        With a `process`, ONNX Runtime does its part there.
        """
        self.process = process
        self.manifest = manifest = bundle.manifest
        held = range(bundle.stage_count) if held is None else held
        self._sessions: dict[str, Session] = {}
        self.task = task_for(manifest)
        # As at warm-up.
        self._code_shapes: dict[tuple[int, str], tuple[int, ...]] = {}
        self.stage_ms = [0.0] * bundle.stage_count
        # What a token carries into each stage, for a picture of noise or the bundle's example.
        self.examples: list[Tensors] = []
        tensors = self.prepare(_example(bundle))
        for index, stage in enumerate(manifest.stages[: None if time_all else max(held) + 1]):
            runs_on = processor if index in held or time_all else Processor(["cpu"], threads=processor.threads)
            self._sessions[stage.file] = Session(
                bundle.folder / stage.file, runs_on, manifest.files[stage.file], process
            )
            self.examples.append(tensors)
            with _damage_to(bundle, index):
                self.stage_ms[index] = least_ms(self.run, index, tensors)
                tensors, _ = self.run(index, tensors)
            if index not in held:
                self._sessions.pop(stage.file).close()
        if len(self.examples) < bundle.stage_count:
            self.examples.append(tensors)
        sessions = list(self._sessions.values())
        self.provider = "+".join(dict.fromkeys(session.provider for session in sessions))
        self.precision = "+".join(dict.fromkeys(session.precision for session in sessions))
        self.warnings = list(dict.fromkeys(text for session in sessions for text in session.warnings))
        # Whether the model's own outputs, if they are its answer, are too large for the results topic.
        is_raw = not manifest.labels and (time_all or max(held) == bundle.stage_count - 1)
        self.topic_warning = topic_warning(tensors) if is_raw else ""
        for index, example in enumerate(self.examples):
            for codec, bottleneck in manifest.stages[index].bottlenecks.items():
                for file in (bottleneck.encoder, bottleneck.decoder):
                    self._sessions[file] = Session(bundle.folder / file, processor, manifest.files[file], process)
                with _damage_to(bundle, index):
                    self.unpack(index, self.pack(index, example, codec))

    def close(self) -> None:
        """Frees the weights and ONNX Runtime's threads now, and not when Python next collects its oldest garbage."""
        self._sessions.clear()
        self.examples = []
        if self.process:
            self.process.close()

    def prepare(self, data: Input) -> Tensors:
        manifest = self.manifest
        if manifest.inputs and (arrays := given_arrays(data, manifest.inputs, bool(manifest.preprocess))) is not None:
            return arrays
        if manifest.preprocess is None or isinstance(data, Mapping):
            takes = "pictures" if manifest.preprocess else f"{', '.join(manifest.input_names)} in an .npz file"
            raise InputError(f"this model takes {takes}")
        return pictures.first_tensors(manifest, data)

    def run(self, index: int, tensors: Tensors) -> tuple[Tensors, Verdict | None]:
        """The tensors that are alive after the stage, and what its exit says."""
        stage = self.manifest.stages[index]
        if stage.preprocess and ORIGINAL in tensors:
            tensors = pictures.later_tensors(self.manifest, index, tensors)
        return self._passed(index, {**tensors, **self._sessions[stage.file].run(tensors)})

    def run_batch(self, index: int, batch: Sequence[Tensors]) -> list[tuple[Tensors, Verdict | None]]:
        """As `run` for each, but joined along the first axis. Only for a stage that `batch_costs` allows."""
        session = self._sessions[self.manifest.stages[index].file]
        try:
            joined = {name: np.concatenate([tensors[name] for tensors in batch]) for name in session.inputs}
            is_one_each = all(len(tensors[name]) == 1 for tensors in batch for name in session.inputs)
        except (KeyError, ValueError) as error:
            raise RunFailed(f"the tensors make no batch: {error}") from None
        made = session.run(joined)
        if not is_one_each or any(array.shape[:1] != (len(batch),) for array in made.values()):
            raise RunFailed("the first axis is not the batch")
        rows = ({name: array[row : row + 1] for name, array in made.items()} for row in range(len(batch)))
        return [self._passed(index, {**tensors, **own}) for tensors, own in zip(batch, rows, strict=True)]

    def _passed(self, index: int, known: Tensors) -> tuple[Tensors, Verdict | None]:
        try:
            return {name: known[name] for name in self.manifest.stages[index].passes}, self.task.verdict(index, known)
        except KeyError as missing:
            raise RunFailed(f"the tensor {missing} is missing") from None
        except ValueError as error:
            raise RunFailed(str(error)) from None

    def infer(
        self,
        tensors: Tensors,
        thresholds: Sequence[float],
        codec: str = "raw",
        review: Callable[[Verdict], Verdict] | None = None,
    ) -> tuple[Tensors, Verdict | None]:
        """Stage after stage until an exit is confident, with every token encoded as if it crossed a link.

        `review` is a guard's, for the first exit.
        """
        for index, threshold in enumerate([*thresholds, -1.0]):
            if index and codec != "raw":
                tensors = self.unpack(index, self.pack(index, tensors, codec))
            tensors, verdict = self.run(index, tensors)
            verdict = review(verdict) if review and verdict and index == 0 else verdict
            if verdict and self.task.exit_confidence(verdict) > threshold:
                break
        return tensors, verdict

    def pack_input(self, data: Input, codec: str) -> tuple[WireTensor, ...]:
        """For a peer to run stage 0: a picture as a copy at the model's size, and anything else as tensors."""
        if codec not in COPY_FORMATS or not self.manifest.preprocess:
            return self.pack(0, self.prepare(data), "raw")
        return pictures.pack_copy(self.manifest, cast(Picture, data), codec, codec)

    def pack(self, index: int, tensors: Tensors, codec: str) -> tuple[WireTensor, ...]:
        """Encodes the input of a stage for a link. What a bottleneck does not cover goes as uint8."""
        stage = self.manifest.stages[index]
        bottleneck = stage.bottlenecks.get(codec := stage.codec_for(codec))
        if stage.preprocess:
            return pictures.pack_copy(self.manifest, tensors[ORIGINAL][()], pictures.COPY_FOR[codec], codec, tensors)
        if bottleneck is None:
            return codecs.encode({name: one for name, one in tensors.items() if name != ORIGINAL}, codec)
        code = self._sessions[bottleneck.encoder].run({TENSOR: tensors[bottleneck.tensor]})
        rest = {name: array for name, array in tensors.items() if name != bottleneck.tensor}
        return (replace(codecs.encode(code, "raw")[0], codec=codec), *codecs.encode(rest, "uint8"))

    def unpack(self, index: int, packed: tuple[WireTensor, ...]) -> Tensors:
        bottleneck = self.manifest.stages[index].bottlenecks.get(packed[0].codec) if packed else None
        limit = codecs.MAX_TENSOR_BYTES
        if not self.manifest.inputs:  # Its pictures all get one size, and so its tokens hardly vary.
            limit = min(limit, 4 * sum(array.nbytes for array in self.examples[index].values()))
        if packed and packed[0].name == codecs.FILE and index in (0, *self.manifest.picture_stages):
            is_bare = index == 0 and len(packed) == 1
            return self.prepare(packed[0].data) if is_bare else pictures.unpack_copy(self.manifest, index, packed)
        if bottleneck is None:
            return codecs.decode(packed, limit)
        tensors = codecs.decode([replace(packed[0], codec="raw", name=CODE), *packed[1:]], limit)
        if self._code_shapes.setdefault((index, packed[0].codec), packed[0].shape) != packed[0].shape:
            raise codecs.Malformed("a bottleneck's code of the wrong shape")
        decoded = self._sessions[bottleneck.decoder].run({CODE: tensors.pop(CODE)})
        return {**tensors, bottleneck.tensor: decoded[TENSOR]}


def _example(bundle: Bundle) -> Input:
    preprocess = bundle.manifest.preprocess
    if bundle.manifest.inputs or preprocess is None:
        return (bundle.folder / EXAMPLE).read_bytes()
    if bundle.manifest.picture_stages:
        return pictures.smooth_noise(bundle.manifest.preprocess_of(bundle.stage_count - 1))
    return np.random.default_rng(0).integers(0, 256, (preprocess.height, preprocess.width, 3), np.uint8)


@contextlib.contextmanager
def _damage_to(bundle: Bundle, stage: int) -> Iterator[None]:
    try:
        yield
    except (RunFailed, KeyError, ProcessEnded) as error:
        why = f"its process {error.how}" if isinstance(error, ProcessEnded) else error
        raise InputError(f"The bundle {bundle.folder} does not run: stage {stage}: {why}.") from None


def least_ms(work: Callable[..., object], *arguments: object) -> float:
    """The fastest of several calls, which is the figure that other processes disturb least."""
    times: list[float] = []
    while len(times) < 3 or (len(times) < WARM_UP_RUNS and sum(times[1:]) < WARM_UP_MS):
        started = time.perf_counter()
        work(*arguments)
        times.append((time.perf_counter() - started) * 1000)
    return min(times)
