"""A bundle's stages, loaded and warm: what an agent's inference thread and `model eval` both run."""

import math
import time
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgenet.bundle.manifest import Bundle
from edgenet.bundle.pictures import Picture
from edgenet.engine.sessions import Processor, RunFailed, Session
from edgenet.errors import InputError
from edgenet.wire import tensors as codecs
from edgenet.wire.messages import Verdict
from edgenet.wire.tensors import Tensors, WireTensor

INPUT = "image"
WARM_UP_RUNS = 500
WARM_UP_MS = 150.0


class Engine:
    def __init__(
        self, bundle: Bundle, processor: Processor, held: Collection[int] | None = None, time_all: bool = False
    ) -> None:
        """Loads the `held` stages, or all. With `time_all` it also times, and then lets go of, the others."""
        self._manifest = manifest = bundle.manifest
        held = range(bundle.stage_count) if held is None else held
        self._sessions: dict[int, Session] = {}
        self.stage_ms = [0.0] * bundle.stage_count
        # What a token carries into each stage, on a picture of noise.
        self.examples: list[Tensors] = []
        shape = (manifest.preprocess.height, manifest.preprocess.width, 3)
        tensors = self.prepare(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
        for index, stage in enumerate(manifest.stages[: None if time_all else max(held) + 1]):
            runs_on = processor if index in held or time_all else Processor(["cpu"], threads=processor.threads)
            self._sessions[index] = Session(bundle.folder / stage.file, runs_on, manifest.files[stage.file])
            self.examples.append(tensors)
            try:
                self.stage_ms[index] = least_ms(self.run, index, tensors)
                tensors, _ = self.run(index, tensors)
            except RunFailed as error:
                raise InputError(f"The bundle {bundle.folder} does not run: stage {index}: {error}.") from None
            if index not in held:
                del self._sessions[index]
        sessions = self._sessions.values()
        self.provider = "+".join(dict.fromkeys(session.provider for session in sessions))
        self.precision = "+".join(dict.fromkeys(session.precision for session in sessions))
        self.warnings = list(dict.fromkeys(text for session in sessions for text in session.warnings))

    def prepare(self, picture: Picture) -> Tensors:
        return {INPUT: self._manifest.preprocess.tensor(picture)}

    def run(self, index: int, tensors: Tensors) -> tuple[Tensors, Verdict | None]:
        """The tensors that are alive after the stage, and what its exit says."""
        stage = self._manifest.stages[index]
        known = {**tensors, **self._sessions[index].run(tensors)}
        try:
            passed = {name: known[name] for name in stage.passes}
            scores = known[stage.logits] if stage.logits else None
        except KeyError as missing:
            raise RunFailed(f"the tensor {missing} is missing") from None
        return passed, None if scores is None else self._verdict(index, scores, stage.temperature)

    def _verdict(self, exit: int, scores: NDArray[Any], temperature: float) -> Verdict:
        """The confidence is the highest softmax probability, as in the thesis."""
        scores = scores.ravel().astype(np.float64)
        if len(scores) != len(self._manifest.labels):
            raise RunFailed(f"exit {exit} gave {len(scores)} scores for {len(self._manifest.labels)} labels")
        label = int(scores.argmax())
        if not math.isfinite(scores[label]):
            raise RunFailed(f"exit {exit} gave scores that are not finite")
        return Verdict(exit, label, 1 / float(np.exp((scores - scores[label]) / temperature).sum()))

    def pack(self, index: int, tensors: Tensors, codec: str) -> tuple[WireTensor, ...]:
        """Encodes the input of a stage for a link."""
        return codecs.encode(tensors, codec)

    def unpack(self, index: int, packed: tuple[WireTensor, ...]) -> Tensors:
        return codecs.decode(packed)


def least_ms(work: Callable[..., object], *arguments: object) -> float:
    """The fastest of several calls, which is the figure that other processes disturb least."""
    times: list[float] = []
    while len(times) < 3 or (len(times) < WARM_UP_RUNS and sum(times[1:]) < WARM_UP_MS):
        started = time.perf_counter()
        work(*arguments)
        times.append((time.perf_counter() - started) * 1000)
    return min(times)
