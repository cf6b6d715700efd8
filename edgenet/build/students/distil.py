"""Trains a student on a model's own answers, and chains the student before that model if this saves time."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn import functional

from edgenet.build.backbones.export import export
from edgenet.build.cascade import FIRST_FILE, MAX_PICTURES, calibrated, chain, pays
from edgenet.build.data.pictures import Indices
from edgenet.build.data.rows import Rows, resume
from edgenet.build.exits.training import Hyperparameters, best_device, train
from edgenet.build.progress import Notes, escaped, say, say_skipped, track
from edgenet.build.recipe import Recipe
from edgenet.build.students.following import without_and_with
from edgenet.build.students.networks import (
    COARSEST,
    ClassifierStudent,
    Decoded,
    DetectorStudent,
    detection_loss,
    varied,
)
from edgenet.build.work import fingerprint
from edgenet.bundle.inputs import InputSet
from edgenet.bundle.manifest import PICTURE_INPUT, Bundle, Detector, Manifest, Stage, seal
from edgenet.bundle.pictures import Preprocess
from edgenet.errors import InputError, names
from edgenet.fabric.topology.schema import OutputKeys
from edgenet.fabric.wire.messages import Verdict
from edgenet.model.engine.opsets import save_stage
from edgenet.model.engine.runtimes import Processor, usable_cores
from edgenet.model.engine.stages import Engine
from edgenet.model.tasks import task_for
from edgenet.model.tasks.boxes import table_of
from edgenet.model.tasks.detection import DOUBTFUL_SHARE

MIN_FRAMES, MAX_TRAINING_FRAMES, HELD_OUT_SHARE = 50, 4000, 0.2
STEPS, BATCH, LEARNING_RATE = 2400, 12, 0.006
# The student learns the classes that appear in at least MIN_SIGHTINGS frames, up to MAX_CLASSES of them.
MIN_SIGHTINGS, MAX_CLASSES = 5, {"detector": 12, "classifier": 100}
MAX_OBJECTS = 64
# The student's input is scaled so that the smaller objects are about OBJECT_PX across, within these limits on a side.
OBJECT_PX, LEAST_SIDE, MOST_SIDE, CLASSIFIER_SIDE = 11, 64, 384, 64
OUTPUT = "student"


def add_student(teacher: Bundle, footage: InputSet, recipe: Recipe, work: Path, notes: Notes) -> Bundle:
    """Adds a student in the teacher's folder. The last frames are held out, as adjacent frames are near copies."""
    frames, manifest = footage.in_order, teacher.manifest
    if len(frames) < MIN_FRAMES:
        raise InputError(f"{footage.path}: has {len(frames)} frames, but a student needs {MIN_FRAMES}.")
    held = min(MAX_PICTURES, round(HELD_OUT_SHARE * len(frames)))
    answers = _answers(teacher, footage, frames[: -held : math.ceil((len(frames) - held) / MAX_TRAINING_FRAMES)])
    say(f"Frames: {len(answers):,} to train on, and the last {held:,} for validation")
    if not (classes := _classes(manifest, list(answers.values()))):
        notes.warn("The bundle has no student, because the model finds too little in these frames to learn from.")
        return teacher
    say(f"The student learns: {escaped(names(manifest.labels[at] for at in classes))}")
    trainer = _StudentTrainer(teacher, footage, answers, classes, recipe, work)
    network, stage = trainer.for_detector() if manifest.is_detector else trainer.for_classifier()
    model = export(network, {PICTURE_INPUT: trainer.images([0, 0])}, [OUTPUT])
    stage = replace(stage, opset=save_stage(model, teacher.folder / FIRST_FILE))
    chained = seal(teacher.folder, chain(stage, replace(manifest, preprocess=trainer.preprocess), manifest))
    chained = calibrated(chained, footage, frames[-held:], recipe.max_accuracy_loss)
    if why_not := _objection(teacher, chained, footage, frames[-held:], is_wanted=bool(recipe.student)):
        (teacher.folder / FIRST_FILE).unlink()
        notes.warn(f"The bundle has no student, because {why_not}")
        return teacher
    return chained


