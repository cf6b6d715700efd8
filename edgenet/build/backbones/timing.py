"""Times the parts of a network on one core of this machine. Exits are placed by time, not by multiply-adds."""

import hashlib
import math
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
from onnx import ModelProto

from edgenet.build.backbones.chain import step_of
from edgenet.fabric.wire.tensors import Tensors
from edgenet.formats.files import replacing

MIN_ROUNDS, MAX_ROUNDS = 5, 200
MEASURING_S = 1.5


class Stopwatch:
    """Times models. The times are saved in the work folder, so that a resumed build makes the same choices."""

    def __init__(self, example: Tensors, work: Path) -> None:
        self.example, self._work = example, work

    def ms(self, models: Sequence[ModelProto]) -> list[float]:
        """Returns each model's time. A model may read the example and the outputs of the models before it."""
        digest = hashlib.sha256()
        for model in models:
            digest.update(model.SerializeToString())
        saved = self._work / f"times-{digest.hexdigest()[:12]}.json"
        if not saved.exists():
            with replacing(saved) as draft:
                draft.write_bytes(msgspec.json.encode(self._measure(models)))
        return msgspec.json.decode(saved.read_bytes(), type=list[float])

    def _measure(self, models: Sequence[ModelProto]) -> list[float]:
        """The models take turns, as they will in an agent, so that none has the CPU's caches to itself."""
        steps, known, least = list(map(step_of, models)), dict(self.example), [math.inf] * len(models)
        until_s = time.perf_counter() + MEASURING_S
        for done in range(MAX_ROUNDS):
            if done >= MIN_ROUNDS and time.perf_counter() > until_s:
                break
            for index, step in enumerate(steps):
                started_s = time.perf_counter()
                known.update(step(known))
                least[index] = min(least[index], 1000 * (time.perf_counter() - started_s))
        return least
