"""The true boxes of a feed's pictures, in the format of YOLO, COCO or MOTChallenge, or from another run's results."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from edgenet.build.data.labels import labels_in
from edgenet.bundle.inputs import InputSet, printable, walk
from edgenet.bundle.labels import LabelIndex
from edgenet.bundle.manifest import Manifest
from edgenet.bundle.pictures import shown
from edgenet.errors import InputError, names, needing
from edgenet.formats.files import read_text
from edgenet.research.lab.feeds.mot import mot_boxes, mot_file

MAX_FILE_BYTES = 512 << 20
# COCO's categories are numbered with gaps, which DETR keeps.
COCO_IDS, COCO_GAPS = 91, (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
_NAME_FILES = ("data.yaml", "dataset.yaml", "classes.txt", "obj.names")


class TrueBox(NamedTuple):
    label: str
    # The edges are fractions of the frame's width and height.
    left: float
    top: float
    right: float
    bottom: float
    # COCO's mark for a region of many objects. A detection in that region counts as neither right nor wrong.
    is_crowd: bool = False


class BoxTruth:
    def __init__(self, inputs: InputSet, manifest: Manifest, given: Path | None) -> None:
        """If no file or folder is `given`, the boxes are read from where data sets usually keep them."""
        self._inputs, self._labels = inputs, manifest.labels
        self._kept = set(manifest.kept_labels)
        # The key is a result's `input`. A picture with no entry has no known truth.
        self.boxes: dict[str, list[TrueBox]] = {}
        self.cautions: list[str] = []
        mot = mot_file(given) if given else None
        found = self._mot(mot) if mot else self._given(given) if given else self._found()
        if given and not found:
            raise InputError(f"--annotations {given}: has no boxes for the pictures in {inputs.path}.")
        index = LabelIndex(manifest.labels)
        own = {label: index.by_name(label) for label in {box.label for boxes in found.values() for box in boxes}}
        spelled = {label: manifest.labels[places[0]] for label, places in own.items() if places}
        if unknown := sorted(own.keys() - spelled.keys()):
            self.cautions.append(f"Objects of {names(unknown)} are not scored: the model has no such label.")
        # The only labels that are scored, if the truth does not cover all. A tracking benchmark marks only people.
        self.labels = set(spelled.values()) if mot else set()
        for name, boxes in found.items():
            kept = (box._replace(label=spelled[box.label]) for box in boxes if spelled.get(box.label) in self._kept)
            self.boxes[printable(name)] = list(kept)

    def _given(self, path: Path) -> dict[str, list[TrueBox]]:
        if path.is_dir():
            return self._yolo({name: path / name for name in walk(path)}, path)
        text = read_text(path, MAX_FILE_BYTES)
        return self._results(path, text) if path.suffix.lower() == ".jsonl" else self._coco(str(path), text, "")

    def _mot(self, path: Path) -> dict[str, list[TrueBox]]:
        """Frames after the last one with a box have no known truth."""
        frames, boxes = self._inputs.in_order, list(mot_boxes(path))
        with shown(self._inputs.read(frames[0]), (1, 1)) as (_, size):
            found = {name: list[TrueBox]() for name in frames[: 1 + max((one.frame for one in boxes), default=-1)]}
        for box in (one for one in boxes if one.frame < len(frames)):
            left, top, right, bottom = np.divide(box.edges, size * 2).clip(0, 1).tolist()
            found[frames[box.frame]].append(TrueBox(box.label, left, top, right, bottom))
        return found

    def _found(self) -> dict[str, list[TrueBox]]:
        inputs, found = self._inputs, dict[str, list[TrueBox]]()
        for name in (
            name for name in inputs.others if re.search(r"(?i)(coco|instances|annotations)[^/]*\.json$", name)
        ):
            found |= self._coco(name, inputs.text(name), posixpath.dirname(name))
        root = inputs.path.resolve()
        if found or inputs.fps:
            return found
        for path in root.parent.glob(f"annotations/instances_{root.name}.json"):
            return self._coco(str(path), read_text(path, MAX_FILE_BYTES), "")
        # Ultralytics keeps images/train/a.jpg and labels/train/a.txt.
        if "images" in root.parts and root.is_dir():
            at = len(root.parts) - 1 - root.parts[::-1].index("images")
            if (folder := Path(*root.parts[:at], "labels", *root.parts[at + 1 :])).is_dir():
                return self._given(folder)
        return self._yolo({name: name for name in inputs.others}, root)

    def _finder(self) -> Callable[[str], str | None]:
        """Returns a function that finds the picture for a name in the annotations. Video frames match by number."""
        inputs, by_ending = self._inputs, defaultdict(list)
        for name in inputs.names:
            steps = _path_parts(name)
            for start in range(len(steps)):
                by_ending[steps[start:]].append(name)

        def find(text: str) -> str | None:
            steps = _path_parts(text)
            if inputs.fps and (number := re.search(r"\d{1,9}$", steps[-1])):
                # Ultralytics names a frame VIDEO_N, and counts N from 1.
                at = int(number[0]) - (steps[-1] == f"{inputs.path.stem}_{number[0]}".casefold())
                return inputs.names[at] if 0 <= at < len(inputs.names) else None
            found = next((by_ending[steps[at:]] for at in range(len(steps)) if steps[at:] in by_ending), [])
            return found[0] if len(found) == 1 else None

        return find

    def _coco(self, source: str, text: str, folder: str) -> dict[str, list[TrueBox]]:
        find = self._finder()
        try:
            data = json.loads(text)
            labels = {one["id"]: str(one["name"]) for one in data["categories"]}
            pictures = {one["id"]: (find(posixpath.join(folder, one["file_name"])), one) for one in data["images"]}
            found: dict[str, list[TrueBox]] = {name: [] for name, _ in pictures.values() if name}
            for one in data["annotations"]:
                name, picture = pictures[one["image_id"]]
                (left, top, width, height), across, down = map(float, one["bbox"]), picture["width"], picture["height"]
                edges = left / across, top / down, (left + width) / across, (top + height) / down
                found.get(name or "", []).append(TrueBox(labels[one["category_id"]], *edges, bool(one.get("iscrowd"))))
        except (ValueError, LookupError, TypeError, ZeroDivisionError, RecursionError) as error:
            raise InputError(f"{source}: is not in COCO's format ({type(error).__name__}: {error}).") from None
        return found

    def _results(self, path: Path, text: str) -> dict[str, list[TrueBox]]:
        find, found = self._finder(), {}
        try:
            for result in map(json.loads, filter(str.strip, text.splitlines())):
                if result.get("objects") is not None and (name := find(result["input"])):
                    sides = result["frame_size"] * 2
                    found[name] = [
                        TrueBox(one["label"], *(edge / side for edge, side in zip(one["box"], sides, strict=True)))
                        for one in result["objects"]
                    ]
        except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise InputError(f"{path}: is not a detector's results.jsonl ({type(error).__name__}: {error}).") from None
        return found

    def _yolo(self, files: dict[str, Any], folder: Path) -> dict[str, list[TrueBox]]:
        """`files` maps each name to a path, or to a name among the inputs. A picture with no file has no objects."""
        find = self._finder()
        own = {name: file for text, file in files.items() if text.lower().endswith(".txt") and (name := find(text))}
        labels, found = self._class_names(folder) if own else [], {name: list[TrueBox]() for name in self._inputs.names}
        for name, file in own.items():
            text = read_text(file, 1 << 24) if isinstance(file, Path) else self._inputs.text(file)
            found[name] = list(_yolo_boxes(file, text, labels))
        return found if own else {}

    def _class_names(self, folder: Path) -> list[str]:
        """Returns the data set's class names, or else the model's. YOLO's class numbers skip COCO's gaps."""
        for path in (one / name for one in (folder, *list(folder.parents)[:2]) for name in _NAME_FILES):
            if path.is_file() and path.suffix != ".yaml":
                return [line.strip() for line in read_text(path, 1 << 20).splitlines() if line.strip()]
            if path.is_file():
                return _names_in_yaml(path)
        is_coco = len(self._labels) == COCO_IDS and self._labels[1] == "person"
        return [label for at, label in enumerate(self._labels) if not (is_coco and at in COCO_GAPS)]


def _names_in_yaml(path: Path) -> list[str]:
    with needing("plan", f"Reading {path}"):
        import yaml
    try:
        return labels_in(yaml.safe_load(read_text(path, 1 << 20))["names"]).names
    except (yaml.YAMLError, ValueError, LookupError, TypeError):
        raise InputError(f"{path}: needs `names`, a list of the classes.") from None


def _path_parts(path: str) -> tuple[str, ...]:
    parts = PurePosixPath(path.replace("\\", "/").casefold()).with_suffix("").parts if path.strip("./\\") else ("",)
    return tuple(part for part in parts[:-1] if part not in ("images", "labels")) + parts[-1:]


def _yolo_boxes(source: object, text: str, labels: list[str]) -> Iterator[TrueBox]:
    """Each line has a class's number, and then a centre and a size, or the points of an outline."""
    for number, line in enumerate(text.splitlines(), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            kind, *values = map(float, line.split())
            is_class = kind.is_integer() and 0 <= kind < len(labels)
            if not (is_class and len(values) >= 4 and all(-0.5 <= one <= 1.5 for one in values)):
                raise ValueError
        except ValueError:
            expected = f"a class from 0 to {len(labels) - 1}, and a centre and a size from 0 to 1"
            example = "with spaces and decimal points, as in `0 0.5 0.5 0.2 0.1`"
            raise InputError(f"{source}: line {number} must hold {expected}, {example}.") from None
        if len(values) > 5:
            yield TrueBox(labels[int(kind)], min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
        else:
            x, y, width, height = values[:4]
            yield TrueBox(labels[int(kind)], x - width / 2, y - height / 2, x + width / 2, y + height / 2)
