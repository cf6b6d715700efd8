"""Which pictures a build has: each one's class, if any, and whether its owner set it aside for validation or test."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torchvision

from edgenet.build.progress import Notes
from edgenet.build.recipe import DATA_SET, Recipe
from edgenet.build.work import fingerprint
from edgenet.bundle.inputs import InputSet, fold_label, printable
from edgenet.bundle.pictures import Picture
from edgenet.errors import EdgenetError, InputError, suggest

TRAIN, VALIDATION, TEST = range(3)
NO_CLASS = -1

# As in train, Training_Set, seg_train or "test data".
_PART = re.compile(
    r"(?:\w+_)?(?:(train(?:ing)?)|(val|valid|validation|eval|dev)|test(?:ing)?)(?:[ _-]?(?:set|data|images))?"
)


@dataclass(frozen=True)
class Listing:
    # Empty if the pictures have no labels.
    classes: list[str]
    parts: list[int]
    # The picture at an index, and the index of its class.
    read: Callable[[int], tuple[Picture, int]]
    name: Callable[[int], str]
    # Changes when the pictures do.
    key: str


def list_pictures(recipe: Recipe, notes: Notes) -> Listing:
    if recipe.images.lower().startswith(DATA_SET):
        return _data_set(recipe.images[len(DATA_SET) :], recipe)
    return _folder(InputSet(Path(recipe.images)), notes)


def _part(folder: str) -> int | None:
    match = _PART.fullmatch(folder.lower())
    return match and (TRAIN if match[1] else VALIDATION if match[2] else TEST)


def _folder(inputs: InputSet, notes: Notes) -> Listing:
    names = inputs.names
    # Folders that hold everything, as the top of an archive does, say nothing.
    depth = 0
    while names[0].count("/") > depth and len({name.split("/")[depth] for name in names}) == 1:
        depth += 1
    inside: dict[str, set[str]] = defaultdict(set)
    for name in names:
        if steps := name.split("/")[depth:-1]:
            inside[steps[0]].update(steps[1:2])
    part_of = {top: part for top in inside if (part := _part(top)) is not None}
    # With no `val` or `test` beside it, `train` is a class like `car`, unless only it has folders of its own.
    is_alone = len(inside) < 3 and all(len(inside[top]) > 1 if top in part_of else not inside[top] for top in inside)
    is_split = TRAIN in part_of.values() and (len(set(part_of.values())) > 1 or is_alone)
    if is_split:
        if others := sorted(inside.keys() - part_of.keys()):
            notes.warn(f"Skipped {printable(', '.join(others[:20]))}: only train, val and test folders count here.")
        names = [name for name in names if name.count("/") > depth and name.split("/")[depth] in part_of]
    elif len(inside) > 1 and len(shared := set.intersection(*inside.values())) > 1:
        example = printable(f"{min(inside)}, and not those inside them, such as {min(shared)}")
        notes.warn(f"The classes are taken to be the top folders, such as {example}. If not, name them train and test.")
    parts, folders = [], []
    for name in names:
        steps = name.split("/")[depth:-1]
        parts.append(part_of[steps.pop(0)] if is_split else TRAIN)
        folders.append(steps[0] if steps else "")
    spelling = {fold_label(folder): folder for folder, part in zip(folders, parts, strict=True) if part == TRAIN}
    # Sorted as torchvision's ImageFolder sorts them, which is the order of most trained heads.
    classes = sorted(filter(None, spelling.values()))
    classes = classes if len(classes) > 1 else []
    index = {fold_label(folder): place for place, folder in enumerate(classes)}
    return Listing(
        classes,
        parts,
        read=lambda at: (inputs.read(names[at]), index.get(fold_label(folders[at]), NO_CLASS)),
        name=names.__getitem__,
        key=fingerprint([(ascii(name), inputs.stamp(name)) for name in names]),
    )


def _data_set(name: str, recipe: Recipe) -> Listing:
    known = {known.lower(): known for known in torchvision.datasets.__all__ if known[0].isupper()}
    if name.lower() not in known:
        raise InputError(f"images: torchvision has no data set {name}. {suggest(name, known.values())}")
    kind = getattr(torchvision.datasets, known[name.lower()])
    learn, test = (_open(kind, recipe.data_dir, part) for part in ("train", "test"))
    if not isinstance(learn[0][1], int):
        raise InputError(f"images: {name} does not give each picture one class.")
    classes = [one if isinstance(one, str) else one[0] for one in getattr(learn, "classes", [])]
    if not classes:
        classes = [str(number) for number in range(1 + max(learn[at][1] for at in range(len(learn))))]
    return Listing(
        recipe.labels if len(recipe.labels) == len(classes) else classes,
        [TRAIN] * len(learn) + [TEST] * len(test),
        read=lambda at: learn[at] if at < len(learn) else test[at - len(learn)],
        name=lambda at: f"{name}[{at}]",
        key=fingerprint(kind.__name__, len(learn), len(test)),
    )


def _open(kind: Any, folder: str, part: str) -> Any:
    parameters = inspect.signature(kind).parameters
    choice: dict[str, object] = {"train": part == "train"} if "train" in parameters else {}
    if "split" in parameters and not choice:
        choice = {"split": parameters["split"].default if part == "train" else part}
    if not choice or "download" not in parameters:
        raise InputError(f"images: {kind.__name__} has no training and test parts to download. Use class folders.")
    try:
        return kind(folder, download=True, **choice)
    except (TypeError, ValueError) as error:
        if part == "test":
            return []
        raise InputError(f"images: {kind.__name__} cannot be opened by name alone: {error}") from None
    except (OSError, RuntimeError) as error:
        raise EdgenetError(f"{kind.__name__} is not in {folder} and cannot be downloaded: {error}") from None
