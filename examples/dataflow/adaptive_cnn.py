"""The actors of adaptive_cnn.toml."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from edgenet.bundle.inputs import InputSet
from edgenet.bundle.manifest import open_bundle
from edgenet.release import DEMO_IMAGES

BATCH = 24
MODEL = open_bundle("demo").manifest


class Camera:
    """Each frame shows the next garment with the chance `moving`, and otherwise the same again."""

    def __init__(self, batches: int, moving: float) -> None:
        self.scenes = np.cumsum(np.random.default_rng(0).random(batches * BATCH) < moving).reshape(batches, BATCH)

    def initialise(self) -> None:
        clothes = InputSet(DEMO_IMAGES)
        self.pictures = np.stack([MODEL.preprocess.pixels(clothes.read(name)) for name in clothes.names[::11]])

    def fire(self) -> Iterator[np.ndarray]:
        for scenes in self.scenes:
            yield self.pictures[scenes % len(self.pictures)]


class MotionGate:
    previous: np.ndarray | None = None

    def fire(self, frames: np.ndarray) -> dict[str, Any]:
        before = np.concatenate([frames[:1] if self.previous is None else self.previous, frames[:-1]])
        self.previous = frames[-1:]
        moved = (frames != before).reshape(len(frames), -1).any(axis=1)
        return {"moved": moved, "count": int(moved.sum())}


def switch(frames: np.ndarray, moved: np.ndarray) -> np.ndarray:
    return MODEL.preprocess.normalise(frames[moved])


def select(moved: np.ndarray, scores: np.ndarray) -> list[str | None]:
    """A label for each frame that moved, and None for the others."""
    labels = (MODEL.labels[row.argmax()] for row in scores)
    return [next(labels) if has_moved else None for has_moved in moved]
