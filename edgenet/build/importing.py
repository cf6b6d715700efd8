"""`model import`: an ONNX classifier as a bundle that gives labels. It needs no torch, no pictures and no training."""

from pathlib import Path

import numpy as np
import onnx

from edgenet.build.backbones.classifier import open_classifier
from edgenet.build.backbones.scores import SCORES
from edgenet.build.backbones.survey import session_of, survey
from edgenet.build.data.labels import Labels, numbered, require_count
from edgenet.build.data.preprocessing import PictureOptions
from edgenet.build.progress import Notes, say
from edgenet.build.work import Work
from edgenet.bundle.inputs import printable
from edgenet.bundle.manifest import PICTURE_INPUT, Bundle, Manifest, Stage, seal
from edgenet.cut.parts import split
from edgenet.cut.points import balanced, find_cuts
from edgenet.engine.sessions import Processor
from edgenet.engine.stages import Engine
from edgenet.errors import EdgenetError, InputError
from edgenet.release import VERSION


def import_model(
    path: Path, out: Path, pictures: PictureOptions, labels: Labels | None = None, scores: str = "", stages: int = 1
) -> Bundle:
    work, notes = Work(out), Notes()
    file = open_classifier(path, pictures, scores, len(labels.names) if labels else 0, notes)
    taken, preprocess = dict(file.taken), file.preprocess
    if labels:
        require_count(labels, file.classes)
    elif file.labels.names:
        say(f"From {file.labels_source}: labels")
        labels, taken[file.labels_source] = file.labels, [*taken.get(file.labels_source, []), "labels"]
    else:
        labels = numbered(file.classes, notes)
    noise = np.random.default_rng(0).integers(0, 256, (preprocess.height, preprocess.width, 3), np.uint8)
    example = {PICTURE_INPUT: preprocess.tensor(noise)}
    models, passes = [file.model], [()]
    if stages > 1:
        flow, costs = survey(file.model, example)
        cuts = [cut for cut in find_cuts(flow, costs) if not cut.carries_input and costs.has_learnt(cut.tensors)]
        if len(cuts) < stages - 1:
            raise InputError(f"{path}: has {len(cuts)} usable cuts, too few for {stages} stages.")
        parts = split(flow, [*(cut.tensors for cut in balanced(cuts, stages)), [SCORES]])
        models, passes = [part.model for part in parts], [part.passes for part in parts]  # type: ignore[misc]
    with work.open():
        chain = [
            Stage(file=f"stage{index}.onnx", passes=own, logits=SCORES if index == stages - 1 else None)
            for index, own in enumerate(passes)
        ]
        for model, stage in zip(models, chain, strict=True):
            onnx.save(model, work.staging / stage.file)
        manifest = Manifest(
            name=printable(out.resolve().name),
            labels=tuple(map(printable, labels.names)),
            label_ids=tuple(map(printable, labels.ids)),
            preprocess=preprocess,
            stages=tuple(chain),
            thresholds=(1.0,) * (stages - 1),
            about={"release": VERSION, "source": printable(path.name), "taken": taken, "warnings": notes.warnings},
        )
        staged = seal(work.staging, manifest)
        engine = Engine(staged, Processor(["cpu"]))
        _, got = engine.infer(example, manifest.thresholds)
        expected = engine.task.verdict(stages - 1, session_of(file.model).run(example))
        if not (got and expected and abs(got.confidence - expected.confidence) < 0.05):
            raise EdgenetError("The chained stages do not give the model's own answer. Try another number of --stages.")
        return work.install(staged)
