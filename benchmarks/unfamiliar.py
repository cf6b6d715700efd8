"""The check for unfamiliar pictures, built without some classes and then shown them.

python benchmarks/unfamiliar.py cifar10 horse,ship,truck 800 --backbone timm/resnet50.a1_in1k --size 128 --int8

The number is how many pictures of each class it is built from. The options after it are those of `model build`.
"""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from harness import EDGENET, Bench
from sklearn.metrics import roc_auc_score

from edgenet.bundle.manifest import Bundle, open_bundle
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.sessions import Session

TESTED_EACH = 150


def build(data: Path, left_out: list[str], each: int, options: list[str], folder: Path) -> Bundle:
    for source in (one for one in (data / "train").iterdir() if one.name not in left_out):
        (place := folder / "pictures" / source.name).mkdir(parents=True)
        for picture in sorted(source.iterdir())[:each]:
            (place / picture.name).symlink_to(picture.resolve())
    words = ["model", "build", "--images", str(folder / "pictures"), "--ood-check", "--out", str(folder / "bundle")]
    subprocess.run([*EDGENET, *words, *options], check=True)
    return open_bundle(folder / "bundle")


def exits_of(bundle: Bundle, sessions: list[Session], picture: Path) -> list[tuple[float, float]]:
    """Each exit's confidence, and its check's score."""
    assert bundle.manifest.preprocess
    tensors, found = {"image": bundle.manifest.preprocess.tensor(picture)}, []
    for stage, session in zip(bundle.manifest.stages, sessions, strict=True):
        tensors |= session.run(tensors)
        logits = tensors[stage.logits or ""] / stage.temperature
        found.append((1 / np.exp(logits - logits.max()).sum(), tensors[stage.ood_score or ""].item()))
    return found


def measure(bundle: Bundle, pictures: list[Path]) -> None:
    sessions = [Session(bundle.folder / stage.file, Processor(["cpu"], threads=1)) for stage in bundle.manifest.stages]
    with ThreadPoolExecutor() as pool:
        confidence, score = np.array(list(pool.map(partial(exits_of, bundle, sessions), pictures))).T
    is_other = np.array([one.parent.name not in bundle.manifest.labels for one in pictures])
    left_early = ((bundle.manifest.thresholds < confidence[:-1].T) & (score[:-1].T <= 0)).any(axis=1)
    doubt, refused = -confidence[-1], score[-1] > 0
    ways = {
        "The check, at the last exit": (refused, score[-1]),
        "The check, at the default thresholds": (refused & ~left_early, None),
        "Confidence alone, passing as many": (
            doubt > np.quantile(doubt[~is_other], 1 - refused[~is_other].mean()),
            doubt,
        ),
    }
    rows = [
        (
            name,
            f"{1 - no[~is_other].mean():.1%}",
            f"{no[is_other].mean():.1%}",
            "" if by is None else f"{roc_auc_score(is_other, by):.3f}",
        )
        for name, (no, by) in ways.items()
    ]
    Bench().table("Unfamiliar pictures", ("", "Its own passed", "Others refused", "AUROC"), rows)


if __name__ == "__main__":
    root, classes, count, *rest = sys.argv[1:]
    tested = [one for own in sorted(Path(root, "test").iterdir()) for one in sorted(own.iterdir())[:TESTED_EACH]]
    with tempfile.TemporaryDirectory() as scratch:
        measure(build(Path(root), classes.split(","), int(count), rest, Path(scratch)), tested)
