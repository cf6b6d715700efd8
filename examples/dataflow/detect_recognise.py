"""The actors of detect_recognise.toml. Clothes pass a camera now and then; the rest of the time it sees only noise."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from edgenet.bundle.inputs import InputSet
from edgenet.bundle.pictures import open_picture
from edgenet.release import DEMO_IMAGES


def camera(frames: int) -> Iterator[np.ndarray]:
    clothes, chance = InputSet(DEMO_IMAGES), np.random.default_rng(0)
    for _ in range(frames):
        if chance.random() < 0.4:
            yield np.asarray(open_picture(clothes.read(str(chance.choice(clothes.names)))))
        else:
            yield chance.integers(0, 12, (28, 28), np.uint8)


def fork(image: np.ndarray) -> dict[str, np.ndarray]:
    return {"look": image, "keep": image}


def detect(image: np.ndarray) -> bool:
    return bool(image.max() > 50)


def switch(image: np.ndarray, found: int) -> list[np.ndarray]:
    return [image] * found


def select(results: list[dict[str, Any]]) -> str | None:
    return results[0]["label"] if results else None


def notify(label: str | None) -> str | None:
    return label and f"saw: {label}"
