"""Lists a build's pictures, each with its class, if any, and its split: training, validation or test."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torchvision

from edgenet.build.progress import Notes, say
from edgenet.build.recipe import DATA_SET, Recipe
from edgenet.build.work import fingerprint
from edgenet.bundle.annotations import Annotations
from edgenet.bundle.inputs import InputSet, printable
from edgenet.bundle.labels import fold_label, plain_number
from edgenet.bundle.pictures import Picture
from edgenet.bundle.splits import TEST, TRAIN, read_layout
from edgenet.errors import EdgenetError, InputError, names, suggest
from edgenet.formats.files import expanded

NO_CLASS = -1

# Files of these kinds among the pictures may hold labels.
_DATA = (".csv", ".tsv", ".txt", ".jsonl", ".json", ".xml", ".xls", ".xlsx", ".ods", ".mat", ".parquet")
_NOT_LABELS = re.compile(r"(?i)readme|licen[cs]e|notes|submission")


@dataclass(frozen=True)
class Listing:
    # Empty if the pictures have no labels.
    classes: list[str]
    parts: list[int]
    # Takes an index, and returns that picture and the index of its class.
    read: Callable[[int], tuple[Picture, int]]
    name: Callable[[int], str]
    # A fingerprint that changes when the pictures change.
    key: str
    # Whether the pictures are a video's frames, in order.
    is_footage: bool = False


def list_pictures(recipe: Recipe, notes: Notes) -> Listing:
    if recipe.images.lower().startswith(DATA_SET):
        return _data_set(recipe.images[len(DATA_SET) :], recipe)
    return _folder(InputSet(Path(recipe.images)), recipe, notes)


def _folder(inputs: InputSet, recipe: Recipe, notes: Notes) -> Listing:
    layout = read_layout(inputs.names)
    tables = inputs.annotations(expanded(recipe.annotations) if recipe.annotations else None, recipe.label_column)
    labels, parts = layout.folders, layout.parts
    classes = _classes(labels, parts)
    if _goes_by_tables(tables, labels, classes, recipe, notes):
        say(printable(f"Labels: from {names(f'{table} ({where})' for table, where in tables.sources.items())}"))
        if disputed := sorted(tables.disputed):
            notes.warn(printable(f"Skipped {len(disputed)} pictures with several labels: {names(disputed, 3)}."))
        labels = {name: label for name, label in tables.labels.items() if name not in tables.disputed}
        if not layout.is_split and TRAIN in tables.parts.values():
            parts = parts | tables.parts
        classes = _classes(labels, parts, tables.order, numbers_count=True)
    else:
        for text in layout.warnings:
            notes.warn(printable(text))
        # A table often labels the one split that has no class folders.
        labels = {name: folder or tables.labels.get(name, "") for name, folder in labels.items()}
    if not classes and recipe.method == "auto":
        _warn_of_unread_labels(inputs, notes)
    pictures, index = list(parts), {_key(name): place for place, name in enumerate(classes)}
    truth = [index.get(_key(labels.get(name, "")), NO_CLASS) for name in pictures]
    return Listing(
        classes,
        list(parts.values()),
        read=lambda at: (inputs.read(pictures[at]), truth[at]),
        name=pictures.__getitem__,
        key=fingerprint([(ascii(name), inputs.stamp(name), parts[name]) for name in pictures], truth),
        is_footage=inputs.fps is not None,
    )


@functools.lru_cache(65_536)
def _key(label: str) -> str:
    return plain_number(fold_label(label))


def _classes(
    labels: Mapping[str, str], parts: Mapping[str, int], order: Sequence[str] = (), numbers_count: bool = False
) -> list[str]:
    """Returns the training pictures' classes, in the order of torchvision's ImageFolder and of most trained heads."""
    spelling = {_key(label): label for name, label in labels.items() if label and parts.get(name) == TRAIN}
    classes = [label for label in order if _key(label) in spelling] or sorted(spelling.values())
    if numbers_count and not order and all(map(str.isdecimal, classes)):
        classes.sort(key=len)
    return classes if len(classes) > 1 else []


def _goes_by_tables(
    tables: Annotations, folder_of: Mapping[str, str], folders: list[str], recipe: Recipe, notes: Notes
) -> bool:
    """Whether labels come from tables. Class folders take priority, unless the user names a table or a column."""
    is_asked, has_labels = bool(recipe.annotations or recipe.label_column), len(set(tables.labels.values())) > 1
    if not has_labels and (is_asked or (tables.problems and not folders and recipe.method != "distill")):
        subject = f"{recipe.annotations} gives no" if recipe.annotations else f"No table in {recipe.images} gives"
        problem = next(iter(tables.problems), f"{subject} labels to these pictures.")
        otherwise = "" if is_asked else " To learn without labels, give --method distill."
        raise InputError(printable(problem) + otherwise)
    if has_labels and (is_asked or not folders):
        for problem in tables.problems:
            notes.warn(printable(f"Not read: {problem}"))
        return True
    # A table agrees with the folders if each folder has one label, and each label has one folder.
    pairs = {(_key(folder_of[name]), _key(label)) for name, label in tables.labels.items() if folder_of.get(name)}
    if has_labels and any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
        table = printable(next(iter(tables.sources)))
        notes.warn(f"The classes are taken from the folders, but {table} has others. To use those, give --annotations.")
    return False


def _warn_of_unread_labels(inputs: InputSet, notes: Notes) -> None:
    remedy = "Labels are read from class folders, or from a CSV file with a picture's name and its label in each row."
    if unread := [name for name in inputs.others if name.lower().endswith(_DATA) and not _NOT_LABELS.search(name)]:
        notes.warn(printable(f"Learning without labels, because none could be read from {names(unread, 3)}. {remedy}"))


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
