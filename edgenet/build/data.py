"""The pictures a build learns from, resized once into a file and split into training, validation and test."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torchvision
from numpy.typing import NDArray

from edgenet.build.progress import track
from edgenet.build.recipe import Recipe
from edgenet.build.rows import Rows
from edgenet.bundle.pictures import Preprocess
from edgenet.errors import EdgenetError, InputError, suggest

MAX_VALIDATION = 5000


@dataclass(frozen=True)
class DataSet:
    pixels: Rows
    preprocess: Preprocess
    labels: list[str]
    truth: NDArray[np.int64]
    train: NDArray[np.int64]
    validation: NDArray[np.int64]
    test: NDArray[np.int64]

    def batch(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        return self.preprocess.normalise(self.pixels.read(rows))


def load_data(recipe: Recipe, preprocess: Preprocess, work: Path) -> DataSet:
    learn, test = (_torchvision_set(recipe, train) for train in (True, False))
    pixels = Rows(work / "pixels.u8", (preprocess.height, preprocess.width, preprocess.depth), np.uint8)
    pixels.truncate(0)
    truth = []
    for part, title in ((learn, "Reading training pictures"), (test, "Reading test pictures")):
        for index in track(range(len(part)), title):
            picture, label = part[index]
            pixels.append(preprocess.pixels(picture))
            truth.append(label)
    order = np.random.default_rng(recipe.seed).permutation(len(learn))
    held = min(MAX_VALIDATION, len(learn) // 5)
    return DataSet(
        pixels,
        preprocess,
        labels=recipe.labels or list(learn.classes),
        truth=np.array(truth, np.int64),
        train=np.sort(order[held:]),
        validation=np.sort(order[:held]),
        test=np.arange(len(learn), len(truth)),
    )


def _torchvision_set(recipe: Recipe, train: bool) -> Any:
    name = recipe.images.removeprefix("torchvision:")
    if name not in torchvision.datasets.__all__:
        raise InputError(f"images: torchvision has no data set {name}. {suggest(name, torchvision.datasets.__all__)}")
    try:
        return getattr(torchvision.datasets, name)(recipe.data_dir, train=train, download=True)
    except (OSError, RuntimeError) as error:
        raise EdgenetError(f"{name} is not in {recipe.data_dir} and cannot be downloaded: {error}") from None
