"""A user's ONNX classifier, brought to the form of an exported one: a float picture in, one row of logits out."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto

from edgenet.build.backbones.metadata import Metadata
from edgenet.build.backbones.picture_input import PictureInput
from edgenet.build.backbones.scores import giving_logits, giving_numbers
from edgenet.build.data.labels import Labels
from edgenet.build.data.preprocessing import IMAGENET, PictureOptions
from edgenet.build.progress import Notes, say
from edgenet.bundle.inputs import printable
from edgenet.bundle.manifest import PICTURE_INPUT
from edgenet.bundle.pictures import Preprocess
from edgenet.cut.files import input_specs, load_model
from edgenet.cut.flow import Flow
from edgenet.cut.precision import widen
from edgenet.errors import InputError, names

# The first with a scale for each channel, which int8 needs.
MIN_OPSET = 13

# What the user is told that a field of `Preprocess` is, and the option that overrides it.
_TOLD = {
    "height": ("size", "size"),
    "channels": ("channel order", "channels"),
    "mean": ("pixel range", "normalises"),
    "resize": ("resizing", "resize"),
}


@dataclass(frozen=True)
class OnnxClassifier:
    model: ModelProto
    preprocess: Preprocess
    classes: int
    # Those that its files give, if they are as many as its classes; and which file.
    labels: Labels
    labels_source: str
    # For each source, what was taken from it about pictures.
    taken: dict[str, list[str]]


def open_classifier(path: Path, options: PictureOptions, scores: str, label_count: int, notes: Notes) -> OnnxClassifier:
    """`scores` names the output to use, and `label_count` is how many labels the user gave. Either may be empty."""
    model, warnings = load_model(path, MIN_OPSET)
    for text in warnings:
        notes.warn(text)
    try:
        return _opened(model, Metadata(model, path, notes), options, scores, label_count, notes)
    except InputError as error:
        text = str(error)
        raise InputError(f"{path}: {text}{'.' * (text[-1] not in '.?')}") from None


def _opened(
    model: ModelProto, metadata: Metadata, options: PictureOptions, scores: str, label_count: int, notes: Notes
) -> OnnxClassifier:
    if metadata.task in ("detect", "segment", "pose", "obb"):
        remedy = "`edgenet model split` makes a bundle that gives its tensors"
        raise InputError(f"is no classifier: its metadata gives its task as {metadata.task}. {remedy}")
    widen(model.graph)
    model = giving_numbers(model)
    specs = input_specs(Flow(model))
    if len(specs) > 1 or not (picture := PictureInput(model, specs[0])).forms:
        raise InputError(
            f"takes {'; '.join(map(str, specs))}, which is not one grey or colour picture. "
            "`edgenet model split` makes a bundle that takes those as .npz files"
        )
    defaults = {"exactly_as": "torchvision"} | metadata.fields
    if defaults.get("channels") == "bgr":  # Defaults are in RGB order.
        defaults |= {key: defaults[key][::-1] for key in defaults.keys() & {"mean", "std"}}
    if "mean" not in defaults:
        defaults |= picture.scaling or IMAGENET
    model, preprocess = picture.adapted(options, defaults, PICTURE_INPUT)
    if not ("mean" in metadata.fields or picture.scaling or options.normalises):
        notes.warn("The ONNX file does not say how to scale pixels. Assuming ImageNet's --mean and --std.")
    example = {PICTURE_INPUT: preprocess.tensor(np.full((preprocess.height, preprocess.width, 3), 128, np.uint8))}
    counts = [label_count] if label_count else [len(labels.names) for labels, _ in metadata.labels]
    model, classes = giving_logits(model, example, scores, counts, notes)
    taken = defaultdict(list)
    for key, (words, option) in _TOLD.items():
        if (
            key in metadata.sources
            and not getattr(options, option)
            and not (key == "height" and key in picture.forms[0])
        ):
            taken[metadata.sources[key]].append(words)
    for source, what in taken.items():
        say(f"From {source}: {names(what)}")
    fitting = [(labels, source) for labels, source in metadata.labels if len(labels.names) == classes]
    if metadata.labels and not (fitting or label_count):
        labels, source = metadata.labels[0]
        notes.warn(printable(f"Not using the {len(labels.names)} labels in {source}: the model has {classes} classes."))
    return OnnxClassifier(model, preprocess, classes, *(fitting or [(Labels([], []), "")])[0], dict(taken))
