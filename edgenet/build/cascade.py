"""Chains a small model before a large one, and calibrates the small model's threshold. Does not need torch."""

import math
import shutil
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from edgenet.build.exits.frontier import Exit, default_point, footage_margin, frontier, outcome, undominated
from edgenet.build.progress import Notes, say_skipped, track
from edgenet.build.work import WorkFolder
from edgenet.bundle.inputs import InputSet, printable
from edgenet.bundle.labels import LabelIndex
from edgenet.bundle.manifest import FRAME_SIZE, ORIGINAL, Bundle, Manifest, OperatingPoint, Stage, seal
from edgenet.errors import InputError, names
from edgenet.fabric.wire.messages import Verdict
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.stages import Engine
from edgenet.model.tasks.boxes import f1, matches, table_of
from edgenet.model.tasks.detection import MAX_CONFIDENCE
from edgenet.model.tasks.task import Task, leaves_at
from edgenet.release import VERSION
from edgenet.streams.guard import FRAME_MS, WANTED, guard_for

FIRST_FILE = "first.onnx"
MIN_PICTURES, MAX_PICTURES = 10, 2000
# No confidence is above this threshold, so the small model answers only when load lowers it.
NEVER = 1.0
# In percentage points of agreement. A detector's answers for two frames of a still scene differ by about this much.
USUAL_LOSS = {"detector": 4.0, "classifier": 2.0}
# A cascade is not worthwhile if it takes more than this share of the large model's time.
MAX_COMPUTE = 0.9
# A higher threshold must gain this much agreement. A smaller gain is sampling noise.
MIN_GAIN = 0.001


def make_cascade(small: Bundle, large: Bundle, out: Path, images: Path | None, max_loss: float | None) -> Bundle:
    work, notes, first = WorkFolder(out), Notes(), _as_first_stage(small, large)
    frames = InputSet(images) if images else None
    with work.open():
        for name in large.manifest.model_files:
            shutil.copyfile(large.folder / name, work.staging / name)
        shutil.copyfile(small.folder / small.manifest.stages[0].file, work.staging / FIRST_FILE)
        about = {"release": VERSION, "models": [small.manifest.name, large.manifest.name], "warnings": notes.warnings}
        manifest = replace(large.manifest, name=printable(out.resolve().name), about=about)
        chained = seal(work.staging, chain(first, small.manifest, manifest))
        if frames:
            chained = calibrated(chained, frames, _sample(frames, large.manifest), max_loss)
        else:
            Engine(chained, Processor(["cpu"]))
            notes.warn("With no --images to calibrate on, the small model answers only under load.")
        if frames and not pays(chained):
            notes.warn("Within --max-accuracy-loss, the small model saves next to no time. It helps only under load.")
        return work.install(chained)


def _sample(frames: InputSet, large: Manifest) -> Sequence[str]:
    """Picks calibration frames: consecutive ones for a detector's guard, or a spread over a classifier's folders."""
    every = frames.in_order
    return every[-MAX_PICTURES:] if large.is_detector else every[:: math.ceil(len(every) / MAX_PICTURES)]


def _as_first_stage(small: Bundle, large: Bundle) -> Stage:
    own, other = small.manifest, large.manifest
    for bundle in (small, large):
        if not bundle.manifest.labels or bundle.manifest.model_starts:
            raise InputError(f"{bundle.folder}: must be a classifier or a detector, and no cascade itself.")
    if own.is_detector != other.is_detector:
        raise InputError("A cascade needs two classifiers or two detectors.")
    if small.stage_count > 1:
        raise InputError(f"{small.folder}: the small model must have one stage. Make it with `edgenet model import`.")
    index, kept = LabelIndex(other.labels), set(other.stages[-1].classes or range(len(other.labels)))
    places = [[at] if own.labels == other.labels else index.by_name(name) for at, name in enumerate(own.labels)]
    label_of = [found[0] if found and found[0] in kept else -1 for found in places]
    classes = tuple(label_of[at] if at >= 0 else -1 for at in own.stages[0].classes or range(len(own.labels)))
    if max(classes) < 0:
        raise InputError(f"The two models share no label: {names(own.labels, 3)} against {names(other.labels, 3)}.")
    return replace(own.stages[0], classes=classes, float_file=None)


def chain(first: Stage, small: Manifest, large: Manifest) -> Manifest:
    """The first stage's file must be FIRST_FILE."""
    first = replace(first, file=FIRST_FILE, passes=(ORIGINAL, FRAME_SIZE) if large.is_detector else (ORIGINAL,))
    stages = first, replace(large.stages[0], preprocess=large.preprocess), *large.stages[1:]
    return replace(
        large, preprocess=small.preprocess, stages=stages, thresholds=(NEVER, *large.thresholds), frontier=()
    )


def pays(bundle: Bundle) -> bool:
    return bool(bundle.manifest.about["validation"]["compute"] <= MAX_COMPUTE)


