"""Measures whether a student adds anything to a camera's early exits, which need no training."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgenet.build.progress import track
from edgenet.bundle.inputs import InputSet
from edgenet.bundle.manifest import Bundle
from edgenet.errors import InputError
from edgenet.fabric.wire.results import Result
from edgenet.inline import InlineStream
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.stages import Engine
from edgenet.model.tasks.boxes import Array, f1, matches

# A student must save this share of the time and lose at most so much F1; or gain the last figure in no more time.
LEAST_SAVING, MOST_LOSS, LEAST_GAIN = 0.1, 0.01, 0.02


class Showing(NamedTuple):
    # As a share of the time of the detector on every frame, and against that detector's boxes.
    time: float
    f1: float

    def beats(self, other: "Showing") -> bool:
        is_quicker = self.time <= (1 - LEAST_SAVING) * other.time and self.f1 >= other.f1 - MOST_LOSS
        return is_quicker or (self.time <= other.time and self.f1 >= other.f1 + LEAST_GAIN)

    def __str__(self) -> str:
        return f"an F1 of {self.f1:.3f} in {self.time:.0%} of the time"


def without_and_with(teacher: Bundle, chained: Bundle, footage: InputSet, frames: Sequence[str]) -> list[Showing]:
    """Plays the frames as a stream would. The three ways take turns, so that a slow moment favours none."""
    alone, both = (Engine(one, Processor(["cpu"], threads=1)) for one in (teacher, chained))
    streams = [
        InlineStream(engine, engine.manifest.thresholds, footage.fps, has_gate=has_gate)
        for engine, has_gate in ((alone, False), (alone, True), (both, True))
    ]
    seconds, matched, boxes = np.zeros(3), np.zeros(3), np.zeros(3)
    for name in track(frames, "Comparing the student with following"):
        try:
            data, tables = footage.read(name), []
        except InputError:
            continue
        for place, stream in enumerate(streams):
            started_s = time.thread_time()
            result = stream.infer(data)
            seconds[place] += time.thread_time() - started_s
            tables.append(_table(result, teacher.manifest.labels))
        matched += [matches(one, tables[0]) for one in tables]
        boxes += [len(one) + len(tables[0]) for one in tables]
    return [Showing(float(seconds[at] / seconds[0]), float(f1(matched[at], boxes[at]))) for at in (1, 2)]


def _table(result: Result, labels: Sequence[str]) -> Array:
    rows = [(labels.index(one["label"]), one["confidence"], *one["box"]) for one in result.objects or ()]
    return np.array(rows, float).reshape(-1, 6)
