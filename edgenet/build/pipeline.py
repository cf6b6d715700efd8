"""`model build` from end to end."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import structs
from onnx import ModelProto

from edgenet.build.backbones import TorchBackbone
from edgenet.build.bottleneck import BottleneckTrainer, TrainedBottleneck, require_trainable
from edgenet.build.calibrated import Calibrated
from edgenet.build.chain import labels_given
from edgenet.build.conditioning import equalise
from edgenet.build.data import DataSet, load_data
from edgenet.build.frozen import FrozenBackbone
from edgenet.build.int8 import Quantiser, calibration_pictures
from edgenet.build.joint import train_jointly
from edgenet.build.listing import list_pictures
from edgenet.build.network import ExitNetwork, cut_at_exits
from edgenet.build.original import as_onnx, judge
from edgenet.build.progress import Notes
from edgenet.build.recipe import Recipe
from edgenet.build.task import Task, settle
from edgenet.build.work import Work, fingerprint
from edgenet.bundle.inputs import printable
from edgenet.bundle.manifest import Bundle, Manifest, seal
from edgenet.cut.graft import Graft
from edgenet.release import VERSION

# Of `max_accuracy_loss`, and on top of it.
INT8_SHARE = 0.5


@contextlib.contextmanager
def _denormals_flushed() -> Iterator[None]:
    """The optimiser's moments decay into denormal numbers, which a CPU is many times slower on."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@_denormals_flushed()
def build_bundle(recipe: Recipe, out: Path, keep_work: bool = False) -> Bundle:
    work, notes = Work(out), Notes()
    listing = list_pictures(recipe, notes)
    task = settle(recipe, listing.classes, notes)
    recipe = structs.replace(recipe, method=task.method)
    with work.open(keep_work):
        data = load_data(listing, task.preprocess, task.label_of, recipe.seed, work.folder, notes)
        build = _Build(recipe, task, data, work.folder, notes)
        calibrated, codec = build.run()
        manifest = Manifest(
            name=printable(recipe.name or out.resolve().name),
            labels=tuple(task.labels),
            preprocess=task.preprocess,
            stages=calibrated.write(work.staging, codec, build.about["measure"]),
            thresholds=calibrated.default.thresholds,
            frontier=tuple(calibrated.frontier),
            about=build.about,
        )
        staged = seal(work.staging, manifest)
        calibrated.verify(staged)
        return work.install(staged)


class _Build:
    def __init__(self, recipe: Recipe, task: Task, data: DataSet, work: Path, notes: Notes) -> None:
        self._recipe, self._task, self._data, self._work, self._notes = recipe, task, data, work, notes
        backbone = recipe.backbone if isinstance(task.source, TorchBackbone) else Path(recipe.backbone).name
        self.about: dict[str, Any] = {
            "release": VERSION,
            "backbone": printable(backbone),
            "method": task.method,
            "seed": recipe.seed,
            "measure": "agreement" if task.method == "distill" else "accuracy",
            "warnings": notes.warnings,
        }

    def run(self) -> tuple[Calibrated, TrainedBottleneck | None]:
        recipe, about = self._recipe, self.about
        network = self._train()
        data = self._data
        rows = data.test if len(data.test) else data.validation
        if recipe.int8:
            network = replace(network, model=equalise(network.model, calibration_pictures(data)))
        stages = cut_at_exits(network, data)
        scores = stages.scores(data, data.validation, "Measuring each exit")
        about |= {"places": network.places, "compute": [round(cost, 5) for cost in stages.costs], "int8": []}
        if recipe.int8:
            last = Graft(network.model).giving(network.logits[-1:])
            is_right = labels_given(last, data, rows, "Scoring the float network") == data.truth[rows]
            about["float_accuracy"] = round(float(is_right.mean()), 5)
            allowed_loss = INT8_SHARE * recipe.allowed_loss
            stages, scores, about["int8"] = Quantiser(stages, data, scores, self._notes).choose(allowed_loss)
        calibrated = Calibrated(stages, data, scores, recipe, own_last=self._task.method == "distill")
        about["validation"] = calibrated.figures(calibrated.validation)
        codec = None
        if recipe.bottleneck and len(stages.parts) > 1:
            key = fingerprint(self._task.key, data.key, recipe, network.places, about["int8"])
            codec = BottleneckTrainer(network, stages, data).train(recipe, self._work / f"bottleneck-{key}.safetensors")
        if len(data.test):
            about["test"] = calibrated.measure(data.test, "Testing")
        if codec:
            about["bottleneck"] = calibrated.measure(rows, "Testing the bottleneck", codec) | {"bytes": codec.size}
        self._caution(calibrated)
        return calibrated, codec

    def _train(self) -> ExitNetwork:
        recipe, task, data = self._recipe, self._task, self._data
        is_joint, is_judged = task.method == "joint", task.keeps_head and bool(task.label_of)
        if not is_joint or is_judged or recipe.bottleneck:
            original, named = as_onnx(task, [] if is_joint else recipe.exits, data)
            if is_judged:
                self.about["original_accuracy"] = round(judge(original, data, self._notes), 5)
            if recipe.bottleneck:
                require_trainable(original, data)
        if is_joint:
            assert isinstance(task.source, TorchBackbone)
            return train_jointly(task.source, task, data, recipe, self._work)
        network = FrozenBackbone(original, named, task, data, recipe, self._work).add_exits()
        if task.method == "distill":
            self._take_as_truth(original)
        return network

    def _take_as_truth(self, original: ModelProto) -> None:
        data = self._data
        rows, truth = np.concatenate([data.validation, data.test]), data.truth.copy()
        truth[rows] = labels_given(original, data, rows, "Asking the original")
        self._data = replace(data, truth=truth)
        if len(np.unique(truth[rows])) == 1:
            self._notes.warn("The original gives every picture the same label. Check --mean, --std and --channels.")

    def _caution(self, calibrated: Calibrated) -> None:
        about, warn, exits = self.about, self._notes.warn, calibrated.validation
        if len(exits) == 1:
            warn("No early exit pays for itself on these pictures, so the bundle has one stage. `exits` forces some.")
        elif min(calibrated.default.thresholds) == 1 and self._recipe.threshold is None:
            warn(
                f"{len(exits[0].right)} validation pictures do not show that any early exit stays within "
                "--max-accuracy-loss, so none is taken until the fleet is under load. Raise it, or add pictures."
            )
        for index in range(1, len(exits)):
            if exits[index].accuracy < exits[index - 1].accuracy:
                warn(f"Exit {index} is less accurate than the one before it on the validation pictures.")
        if "bottleneck" in about:
            loss = 100 * (about.get("test", about["validation"])["accuracy"] - about["bottleneck"]["accuracy"])
            if loss > 100 * self._recipe.allowed_loss:
                warn(f"The bottleneck costs {loss:.1f} points. Raise bottleneck_bytes or bottleneck_steps.")