def _objection(teacher: Bundle, chained: Bundle, footage: InputSet, held_out: Sequence[str], is_wanted: bool) -> str:
    """A student that the user has asked for need only beat the detector on every frame."""
    if not pays(chained):
        figures = chained.manifest.about["validation"]
        return (
            f"it does not pay: it agrees at {figures['exit_accuracy'][0]:.0%}, "
            f"and within --max-accuracy-loss it would leave {figures['compute']:.0%} of the time. "
            "A student needs one fixed camera's frames, in the order they were taken, and a model with steady answers."
        )
    if is_wanted or not teacher.manifest.is_detector:
        return ""
    without, with_student = without_and_with(teacher, chained, footage, held_out)
    if with_student.beats(without):
        return ""
    return (
        f"a stream gains nothing by it: following boxes gives {without}, and with the student {with_student}. "
        'For streams with detect = "all", --student keeps it.'
    )


def _answers(teacher: Bundle, footage: InputSet, frames: Sequence[str]) -> dict[str, Verdict]:
    """Returns the last exit's verdicts. They include a detector's low-scoring boxes, for the student to learn too."""
    engine, manifest = Engine(teacher, Processor(["cpu"], threads=1)), teacher.manifest
    if detector := (last := manifest.stages[-1]).detector:
        doubting = replace(last, detector=replace(detector, min_score=DOUBTFUL_SHARE * detector.min_score))
        manifest = replace(manifest, stages=(*manifest.stages[:-1], doubting))
    engine.task = task_for(manifest, OutputKeys(top_k=10))

    def answer(name: str) -> Verdict | None:
        try:
            return engine.infer(engine.prepare(footage.read(name)), [1.0] * len(manifest.thresholds))[1]
        except InputError as error:
            say_skipped(name, error)
            return None

    with ThreadPoolExecutor(usable_cores()) as pool:
        found = zip(track(frames, "Asking the model"), pool.map(answer, frames), strict=True)
        return {name: verdict for name, verdict in found if verdict}


def _classes(manifest: Manifest, answers: Sequence[Verdict]) -> list[int]:
    if detector := manifest.stages[-1].detector:
        seen = Counter(
            label for one in answers for label in {box.label for box in one.boxes if box.score >= detector.min_score}
        )
    else:
        seen = Counter(one.label for one in answers)
    most = MAX_CLASSES["detector" if detector else "classifier"]
    return [label for label, count in seen.most_common(most) if count >= MIN_SIGHTINGS]


def _input_size(answers: Sequence[Verdict], min_score: float) -> tuple[int, int]:
    width, height = Counter(one.frame_size or (1, 1) for one in answers).most_common(1)[0][0]
    areas = [
        (box.right - box.left) * (box.bottom - box.top)
        for one in answers
        for box in one.boxes
        if box.score >= min_score
    ]
    wanted = OBJECT_PX / math.sqrt(float(np.quantile(areas, 0.2)) * width * height)
    scale = min(1.0, max(LEAST_SIDE / max(width, height), min(wanted, MOST_SIDE / max(width, height))))
    # Prefer a half, a quarter or an eighth of the size: a JPEG decodes faster at those scales than at full size.
    scale = next((share for share in (1, 1 / 2, 1 / 4, 1 / 8) if 0.8 < scale / share < 1.3), scale)
    return COARSEST * max(1, int(scale * width / COARSEST)), COARSEST * max(1, int(scale * height / COARSEST))


