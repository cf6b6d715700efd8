"""Converts the unchanged backbone to ONNX, and checks its accuracy on the user's labels before any training."""

import numpy as np
import torch
from onnx import ModelProto

from edgenet.build.backbones.catalogue import TorchBackbone
from edgenet.build.backbones.chain import labels_given, run_all, step_of
from edgenet.build.backbones.export import export
from edgenet.build.backbones.network import CHECKED_PICTURES, require_close
from edgenet.build.backbones.scores import SCORES
from edgenet.build.backbones.tapped import Tapped
from edgenet.build.data.pictures import DataSet, Indices
from edgenet.build.progress import Notes, say
from edgenet.build.settings import LearningTask
from edgenet.bundle.manifest import PICTURE_INPUT
from edgenet.errors import InputError
from edgenet.model.cut.graft import PREFIX, Graft

MAX_JUDGED = 1000
# The minimum Cohen's kappa of a model. A kappa of 0 is chance, and 1 is a perfect score.
MIN_KAPPA = 0.15


def as_onnx(task: LearningTask, exits: list[str], data: DataSet) -> tuple[ModelProto, list[str]]:
    """Returns the ONNX model, whose only output is SCORES, and the names of the exits' tensors in that model."""
    if not isinstance(task.source, TorchBackbone):
        return task.source, exits
    rows = data.train[:CHECKED_PICTURES]
    images = torch.from_numpy(data.batch(rows))
    tapped = Tapped(task.source.network, exits, images[:2])
    names = [PREFIX + name for name in tapped.names]
    say("Exporting the backbone")
    model = Graft(export(tapped, {PICTURE_INPUT: images[:2]}, [*names, SCORES])).giving([SCORES])
    require_close(
        run_all([step_of(model)], [SCORES], data, rows), [task.source.scores(images).numpy()], "The exported layers"
    )
    return model, names


def judge(model: ModelProto, data: DataSet, notes: Notes) -> float:
    """Returns the model's accuracy. A score near chance is an error: the labels or the preprocessing are wrong."""
    rows = np.concatenate([data.validation, data.train])[:MAX_JUDGED]
    given, truth = labels_given([step_of(model)], SCORES, data, rows, "Scoring the original"), data.truth[rows]
    accuracy = float((given == truth).mean())
    chance = sum(float((given == label).mean() * (truth == label).mean()) for label in np.unique(truth))
    say(f"The original model is right on {accuracy:.1%} of {len(rows):,} pictures; chance would give {chance:.1%}")
    relabelled = _if_relabelled(given, truth)
    is_mixed_up = relabelled > accuracy + 0.2
    order = f"With its labels in another order it would score about {relabelled:.0%}: check --labels."
    if accuracy - chance < MIN_KAPPA * (1 - chance):
        advice = order if is_mixed_up else "Check --labels, --mean, --std, --channels, --size and --resize."
        raise InputError(f"The original model's {accuracy:.1%} is near chance. {advice} Or give --head new.")
    if is_mixed_up:
        notes.warn(order)
    return accuracy


def _if_relabelled(given: Indices, truth: Indices) -> float:
    """Estimates the accuracy with reordered labels. Half the pictures choose the order, and the rest score it."""
    names = {label: np.bincount(truth[::2][given[::2] == label]).argmax() for label in np.unique(given[::2])}
    return float(np.mean([names.get(label) == right for label, right in zip(given[1::2], truth[1::2], strict=True)]))
