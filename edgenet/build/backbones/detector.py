"""Identifies the family of a user's ONNX detector, which determines its preprocessing and its output layout."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto

from edgenet.build.backbones.onnx_file import OnnxFile, Trial
from edgenet.build.data.labels import Labels, numbered, require_count
from edgenet.build.data.preprocessing import IMAGENET, Family
from edgenet.build.progress import say
from edgenet.bundle.labels import LabelIndex
from edgenet.bundle.manifest import Detector, Layout
from edgenet.bundle.pictures import Preprocess
from edgenet.errors import InputError, names, suggest
from edgenet.fabric.wire.tensors import Tensors
from edgenet.model.cut.parts import pruned
from edgenet.model.tasks.layouts import cell_count

MIN_SCORE = 0.3
# The class count to assume if a model gives class numbers and no file says how many classes there are.
MOST_CLASSES = 1000
# A model that keeps only its best boxes gives at most this many rows.
MOST_KEPT = 1000

_PLAIN = {"mean": (0.0,), "std": (1.0,)}
_YOLO = {"resize": "letterbox", "exactly_as": "opencv", **_PLAIN}
# How each family's own code prepares a picture.
_PICTURES: dict[Family, dict[str, Any]] = {
    "yolov5": _YOLO,
    "yolov8": _YOLO,
    "yolov10": _YOLO,
    "yolox": _YOLO | {"resize": "letterbox_top_left", "channels": "bgr", "std": (1 / 255,)},
    "detr": {"resize": "fit", "height": 800, "width": 1333, "exactly_as": "transformers", **IMAGENET},
    "rtdetr": {"resize": "stretch", "height": 640, "width": 640, "exactly_as": "transformers", **_PLAIN},
    "ssd": {"resize": "stretch", "height": 300, "width": 300, "mean": (0.5,), "std": (0.5,)},
}
# The IoU above which each family's own code suppresses a box.
_IOU: dict[str, float] = {"yolov5": 0.45, "yolov8": 0.7, "yolox": 0.45}
# These model types have RT-DETR's outputs and DETR's preprocessing.
_SIGMOID_DETRS = ("conditional_detr", "deformable_detr")
_MODEL_TYPES: dict[str, Family] = {
    **dict.fromkeys(("detr", "table-transformer", "yolos"), "detr"),
    **dict.fromkeys(("rt_detr", "rt_detr_v2", "d_fine", *_SIGMOID_DETRS), "rtdetr"),
}
_NO_LABEL = ("N/A", "???", "background", "__background__")


class _OutputFormat(NamedTuple):
    layout: Layout
    outputs: tuple[str, ...]
    # None where the outputs give each box's class as a number.
    classes: int | None = None


@dataclass(frozen=True)
class OnnxDetector:
    model: ModelProto
    preprocess: Preprocess
    detector: Detector
    labels: Labels
    labels_source: str
    # Has the same meaning as `Stage.classes`.
    classes: tuple[int, ...]


def is_detector(file: OnnxFile) -> bool:
    if file.options.decoder or file.metadata.task == "detect" or file.metadata.model_type in _MODEL_TYPES:
        return True
    shapes = [one.shape for one in file.first_trial.outputs.values()]
    has_boxes = any(
        len(shape) in (2, 3) and shape[-1] == 4 and (len(shape) == 3 or len(shapes) > 2) for shape in shapes
    )
    return has_boxes or (len(shapes) == 1 and len(shapes[0]) in (2, 3) and 1 not in shapes[0][-2:])


def open_detector(file: OnnxFile, given: Labels | None) -> OnnxDetector:
    options = file.options
    family = options.decoder or _stated_family(file)
    trial = None if family else file.first_trial
    with file.naming():
        if file.metadata.task in ("segment", "pose", "obb") or options.resize == "crop":
            what = "a detector cannot be cropped" if options.resize else f"its task is {file.metadata.task}"
            raise InputError(f"{what}. `edgenet model split` makes a bundle that gives its raw tensors")
        family = family or _evident_family(trial)  # type: ignore[arg-type]
        is_ultralytics = "ultralytics" in file.metadata.own.get("author", "").lower()
        pictures = _PICTURES["detr" if file.metadata.model_type in _SIGMOID_DETRS else family]
        trial = file.tried(pictures | ({"exactly_as": "opencv"} if is_ultralytics else {}))
        if not (form := _output_format(family, trial, file)):
            raise InputError(f"its outputs are not those of {family}: {_shapes(trial.outputs)}. See --decoder")
        say(f"Detector: {family}")
        if family == "ssd" and not file.knows_scaling:
            file.notes.warn("Assuming that the SSD takes pixels of -1 to 1. If not, give --mean and --std.")
        labels, source = _labels(file, given, form)
        classes = _classes(labels, form, options.classes)
    graph = (model := deepcopy(trial.model)).graph
    for unused in [one for one in graph.output if one.name not in form.outputs]:
        graph.output.remove(unused)
    detector = Detector(
        layout=form.layout,
        outputs=form.outputs,
        min_score=options.min_score or MIN_SCORE,
        iou=_IOU.get(form.layout),
    )
    return OnnxDetector(pruned(model), trial.preprocess, detector, Labels(labels.names, []), source, classes)


def _stated_family(file: OnnxFile) -> Family | None:
    own = file.metadata.own
    if own.get("author", "").lower() == "ultralytics":
        return (
            "rtdetr" if "rtdetr" in f"{own.get('head')} {own.get('description')}".lower().replace("-", "") else "yolov8"
        )
    return _MODEL_TYPES.get(file.metadata.model_type)


def _evident_family(trial: Trial) -> Family:
    """Infers the family from the outputs' shapes. Raises InputError if the shapes are ambiguous."""
    outputs, size = trial.outputs, (trial.preprocess.width, trial.preprocess.height)
    cells, first = [cell_count(size, levels) for levels in (3, 4)], next(iter(outputs.values()))
    if len(outputs) == 1 and first.ndim == 3:
        rows, columns = first.shape[1:]
        if columns in cells and rows > 4:
            return "yolov8"
        if rows / 3 in cells and columns > 5:
            return "yolov5"
        if rows in cells and columns > 5 and _is_undecoded(first):
            return "yolox"
    if _ssd_outputs(outputs):
        return "ssd"
    raise InputError(
        f"seems to be a detector, but its outputs do not tell its family: {_shapes(outputs)}. "
        f"Give --decoder, one of: {names(_PICTURES, 9)}. For another model, use `edgenet model split`"
    )


