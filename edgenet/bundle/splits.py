"""Reads a data set's folders: which pictures are for training, validation and test, and each one's class."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from edgenet.bundle.labels import fold_label

TRAIN, VALIDATION, TEST = range(3)

_PART = re.compile(
    r"(?:(train(?:ing|val)?)|(val|valid|validation|eval|dev)|test(?:ing)?)(?:set|data|dataset|images|labels)?"
)

Folders = tuple[str, ...]


@functools.lru_cache(4096)
def part_named(name: str) -> int | None:
    """Returns the split that a name such as `train`, `Training_Set`, `seg_train`, `cifarTest` or `val2017` means."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    found = {
        TRAIN if one[1] else VALIDATION if one[2] else TEST for word in words if (one := _PART.fullmatch(word.lower()))
    }
    return found.pop() if len(found) == 1 else None


@dataclass(frozen=True)
class FolderLayout:
    # Each picture's split and class folder ("" for none). A picture outside a split data set's splits is in neither.
    parts: dict[str, int]
    folders: dict[str, str]
    is_split: bool
    warnings: list[str]


def read_layout(pictures: Sequence[str]) -> FolderLayout:
    paths = {picture: tuple(picture.split("/")[:-1]) for picture in pictures}
    depth = _wrapping(set(paths.values()))
    paths = {picture: path[depth:] for picture, path in paths.items()}
    splits = _splits(set(paths.values()))
    outside, warnings = set(paths.values()) - splits.keys(), []
    if not (is_split := _is_split(splits, outside, sum(path in splits for path in paths.values()) / len(paths))):
        part_of, inner = dict.fromkeys(paths.values(), TRAIN), {path: path for path in paths.values()}
    else:
        part_of = {path: part_named(path[at]) or TRAIN for path, at in splits.items()}
        inner = {path: path[at + 1 :] for path, at in splits.items()}
        if len(_tops([inner[path] for path in inner if part_of[path] == TRAIN])) < 2:  # As in cat/train and dog/train.
            inner = {path: path[max(0, at - 1) : at] for path, at in splits.items()}
        if others := sorted({"/".join(path[:2]) for path in outside if path}):
            warnings.append(f"Skipped {', '.join(others[:20])}: only train, val and test folders count here.")
    training = {inner[path] for path in inner if part_of[path] == TRAIN}
    depth, classes = _wrapping(training), set(map(fold_label, _tops(training)))
    class_of = {
        path: next((name for name in own[depth if part_of[path] == TRAIN else 0 :] if fold_label(name) in classes), "")
        for path, own in inner.items()
    }
    inside: defaultdict[str, set[str]] = defaultdict(set)
    for path in filter(None, (path[depth:] for path in training)):
        inside[path[0]].update(path[1:2])
    if len(inside) > 1 and len(shared := set.intersection(*inside.values())) > 1:
        example = f"{min(inside)}, and not those inside them, such as {min(shared)}"
        remedy = "If not, name them train and test."
        warnings.append(f"The classes are taken to be the top folders, such as {example}. {remedy}")
    kept = {picture: path for picture, path in paths.items() if path in inner}
    parts = {picture: part_of[path] for picture, path in kept.items()}
    return FolderLayout(parts, {picture: class_of[path] for picture, path in kept.items()}, is_split, warnings)


def _splits(paths: set[Folders]) -> dict[Folders, int]:
    """For each folder within a split, returns the index in its path of the name that gives the split."""
    inside: defaultdict[Folders, set[str]] = defaultdict(set)
    for path in paths:
        for at, name in enumerate(path):
            inside[path[:at]].add(name)
    parts_in = {folder: {part_named(name) for name in names} for folder, names in inside.items()}
    # Beside `train`, a folder such as `train_masks` holds something else.
    plain = {
        (folder, part_named(name))
        for folder, names in inside.items()
        for name in names
        if _PART.fullmatch(name.lower())
    }
    splits = {}
    for path in paths:
        named = [at for at, name in enumerate(path) if part_named(name) is not None]
        # One part may be divided again, as in train_data/train and train_data/val.
        at = next(
            (at for at in reversed(named) if len(parts := parts_in[path[:at]]) > 1 and None not in parts),
            min(named, default=-1),
        )
        if named and (_PART.fullmatch(path[at].lower()) or (path[:at], part_named(path[at])) not in plain):
            splits[path] = at
    return splits


def _wrapping(paths: Collection[Folders]) -> int:
    """Returns the number of top folders that wrap all others, as in an archive. These are not classes or splits."""
    depth = 0
    while len({path[depth] for path in paths if len(path) > depth}) == 1:
        depth += 1
    return depth


def _tops(paths: Collection[Folders]) -> set[str]:
    depth = _wrapping(paths)
    return {path[depth] for path in paths if len(path) > depth}


def _is_split(splits: dict[Folders, int], outside: set[Folders], covered: float) -> bool:
    """Whether `train` is a split, not a class like `car`: it has `val` or `test` beside it, or alone has classes."""
    parts = {part_named(path[at]) for path, at in splits.items()}
    has_classes = len(_tops([path[at + 1 :] for path, at in splits.items() if part_named(path[at]) == TRAIN])) > 1
    others = {path[0] for path in outside if path}
    if len(parts) > 1:
        if others and not has_classes and not all(_PART.fullmatch(path[at].lower()) for path, at in splits.items()):
            return False
        return TRAIN in parts and (covered >= 0.5 or len(others) < 2 or (has_classes and len(others) < 5))
    return has_classes and len(others) < 2 and len(_tops(outside)) < 2