def calibrated(bundle: Bundle, frames: InputSet, held_out: Sequence[str], max_loss: float | None) -> Bundle:
    """Returns the bundle with thresholds and a frontier of agreement against time. `held_out` must be in time order."""
    manifest, engine = bundle.manifest, Engine(bundle, Processor(["cpu"], threads=1))
    verdicts, costs = record(engine, frames, held_out)
    loss = (USUAL_LOSS["detector" if manifest.is_detector else "classifier"] if max_loss is None else max_loss) / 100
    exits = [index for index, stage in enumerate(manifest.stages) if stage.logits or stage.detector]
    if manifest.is_detector:
        points, default, figures = _for_detector(engine.task, verdicts, costs, frames.fps, loss)
    else:
        points, default, figures = _for_classifier(engine.task, verdicts, [costs[index] for index in exits], loss)

    def for_all_stages(point: OperatingPoint) -> OperatingPoint:
        own = dict(zip(exits, point.thresholds, strict=False))
        return replace(point, thresholds=tuple(own.get(index, 1.0) for index in range(bundle.stage_count - 1)))

    figures |= {"pictures": len(verdicts), "accuracy": default.accuracy, "compute": default.compute}
    places = ["the small model", *(f"the large model's stage {index - 1}" for index in exits[1:])]
    about = {key: value for key, value in manifest.about.items() if key not in ("test", "float_accuracy")}
    about |= {"measure": "F1 against the detector" if manifest.is_detector else "agreement", "validation": figures}
    about |= {"places": places, "compute": [costs[index] for index in exits]}
    about["int8"] = [index + 1 for index in about.get("int8", [])]
    thresholds, every = for_all_stages(default).thresholds, tuple(map(for_all_stages, points))
    return Bundle(bundle.folder, replace(manifest, thresholds=thresholds, frontier=every, about=about))


def record(engine: Engine, frames: InputSet, pictures: Sequence[str]) -> tuple[list[list[Verdict]], list[float]]:
    """Returns each picture's verdicts, and the time up to each stage's end as a share of the large model's time."""
    verdicts, times = [], []
    for name in track(pictures, "Measuring both models"):
        try:
            data, own, ends = frames.read(name), [], [time.perf_counter()]
            for _, verdict in engine.walk(data):
                ends.append(time.perf_counter())
                own += [verdict] if verdict else []
        except InputError as error:
            say_skipped(name, error)
            continue
        verdicts.append(own)
        times.append(np.diff(ends))
    if len(verdicts) < MIN_PICTURES:
        raise InputError(f"There are {len(verdicts)} usable pictures to calibrate on, but that needs {MIN_PICTURES}.")
    usual = np.array(list(map(statistics.median, zip(*times, strict=True))))
    return verdicts, (usual.cumsum() / usual[1:].sum()).round(5).tolist()


Calibration = tuple[list[OperatingPoint], OperatingPoint, dict[str, Any]]


def _for_classifier(task: Task, verdicts: list[list[Verdict]], costs: list[float], loss: float) -> Calibration:
    exits = [
        Exit(
            np.array([task.exit_confidence(own[at]) for own in verdicts]),
            np.array([own[at].label == own[-1].label for own in verdicts]),
        )
        for at in range(len(costs))
    ]
    default = default_point(exits, costs, points := frontier(exits, costs), loss, is_footage=True)
    shares = np.bincount(outcome(exits, default.thresholds)[0], minlength=len(exits)) / len(verdicts)
    return (
        points,
        default,
        {"exit_accuracy": [round(one.accuracy, 5) for one in exits], "exit_share": shares.round(5).tolist()},
    )


def _for_detector(
    task: Task, verdicts: list[list[Verdict]], costs: list[float], fps: float | None, loss: float
) -> Calibration:
    """Replays the frames with a guard, as an agent would, so the guard's checks count towards time and agreement."""
    truths, shares, margins = [table_of(own[-1].boxes) for own in verdicts], {}, {}

    def point_at(threshold: float) -> OperatingPoint:
        guard, answers = guard_for(task), []
        assert guard
        for number, (first, last) in enumerate(verdicts):
            first = guard.review(first, number, number * (1000 / fps if fps else FRAME_MS), is_timed=True)
            answers.append(first if leaves_at(task, first, threshold) else last)
            guard.learn(number, answers[-1])
        tables = [table_of(one.boxes) for one in answers]
        matched = np.array(list(map(matches, tables, truths)))
        boxes = np.array([len(table) + len(truth) for table, truth in zip(tables, truths, strict=True)])
        agreement = f1(int(matched.sum()), int(boxes.sum()))
        margins[threshold] = footage_margin(boxes - 2 * matched, boxes)
        shares[threshold] = early = sum(one.exit == 0 for one in answers) / len(answers)
        compute = early * costs[0] + (1 - early) * costs[-1]
        return OperatingPoint(thresholds=(threshold,), accuracy=round(agreement, 5), compute=round(compute, 5))

    # Above the student's highest confidence, only a frame in which nothing has changed is answered early.
    highest = (1 + MAX_CONFIDENCE) / 2
    tried = list(map(point_at, [2 * WANTED, *np.arange(0.7, 0.995, 0.01).round(2).tolist(), highest]))
    within = [one for one in tried if one.accuracy - margins[one.thresholds[0]] >= 1 - loss]
    # Even the highest threshold may lose too much, because a detector's own boxes flicker in a still scene.
    default = min(within, key=lambda one: one.compute) if within else point_at(NEVER)
    rising = [
        one for at, one in enumerate(tried) if all(one.accuracy > lower.accuracy + MIN_GAIN for lower in tried[:at])
    ]
    points = undominated([*rising, default])
    # Add a lowest point, for a loaded node: a frame that needs the detector leaves early if a check is already under
    # way. This replay finishes each frame before the next one, and so has no such frames.
    points = [
        replace(points[0], thresholds=(0.0,), compute=round(points[0].compute - 0.01, 5)),
        *points,
    ]
    alone = statistics.mean(task.agree(first, last) for first, last in verdicts)
    early = round(shares[default.thresholds[0]], 5)
    return points, default, {"exit_accuracy": [round(alone, 5), 1.0], "exit_share": [early, round(1 - early, 5)]}
