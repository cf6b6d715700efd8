"""Exits on a backbone that stays as it is, learnt from labels or distilled from the backbone's own answers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import ModelProto

from edgenet.build.chain import Columns, step_of
from edgenet.build.classifier import SCORES
from edgenet.build.data import DataSet
from edgenet.build.exits import last_useful, place
from edgenet.build.features import cache_features
from edgenet.build.frontier import Exit, fit_temperature
from edgenet.build.heads import Head, Lessons
from edgenet.build.network import ExitNetwork
from edgenet.build.progress import say
from edgenet.build.recipe import Recipe
from edgenet.build.survey import survey
from edgenet.build.taps import add_features, find_taps
from edgenet.build.task import Task
from edgenet.build.training import regime_of
from edgenet.build.work import fingerprint
from edgenet.bundle.manifest import PICTURE_INPUT
from edgenet.cut.graft import PREFIX, Graft

EPOCHS, LEARNING_RATE = 6, 0.001
TRIAL_EPOCHS, TRIAL_ROWS = 3, 16_000
# How many taps one head reads: its own, and those before it back to its stage's input.
MAX_TAPS = 3


class FrozenBackbone:
    def __init__(
        self, model: ModelProto, named: Sequence[str], task: Task, data: DataSet, recipe: Recipe, work: Path
    ) -> None:
        self._model, self._task, self._recipe, self._work = model, task, recipe, work
        flow, costs = survey(model, {PICTURE_INPUT: data.batch(data.train[:1])})
        self._whole = costs.up_to([SCORES])
        self._taps = find_taps(flow, costs, named)
        self._named = [index for index, tap in enumerate(self._taps) if tap.tensor in named]
        graft = Graft(model)
        outputs = [add_features(graft, tap, recipe.heads.grid) for tap in self._taps]
        outputs += [(SCORES, len(task.labels))] * task.keeps_head
        self._extractor = graft.giving([name for name, _ in outputs])
        self._key = fingerprint(task.key, data.key, self._taps, recipe.heads.grid)
        rows = np.concatenate([data.validation, data.train])
        files = cache_features(
            self._extractor, [size for _, size in outputs], data, rows, work / f"features-{self._key}"
        )
        self._validation, self._train = np.split(np.arange(len(rows)), [len(data.validation)])
        truth, teacher = data.truth[rows], files[-1] if task.method == "distill" else None
        if teacher is not None:
            blocks = np.array_split(np.arange(len(rows)), 1 + len(rows) // 512)
            truth = np.concatenate([teacher.read(block).argmax(axis=1) for block in blocks])
        self._lessons = Lessons(files, truth, len(task.labels), teacher)

    def add_exits(self) -> ExitNetwork:
        early, last = self._chosen()
        ends = [*early, *([] if self._task.keeps_head else [last])]
        reads = [range(max(start, end + 1 - MAX_TAPS), end + 1) for start, end in zip([0, *ends], ends, strict=False)]
        heads = [self._fit(f"Training exit {index}", taps) for index, taps in enumerate(reads)]
        graft, names = Graft(self._model), [f"exit{index}" for index in range(len(heads))]
        for head, taps, name in zip(heads, reads, names, strict=True):
            # Each head pools for itself, so that no features travel in a token.
            head.add_to(graft, [add_features(graft, self._taps[tap], self._recipe.heads.grid)[0] for tap in taps], name)
        extract = step_of(self._extractor)

        def expected(images: NDArray[np.float32]) -> Columns:
            each = [extract({PICTURE_INPUT: image[np.newaxis]}).values() for image in images]
            columns = [torch.from_numpy(np.concatenate(column)) for column in zip(*each, strict=True)]
            logits = [
                head(torch.cat([columns[tap] for tap in taps], 1)) for head, taps in zip(heads, reads, strict=True)
            ]
            return [one.numpy(force=True) for one in logits + columns[len(self._taps) :]]

        own = [SCORES] * self._task.keeps_head
        places = [self._taps[end].tensor.removeprefix(PREFIX) for end in ends] + ["the backbone's head"] * len(own)
        return ExitNetwork(graft.giving(names + own), places, self._whole, expected)

    def _fit(self, title: str, taps: Sequence[int], trial: bool = False) -> Head:
        recipe, rows = self._recipe, self._train[:TRIAL_ROWS] if trial else self._train
        training = recipe.training
        regime = regime_of(training, len(rows), TRIAL_EPOCHS if trial else EPOCHS, LEARNING_RATE)
        if trial and training.epochs:
            regime = replace(regime, epochs=min(regime.epochs, TRIAL_EPOCHS))
        saved = self._work / f"head-{fingerprint(self._key, list(taps), len(rows), recipe.heads, regime)}.safetensors"
        return self._lessons.fit(title, taps, rows, recipe, regime, saved)

    def _chosen(self) -> tuple[list[int], int]:
        """The taps of the early exits and of the last, by how a quickly trained head does at each."""
        taps, lessons, rows = self._taps, self._lessons, self._validation
        if self._named:
            return [tap for tap in self._named if self._task.keeps_head or tap < len(taps) - 1], len(taps) - 1
        truth, exits, costs = lessons.truth[rows], [], []
        for index in range(len(taps)):
            reads = range(max(0, index - 1), index + 1)
            head = self._fit(f"Trying exit {index + 1} of {len(taps)}", reads, trial=True)
            logits = lessons.logits(head, reads, rows)
            exits.append(Exit.of(logits, truth, fit_temperature(logits, truth)))
            costs.append(sum(weight.numel() for weight in head.parameters()) / self._whole)
        depths = [tap.depth for tap in taps]
        say(
            "Candidate exits: "
            + ", ".join(f"{one.accuracy:.1%} at {at:.0%}" for one, at in zip(exits, depths, strict=True))
        )
        last = last_useful(exits)
        if self._task.keeps_head:
            exits.append(Exit.of(lessons.features[-1].read(rows).astype(np.float32), truth, 1.0))
            last = len(taps)
        *early, last = place(
            exits, [*depths, 1.0], [*costs, 0.0], self._recipe.max_exits, last, self._recipe.allowed_loss
        )
        return early, last
