"""Adapts a user's ONNX classifier to take a float picture and give one row of logits, as an exported network does."""

from dataclasses import dataclass

from onnx import ModelProto

from edgenet.build.backbones.onnx_file import OnnxFile
from edgenet.build.backbones.scores import giving_logits
from edgenet.build.data.labels import Labels
from edgenet.bundle.inputs import printable
from edgenet.bundle.pictures import Preprocess
from edgenet.errors import InputError


@dataclass(frozen=True)
class OnnxClassifier:
    model: ModelProto
    preprocess: Preprocess
    classes: int
    # Labels from the model's files, if their count matches `classes`. `labels_source` names the file.
    labels: Labels
    labels_source: str


def open_classifier(file: OnnxFile, label_count: int) -> OnnxClassifier:
    """`label_count` is the number of labels that the user gave, or 0."""
    (model, preprocess, example, _), metadata, notes = file.first_trial, file.metadata, file.notes
    with file.naming():
        if file.options.min_score is not None or file.options.classes:
            raise InputError("is a classifier, and --min-score and --classes are for detectors")
        counts = [label_count] if label_count else [len(labels.names) for labels, _ in metadata.labels]
        model, classes = giving_logits(model, example, file.options.scores, counts, notes)
    if not file.knows_scaling:
        notes.warn("The ONNX file does not say how to scale pixels. Assuming ImageNet's --mean and --std.")
    fitting = [(labels, source) for labels, source in metadata.labels if len(labels.names) == classes]
    if metadata.labels and not (fitting or label_count):
        labels, source = metadata.labels[0]
        notes.warn(printable(f"Not using the {len(labels.names)} labels in {source}: the model has {classes} classes."))
    return OnnxClassifier(model, preprocess, classes, *(fitting or [(Labels([], []), "")])[0])