def _is_undecoded(output: Any) -> bool:
    """Whether the box centres are offsets within a cell. Decoded centres grow from the first cell to the last."""
    return bool(np.median(np.abs(output[0, :, :2])) < 8)


def _shapes(outputs: Tensors) -> str:
    return names(f"{name} {list(value.shape)}" for name, value in outputs.items())


def _output_format(family: Family, trial: Trial, file: OnnxFile) -> _OutputFormat | None:
    outputs = trial.outputs
    boxes = next((name for name, one in outputs.items() if one.ndim > 1 and one.shape[-1] == 4 and "box" in name), None)
    if family in ("detr", "rtdetr") and len(tables := [name for name, one in outputs.items() if one.ndim == 3]) > 1:
        boxes = boxes or min(reversed(tables), key=lambda name: outputs[name].shape[2] != 4)
        logits = min((name for name in tables if name != boxes), key=lambda name: "logit" not in name)
        if outputs[boxes].shape == (*outputs[logits].shape[:2], 4):
            count = outputs[logits].shape[2]  # DETR's last logit means no object, and is not a class.
            return _OutputFormat(family, (logits, boxes), count - 1 if family == "detr" else count)
    if family == "ssd" and (four := _ssd_outputs(outputs)):
        return _OutputFormat("ssd", four)
    named = [next((name for name in outputs if word in name.lower()), None) for word in ("score", "label", "class")]
    if boxes and named[0] and (classes := named[1] or named[2]):
        return _OutputFormat("lists", (boxes, named[0], classes))
    name, first = next(iter(outputs.items()))
    return _one_table(family, name, first) if first.ndim in (2, 3) else None


