"""Settles what a recipe leaves open, from the backbone and the pictures: method, head, labels and preprocessing."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from onnx import ModelProto

from edgenet.build.backbones.catalogue import TorchBackbone, load_backbone
from edgenet.build.backbones.classifier import OnnxClassifier
from edgenet.build.data.preprocessing import resolve
from edgenet.build.progress import Notes, say
from edgenet.build.recipe import Recipe
from edgenet.build.work import fingerprint
from edgenet.bundle.inputs import fold_label, printable
from edgenet.bundle.manifest import MAX_STAGES
from edgenet.bundle.pictures import Preprocess
from edgenet.errors import InputError, names, suggest
from edgenet.files import expanded


@dataclass(frozen=True)
class Task:
    source: TorchBackbone | ModelProto
    method: str
    keeps_head: bool
    labels: list[str]
    # For each class of the pictures, its label's index. Empty if the classes are not used.
    label_of: list[int]
    preprocess: Preprocess
    # Changes when the backbone does.
    key: str


def settle(recipe: Recipe, classes: list[str], notes: Notes) -> Task:
    method = recipe.method if recipe.method != "auto" else "frozen" if classes else "distill"
    is_file = recipe.backbone.lower().endswith(".onnx")
    _refuse_contradictions(recipe, method, bool(classes), is_file)
    source, preprocess, outputs = _open_file(recipe, notes) if is_file else _open_named(recipe)
    is_own = is_file or recipe.weights.lower() not in ("hub", "none")
    is_random = not is_file and recipe.weights.lower() == "none"
    fits = not is_random and len(recipe.labels or classes) == outputs
    keeps_head = recipe.head == "keep" or (recipe.head == "auto" and (is_own or fits or method == "distill"))
    if is_random and method != "joint":
        notes.warn("The backbone has random weights, and only --method joint trains them.")
    if keeps_head:
        if outputs < 2:
            raise InputError("The backbone has one output, and an exit needs a score for each class. Use --head new.")
        if isinstance(source, TorchBackbone) and not source.has_own_head:
            raise InputError(
                "These weights hold no head that fits this backbone, so there is none to keep. Use --head new."
            )
        published = source.labels if isinstance(source, TorchBackbone) and len(source.labels) == outputs else []
        labels, label_of = _own_labels(recipe, classes, outputs, published, method, notes)
    else:
        labels, label_of = _matched(recipe.labels or classes, classes)
    if isinstance(source, TorchBackbone) and not keeps_head:
        # A new head owes nothing to the publisher's crop, so it sees the whole picture.
        preprocess = resolve(recipe, source.published | {"resize": "stretch", "crop_fraction": 1.0}, {})
    shown = ascii(names(labels))[1:-1]
    last = "the backbone's own head" if keeps_head else "a new head"
    say(f"Method: {method}; the last exit is {last}, with {len(labels)} classes ({shown})\nInput: {preprocess}")
    files = [expanded(name) for name in (recipe.backbone, recipe.weights)]
    stamps = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]
    key = fingerprint(recipe.backbone, recipe.weights, recipe.backbone_options, stamps, keeps_head, len(labels), method)
    return Task(source, method, keeps_head, list(map(printable, labels)), label_of, preprocess, key)


def _refuse_contradictions(recipe: Recipe, method: str, has_classes: bool, is_file: bool) -> None:
    if method != "distill" and not has_classes:
        raise InputError(f"--method {method} needs labels, but {recipe.images} has no class folders. Use distill.")
    if method == "distill" and recipe.head == "new":
        raise InputError(
            "--head new needs pictures in class folders: distillation learns from the backbone's own head."
        )
    if is_file and method == "joint":
        raise InputError("--method joint needs a torchvision or timm backbone. An ONNX file takes frozen or distill.")
    if is_file and (recipe.weights != "hub" or recipe.backbone_options):
        raise InputError("An ONNX file holds its own weights, so it takes no --weights or backbone_options.")
    if len(recipe.exits) >= MAX_STAGES:
        raise InputError(f"A bundle has at most {MAX_STAGES - 1} early exits.")
    training = recipe.training
    if method != "joint" and (training.flip or training.shift_px or training.exit_weights):
        raise InputError("training.flip, shift_px and exit_weights apply only to --method joint.")


def _blank(preprocess: Preprocess) -> np.typing.NDArray[np.float32]:
    return preprocess.tensor(np.full((preprocess.height, preprocess.width, 3), 128, np.uint8))


def _open_file(recipe: Recipe, notes: Notes) -> tuple[ModelProto, Preprocess, int]:
    file = OnnxClassifier(expanded(recipe.backbone))
    for text in file.warnings:
        notes.warn(text)
    preprocess = resolve(recipe, file.assumed, file.fixed)
    if not recipe.normalises and not file.takes_bytes:
        notes.warn("An ONNX file does not say how to scale pixels. Assuming ImageNet's --mean and --std.")
    model, outputs = file.with_logits(_blank(preprocess))
    return model, preprocess, outputs


def _open_named(recipe: Recipe) -> tuple[TorchBackbone, Preprocess, int]:
    backbone = load_backbone(recipe)
    preprocess = resolve(recipe, backbone.published, {})
    return backbone, preprocess, backbone.scores(torch.from_numpy(_blank(preprocess))).shape[1]


def _own_labels(
    recipe: Recipe, classes: list[str], outputs: int, published: list[str], method: str, notes: Notes
) -> tuple[list[str], list[int]]:
    if recipe.labels and len(recipe.labels) != outputs:
        given = f"{len(recipe.labels)} names, from {recipe.labels[0]!r} to {recipe.labels[-1]!r}"
        raise InputError(f"--labels has {given}, but the backbone has {outputs} outputs. Is there a title among them?")
    labels = recipe.labels or (classes if len(classes) == outputs else published)
    if method == "distill":
        if not labels:
            notes.warn("The labels are numbers, because nothing names the backbone's outputs. Give --labels.")
        labels = labels or [str(number) for number in range(outputs)]
        known = set(map(fold_label, labels))
        return _matched(labels, classes if all(fold_label(name) in known for name in classes) else [])
    if not labels:
        raise InputError(
            f"The backbone has {outputs} outputs, but the pictures have {len(classes)} classes. "
            "Name its outputs with --labels, or train a new last exit with --head new."
        )
    return _matched(labels, classes)


def _matched(labels: list[str], classes: list[str]) -> tuple[list[str], list[int]]:
    folded = list(map(fold_label, labels))
    times = Counter(folded)
    for name in classes:
        if times[fold_label(name)] != 1:
            problem = (
                "is among the labels twice." if times[fold_label(name)] else f"is no label. {suggest(name, labels)}"
            )
            raise InputError(f"The class folder {name} {problem}")
    index = {name: place for place, name in enumerate(folded)}
    return labels, [index[fold_label(name)] for name in classes]