class _StudentTrainer:
    def __init__(
        self,
        teacher: Bundle,
        footage: InputSet,
        answers: dict[str, Verdict],
        classes: list[int],
        recipe: Recipe,
        work: Path,
    ) -> None:
        self._answers, self._classes, self._recipe = list(answers.values()), classes, recipe
        self._detector, size = teacher.manifest.stages[-1].detector, (CLASSIFIER_SIDE, CLASSIFIER_SIDE)
        if self._detector:
            size = _input_size(self._answers, self._detector.min_score)
        self.preprocess = Preprocess(width=size[0], height=size[1], mean=(0.45,), std=(0.25,))
        key = fingerprint(teacher.model_id, [(ascii(name), footage.stamp(name)) for name in answers], size)
        self._pixels = Rows(work / f"student-pixels-{key}", (size[1], size[0], 3), np.uint8)
        for name in track(
            list(answers)[resume([self._pixels], len(answers), "the resized frames") :], "Reading frames"
        ):
            self._pixels.append(self.preprocess.pixels(footage.read(name)))
        self._saved = work / f"student-{fingerprint(key, recipe.training, recipe.seed)}.safetensors"
        torch.manual_seed(recipe.seed)

    def images(self, rows: Sequence[int] | Indices) -> Tensor:
        return torch.from_numpy(self.preprocess.normalise(self._pixels.read(rows)))

    def _train(self, network: nn.Module, loss_of: Callable[[Indices, torch.device], Tensor]) -> None:
        given, count, device = self._recipe.training, len(self._answers), best_device()
        hyper = Hyperparameters(
            given.epochs or math.ceil(STEPS / max(1, count // BATCH)),
            BATCH,
            given.learning_rate or LEARNING_RATE,
            given.weight_decay,
        )
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        train(
            "Training the student",
            network,
            lambda rows: loss_of(rows, device),
            np.arange(count),
            hyper,
            self._recipe.seed,
            self._saved,
        )
        network.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]

    def for_classifier(self) -> tuple[nn.Module, Stage]:
        """The student has one extra class, which stands for all the classes that it does not learn."""
        place, network = (
            {label: at for at, label in enumerate(self._classes)},
            ClassifierStudent(len(self._classes) + 1),
        )
        wanted = torch.zeros(len(self._answers), len(place) + 1)
        for row, one in zip(wanted, self._answers, strict=True):
            # Half of the target is the teacher's label, and half is the teacher's probabilities.
            for label, share in ((one.label, one.confidence + 1), *one.others):
                row[place.get(label, -1)] += share

        def loss_of(rows: Indices, device: torch.device) -> Tensor:
            logits = network(varied(self.images(rows), None)[0].to(device, memory_format=torch.channels_last))
            return functional.cross_entropy(logits, functional.normalize(wanted[rows], 1).to(device))

        self._train(network, loss_of)
        return network, Stage(file=FIRST_FILE, logits=OUTPUT, classes=(*self._classes, -1))

    def for_detector(self) -> tuple[nn.Module, Stage]:
        assert self._detector
        network, place = DetectorStudent(len(self._classes)), {label: at for at, label in enumerate(self._classes)}
        known = [[box for box in one.boxes if box.label in place][:MAX_OBJECTS] for one in self._answers]
        objects = torch.zeros(len(known), max(map(len, known)), 6)
        sides = torch.tensor([self.preprocess.width, self.preprocess.height])
        for rows, boxes in zip(objects, known, strict=True):
            table = torch.from_numpy(table_of([replace(box, label=place[box.label]) for box in boxes])).float()
            near, far = table[:, 2:4] * sides, table[:, 4:] * sides
            rows[: len(table)] = torch.cat([table[:, :2], (near + far) / 2, far - near], 1)

        def loss_of(rows: Indices, device: torch.device) -> Tensor:
            images, own = varied(self.images(rows), objects[rows, : max(1, *(len(known[row]) for row in rows))])
            assert own is not None
            boxes, logits = network(images.to(device, memory_format=torch.channels_last))
            return detection_loss(boxes, logits, own.to(device))

        self._train(network, loss_of)
        detector = Detector(layout="yolov8", outputs=(OUTPUT,), min_score=self._detector.min_score, iou=0.5)
        return Decoded(network, self._shift(network, objects)), Stage(
            file=FIRST_FILE, detector=detector, classes=tuple(self._classes)
        )

    def _shift(self, network: DetectorStudent, objects: Tensor) -> float:
        """Returns the offset to the student's logits at which it finds as many objects as the detector does."""
        assert self._detector
        rows, least = np.arange(0, len(objects), 1 + len(objects) // 200), self._detector.min_score
        with torch.no_grad():
            scores = torch.cat([Decoded(network, 0)(self.images([int(row)]))[0, 4:].amax(0) for row in rows])
        count = int((objects[rows, :, 1] >= least).sum().clamp(1, len(scores)))
        return float((torch.tensor(least).logit() - scores.topk(count).values[-1].logit(1e-4)).clamp(-2, 2))