def _one_table(family: Family, name: str, output: Any) -> _OutputFormat | None:
    rows, columns = output.shape[-2:]
    # Check the row count too: a raw one-class YOLOv5 also has six columns, and its float16 class score is 1.
    is_best = columns == 6 and rows <= MOST_KEPT and bool((output[..., 5] % 1 == 0).all())
    if family == "rtdetr" and columns > 4:
        return (
            _OutputFormat("rtdetr_best", (name,)) if is_best else _OutputFormat("rtdetr_scores", (name,), columns - 4)
        )
    if not family.startswith("yolo"):
        return None
    # The next two layouts come from models that do their own non-maximum suppression, or need none.
    if output.ndim == 2 and columns == 7:
        return _OutputFormat("yolov7", (name,))
    if is_best:
        return _OutputFormat("corners", (name,))
    if family == "yolov8" and columns > rows > 4:
        return _OutputFormat("yolov8", (name,), rows - 4)
    if family in ("yolov5", "yolox") and rows > columns > 5:
        return _OutputFormat("yolox" if family == "yolox" and _is_undecoded(output) else "yolov5", (name,), columns - 5)
    return None


def _ssd_outputs(outputs: Tensors) -> tuple[str, ...] | None:
    """Returns the names of an SSD's outputs for boxes, scores, classes and count, or None for another model.

    TensorFlow Lite's outputs have meaningless names, and come in one of two orders.
    """
    usual = ("detection_boxes", "detection_scores", "detection_classes", "num_detections")
    if all(named := [next((name for name in outputs if name.partition(":")[0] == word), "") for word in usual]):
        return tuple(named)
    boxes, rows, count = ([name for name, one in outputs.items() if one.ndim == rank] for rank in (3, 2, 1))
    if (len(boxes), len(rows), len(count)) != (1, 2, 1) or outputs[boxes[0]].shape[2] != 4:
        return None
    rows = rows[::-1] if next(iter(outputs)) == boxes[0] else rows
    return boxes[0], *sorted(rows, key=lambda name: bool((outputs[name] % 1 == 0).all())), count[0]


def _labels(file: OnnxFile, given: Labels | None, form: _OutputFormat) -> tuple[Labels, str]:
    if given:
        if form.classes:
            require_count(given, form.classes)
        return given, ""
    for labels, source in file.metadata.labels:
        if form.classes in (None, len(labels.names)):
            return labels, source
    return numbered(form.classes or MOST_CLASSES, file.notes), ""


def _classes(labels: Labels, form: _OutputFormat, wanted: list[str]) -> tuple[int, ...]:
    index, count = LabelIndex(labels.names), len(labels.names)
    for name in (name for name in wanted if not index.find_or_count(name)):
        raise InputError(f"--classes: it has no label {name}. {suggest(name, labels.names)}")
    kept = {at for name in wanted for at in index.find_or_count(name)}
    kept = kept or {at for at, name in enumerate(labels.names) if name not in _NO_LABEL}
    numbers = list(range(count))
    if form.classes is None and labels.ids and all(map(str.isdecimal, labels.ids)):
        numbers = [min(int(one), 100_000) for one in labels.ids]
    elif form.outputs[-2:][0].startswith("detection_classes") and labels.names[0] not in (*_NO_LABEL, "0"):
        numbers = [number + 1 for number in numbers]  # TensorFlow's Object Detection API counts from 1.
    label_of = {number: at for at, number in enumerate(numbers) if at in kept}
    classes = tuple(label_of.get(number, -1) for number in range(max(numbers) + 1))
    return () if classes == tuple(range(count)) else classes
