"""Trains exits on a frozen backbone, from labels or by distillation from the backbone's own answers.

An int8 backbone's heads train on its int8 features, and so adapt to the quantisation errors.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import ModelProto

from edgenet.build.backbones.chain import Columns, run_all, step_of
from edgenet.build.backbones.network import OWN_HEAD, ExitNetwork, Network, exit_costs
from edgenet.build.backbones.scores import SCORES
from edgenet.build.backbones.survey import with_outputs
from edgenet.build.backbones.timing import Stopwatch
from edgenet.build.compression.int8 import CALIBRATION_PICTURES
from edgenet.build.compression.layers import Activation, scale_over
from edgenet.build.data.pictures import DataSet, Indices
from edgenet.build.exits.features import cache_features
from edgenet.build.exits.frontier import MARGIN_ERRORS, Exit, fit_temperature
from edgenet.build.exits.heads import MIN_GRID, Head, HeadTrainer
from edgenet.build.exits.selection import last_useful, place
from edgenet.build.exits.taps import Tap, add_features, candidates
from edgenet.build.exits.training import hyperparameters_of
from edgenet.build.progress import say
from edgenet.build.recipe import Recipe
from edgenet.build.settings import LearningTask
from edgenet.build.work import fingerprint
from edgenet.bundle.manifest import PICTURE_INPUT, Scale
from edgenet.model.cut.graft import PREFIX, Graft

EPOCHS, LEARNING_RATE = 6, 0.008
TRIAL_EPOCHS, FOLD_TRIAL_EPOCHS, TRIAL_ROWS = 2, 15, 16_000
# The most taps that one head reads: its own, and earlier ones back to its stage's input. An early head whose own tap is
# large enough for convolutions gains nothing from the other taps.
MAX_TAPS = 3
# With fewer validation pictures, exits are cross-validated (FEW_PICTURES), and so are their places (FEW_TO_PLACE_BY).
FEW_PICTURES, FEW_TO_PLACE_BY, FOLDS = 400, 100, 4

# A trained head, and the taps that it reads.
Reading = tuple[Head, Sequence[int]]


class FrozenBackbone:
    def __init__(
        self,
        backbone: Network,
        taps: Sequence[Tap],
        named: Sequence[str],
        task: LearningTask,
        data: DataSet,
        recipe: Recipe,
        stopwatch: Stopwatch,
        work: Path,
    ) -> None:
        self._backbone, self._task, self._recipe, self._stopwatch, self._work = backbone, task, recipe, stopwatch, work
        self._taps = list(taps) if named else candidates(taps, self._depths(taps))
        self._named = [index for index, tap in enumerate(self._taps) if tap.tensor in named]
        self._scales: list[Scale | None] = [None] * len(self._taps)
        self._float_extractor, pooled = self._extractor(backbone.in_float)
        if backbone.quantised:
            names = [one.name for one in pooled[: len(self._taps)]]
            seen = run_all([step_of(self._float_extractor)], names, data, data.train[:CALIBRATION_PICTURES])
            self._scales = [scale_over(float(column.min()), float(column.max())) for column in seen]
        extractor, outputs = self._extractor(backbone)
        self._key = fingerprint(data.key, extractor.SerializeToString())
        rows = np.concatenate([data.validation, data.train])
        files = cache_features(extractor, outputs, data, rows, work / f"features-{self._key}")
        self._validation, self._train = np.split(np.arange(len(rows)), [len(data.validation)])
        truth, teacher = data.truth[rows], files[-1] if task.method == "distill" else None
        if teacher is not None:
            blocks = np.array_split(np.arange(len(rows)), 1 + len(rows) // 512)
            truth = np.concatenate([teacher.read(block).argmax(1).numpy() for block in blocks])
        self._trainer = HeadTrainer(files, truth, len(task.labels), teacher)
        # With fewer pictures, the confidence margin alone would exceed the allowed loss.
        is_enough = recipe.allowed_loss * len(rows) >= MARGIN_ERRORS
        # A fold of a video's frames has near copies in the other folds, which would flatter the heads.
        wants_folds = is_enough and len(self._validation) < FEW_PICTURES and not data.is_footage
        self._folds = np.array_split(self._train, FOLDS) if wants_folds else []

    def _depths(self, taps: Sequence[Tap]) -> list[float]:
        """The share of the backbone's time before each tap."""
        ends = [[self._backbone.holding(tap.tensor).name] for tap in taps]
        parts, _ = self._backbone.cut([*ends, [SCORES]], self._stopwatch.example)
        *before, whole_ms = accumulate(self._stopwatch.ms([part.model for part in parts]))
        return [ms / whole_ms for ms in before]

    def _pooled(self, graft: Graft, backbone: Network, index: int) -> Activation:
        tap = self._taps[index]
        return add_features(graft, tap, backbone.holding(tap.tensor), self._recipe.heads, self._scales[index])

    def _extractor(self, backbone: Network) -> tuple[ModelProto, list[Activation]]:
        """A model that gives each tap's features, and the backbone's scores if its head is kept."""
        graft = Graft(backbone.model)
        outputs = [self._pooled(graft, backbone, index) for index in range(len(self._taps))]
        if self._task.keeps_head:
            outputs.append(Activation(SCORES))
        return with_outputs(graft.model, [one.name for one in outputs]), outputs

    def _with(self, readings: Sequence[Reading], own_head: bool) -> Network:
        def grafted(backbone: Network) -> ModelProto:
            graft, names = Graft(backbone.model), [f"exit{index}" for index in range(len(readings))]
            for (head, taps), name in zip(readings, names, strict=True):
                # Each head does its own pooling, so that no features travel in a token.
                head.add_to(graft, [self._pooled(graft, backbone, tap) for tap in taps], name)
            return graft.giving([*names, SCORES] if own_head else names)

        in_float = grafted(self._backbone.in_float)
        model = grafted(self._backbone) if self._backbone.quantised else in_float
        return Network(model, in_float, self._backbone.quantised)

    def add_exits(self) -> ExitNetwork:
        early, last = self._chosen()
        keeps_head = self._task.keeps_head
        ends = [*early, *([] if keeps_head else [last])]
        reads = []
        for start, end in zip([0, *ends], ends, strict=False):
            is_rich = end != last and self._trainer.features[end].file.shape[0] >= MIN_GRID
            reads.append(range(end if is_rich else max(start, end + 1 - MAX_TAPS), end + 1))
        readings = [(self._fit(f"Training exit {index}", taps), taps) for index, taps in enumerate(reads)]
        extract = step_of(self._float_extractor)

        def expected(images: NDArray[np.float32]) -> Columns:
            each = [extract({PICTURE_INPUT: image[np.newaxis]}).values() for image in images]
            columns = [torch.from_numpy(np.concatenate(column)) for column in zip(*each, strict=True)]
            logits = [head([columns[tap] for tap in taps]) for head, taps in readings]
            return [one.numpy(force=True) for one in logits + columns[len(self._taps) :]]

        places = [self._taps[end].tensor.removeprefix(PREFIX) for end in ends]
        if keeps_head:
            places.append(OWN_HEAD)
        trained = ExitNetwork(self._with(readings, keeps_head), self._backbone.model, places, expected, self._taps)
        if not self._folds:
            return trained
        crossed = [self._out_of_fold(f"Cross-validating exit {index}", taps) for index, taps in enumerate(reads)]
        if keeps_head:
            crossed.append(self._trainer.features[-1].read(self._train).numpy())
        return replace(trained, cross_validated=(self._trainer.truth[self._train], crossed))

    def _out_of_fold(self, title: str, taps: Sequence[int], trial: bool = False) -> NDArray[np.float32]:
        """Returns each training picture's logits from a head trained on the other folds and the validation set."""
        rows = np.concatenate([self._validation, self._train])
        heads = (
            self._fit(f"{title}, fold {number} of {len(self._folds)}", taps, trial, np.setdiff1d(rows, fold))
            for number, fold in enumerate(self._folds, start=1)
        )
        return np.concatenate(
            [self._trainer.logits(head, taps, fold) for head, fold in zip(heads, self._folds, strict=True)]
        )

    def _fit(self, title: str, taps: Sequence[int], trial: bool = False, rows: Indices | None = None) -> Head:
        recipe, rows = self._recipe, (self._train if rows is None else rows)[: TRIAL_ROWS if trial else None]
        training = recipe.training
        hyper = hyperparameters_of(training, len(rows), TRIAL_EPOCHS if trial else EPOCHS, LEARNING_RATE)
        if trial and training.epochs:
            hyper = replace(hyper, epochs=min(hyper.epochs, TRIAL_EPOCHS))
        elif trial and self._folds:  # Cross-validation may train five times as many trial heads.
            hyper = replace(hyper, epochs=min(hyper.epochs, FOLD_TRIAL_EPOCHS))
        key = fingerprint(self._key, self._task.key, list(taps), rows.tobytes(), recipe.heads, hyper)
        return self._trainer.fit(title, taps, rows, recipe, hyper, self._work / f"head-{key}.safetensors")

    def _chosen(self) -> tuple[list[int], int]:
        """Returns the taps of the early exits and of the last exit, chosen by briefly training a head at each tap."""
        count, trainer, rows = len(self._taps), self._trainer, self._validation
        if self._named:
            return [tap for tap in self._named if self._task.keeps_head or tap < count - 1], count - 1
        readings = [(self._fit(f"Trying place {tap + 1} of {count}", [tap], trial=True), [tap]) for tap in range(count)]
        scores = [trainer.logits(head, taps, rows) for head, taps in readings]
        if len(rows) < FEW_TO_PLACE_BY and self._folds:
            rows = np.concatenate([rows, self._train])
            crossed = (self._out_of_fold(f"Trying place {tap + 1}", [tap], trial=True) for tap in range(count))
            scores = list(map(np.concatenate, zip(scores, crossed, strict=True)))
        truth = trainer.truth[rows]
        exits = [Exit.of(logits, truth, fit_temperature(logits, truth)) for logits in scores]
        depths, heads = exit_costs(self._with(readings, own_head=True), self._stopwatch)
        tried = (f"{one.accuracy:.1%} after {at:.0%}" for one, at in zip(exits, depths, strict=False))
        say(f"Places for an exit, each with its accuracy and the share of the backbone before it: {', '.join(tried)}")
        # The last layers detect unfamiliar pictures best, even where they add no accuracy.
        last = count - 1 if self._recipe.ood_check else last_useful(exits)
        if self._task.keeps_head:
            exits.append(Exit.of(trainer.features[-1].read(rows).numpy(), truth, 1.0))
            last = count
        *early, last = place(exits, depths, heads, self._recipe.max_exits, last, self._recipe.allowed_loss)
        return early, last
