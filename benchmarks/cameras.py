"""A camera's early exits on one core, scene by scene, against a plain loop, every Nth frame and Frigate's method.

edgenet's time is all the CPU time of a real agent that plays the file. Each baseline's includes decoding too. The plain
loop's boxes are kept beside the reports, and its time is taken afresh before and after each run that is set against it.
"""

import contextlib
import itertools
import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple
from unittest import mock

import numpy as np
import scenes
from camera_baselines import EveryNth, FrigatesMethod, whole_frame
from harness import Bench, results_in
from scenes import BUSY, QUIET, Footage, Tables

from edgenet.agent.node import Node
from edgenet.build import importing
from edgenet.build.data.labels import read_labels
from edgenet.build.data.preprocessing import ImportOptions
from edgenet.bundle.manifest import open_bundle
from edgenet.bundle.video_decoder import VideoFrame
from edgenet.fabric.wire.messages import ENDED
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.stages import Engine
from edgenet.model.tasks.boxes import Array

MAIN, SMALL = "yolov8n", "yolox_nano"
SCENES = ("night", *QUIET, *BUSY, "square", "far")
# How many frames the plain loop is timed on, each time; and the delay within which a new object should have its box.
SAMPLE, DELAY_S = 12, 0.4


class Run(NamedTuple):
    # The plain loop's time over this run's.
    speed: float
    boxes: Tables


class Detector:
    def __init__(self, bench: Bench, name: str) -> None:
        self._bench, self.name, self.folder = bench, name, bench.report.parent
        self.footage = Footage(bench.data, self.folder)
        self._plain: dict[str, Tables] = {}

    @cached_property
    def bundle(self) -> Path:
        return self._imported("open")

    @cached_property
    def fixed(self) -> Path:
        """The model's own file, as a plain loop runs it."""
        with mock.patch.object(importing, "with_open_axes", lambda model, *_: (model, 0)):
            return self._imported("fixed")

    def _imported(self, kind: str) -> Path:
        shutil.rmtree(out := self.folder / f"{self.name}-{kind}", ignore_errors=True)
        file, labels = (self._bench.input(f"detection/{one}") for one in (f"{self.name}.onnx", "coco.txt"))
        return importing.import_model(file, out, ImportOptions(), read_labels(str(labels))).folder

    @cached_property
    def engine(self) -> Engine:
        return Engine(open_bundle(self.fixed), Processor(["cpu"], threads=1))

    def plain(self, scene: str, numbers: Iterable[int]) -> Tables:
        """The plain loop's boxes for those frames."""
        path, numbers = self.folder / f"{self.name}-{scene}.pickle", set(numbers)
        known = self._plain.setdefault(scene, pickle.loads(path.read_bytes()) if path.exists() else {})
        if missing := numbers - known.keys():
            known |= {
                at: whole_frame(self.engine, one) for at, _, one in self.footage.frames(scene, None) if at in missing
            }
            path.write_bytes(pickle.dumps(known))
        return {at: known[at] for at in sorted(numbers)}

    def _detector_s(self, scene: str) -> float:
        """The plain loop's time for a frame, without decoding it."""
        frames = [one for _, _, one in itertools.islice(self.footage.frames(scene), SAMPLE + 1)]
        whole_frame(self.engine, frames.pop())
        return _cpu_s(lambda: [whole_frame(self.engine, one) for one in frames]) / SAMPLE

    def against_plain(self, scene: str, fps: float, play: Callable[[], tuple[float, Tables]]) -> Run:
        """`play` gives its CPU time, and its boxes."""
        before_s, (spent_s, boxes), after_s = self._detector_s(scene), play(), self._detector_s(scene)
        decoding_s = _cpu_s(lambda: sum(1 for _ in self.footage.frames(scene, fps)))
        return Run((decoding_s + len(boxes) * (before_s + after_s) / 2) / spent_s, boxes)

    def agent(self, scene: str, fps: float, bundle: Path | None = None) -> Run:
        return self.against_plain(scene, fps, partial(self._play, scene, fps, bundle or self.bundle))

    def _play(self, scene: str, fps: float, bundle: Path) -> tuple[float, Tables]:
        """Loading the model is not timed."""
        with tempfile.TemporaryDirectory() as folder:
            text = f'model = "{bundle}"\n[nodes.cam1]\nrole = "source"\nthreads = 1\nresults_log = "log"\n'
            stream = f'streams.c = {{url = "{self.footage.path(scene)}", live = false, max_fps = {fps}}}\n'
            (file := Path(folder, "yard.toml")).write_text(text + stream)
            with contextlib.closing(Node.from_file(str(file), [], None, None)) as node:
                started_s = time.process_time()
                node.start()
                while not any(one.problem == ENDED for one in node.loop.state().streams.values()):
                    time.sleep(0.2)
                time.sleep(0.5)  # For the last few frames.
                spent_s = time.process_time() - started_s
            labels = list(open_bundle(bundle).manifest.labels)
            return spent_s, dict(scenes.numbered_table(one, labels) for one in results_in(file.with_name("log")))

    def loop(self, scene: str, fps: float, see: Callable[[int, float, VideoFrame], Array]) -> tuple[float, Tables]:
        started_s = time.process_time()
        boxes = {one[0]: see(*one) for one in self.footage.frames(scene, fps)}
        return time.process_time() - started_s, boxes

    def every_nth(self, scene: str, gap: int) -> Run:
        """Its detector's boxes are the plain loop's, and each look is charged at the plain loop's time."""
        plain, method = self.plain(scene, (one[0] for one in self.footage.frames(scene))), EveryNth(gap)

        def play() -> tuple[float, Tables]:
            spent_s, boxes = self.loop(scene, 10, lambda at, ms, frame: method.see(frame, ms, lambda: plain[at]))
            return spent_s + len(boxes) / gap * self._detector_s(scene), boxes

        return self.against_plain(scene, 10, play)

    def frigate(self, scene: str, side: int) -> Run:
        method = FrigatesMethod(Engine(open_bundle(self.bundle), Processor(["cpu"], threads=1)), side)
        return self.against_plain(scene, 5, partial(self.loop, scene, 5, lambda _, ms, frame: method.see(frame, ms)))

    def found(self, scene: str, run: Run) -> float:
        return scenes.share_found(self.plain(scene, run.boxes), run.boxes)


def _cpu_s(work: Callable[[], object]) -> float:
    started_s = time.process_time()
    work()
    return time.process_time() - started_s


Runs = dict[str, Run]


def table(
    bench: Bench, title: str, columns: dict[str, tuple[Detector, Runs]], groups: dict[str, Iterable[str]]
) -> dict:
    """A row for each scene, and one for each group's means. Returns those means' cells, by group and column."""

    def cell(detector: Detector, runs: Runs, own: Iterable[str]) -> str:
        if not all(scene in runs for scene in own):
            return ""
        shares = [one for scene in own if not np.isnan(one := detector.found(scene, runs[scene]))]
        speed = f"{geometric_mean(runs[scene].speed for scene in own):.1f}"
        return f"{speed}, {np.mean(shares):.0%}" if shares else speed

    named = {f"`{scene}`": [scene] for scene in next(iter(columns.values()))[1]} | groups
    cells = {name: {head: cell(*one, own) for head, one in columns.items()} for name, own in named.items()}
    bench.table(title, ("Scene", *columns), [(name, *own.values()) for name, own in cells.items()])
    return cells


def against_labels(bench: Bench, runs: dict[Detector, Runs]) -> None:
    rows = []
    for scene, (detector, own) in itertools.product(("vtest", "square", "far"), runs.items()):
        people, iou, boxes = detector.footage.people(scene), 0.4 if scene == "far" else 0.5, own[scene].boxes
        cells = [scenes.against_labels(people, one, iou) for one in (boxes, detector.plain(scene, boxes))]
        if scene == "far":
            cells.append(scenes.against_labels(people, boxes, iou, detector.footage.people(scene, flag=0)))
        texts = [", ".join(f"{value:.3f}" for value in one) for one in cells]
        rows.append((f"`{scene}`", detector.name, *texts, *[""] * (3 - len(texts))))
    header = (
        "Scene",
        "Detector",
        "edgenet: recall, precision, F1",
        "The plain loop",
        "edgenet, without flagged people",
    )
    bench.table("Against human labels", header, rows)


def delays(bench: Bench, detector: Detector, runs: Runs) -> None:
    rows = []
    for scene in (*QUIET, *BUSY, "square", "far"):
        boxes, times_ms = runs[scene].boxes, {at: ms for at, ms, _ in detector.footage.frames(scene)}
        found = scenes.delays_s(detector.plain(scene, boxes), boxes, times_ms)
        labels = detector.engine.manifest.labels
        late = [
            f"{labels[label]} ({'never' if np.isinf(s) else f'{s:.1f} s'})" for label, s in found if s > DELAY_S + 0.01
        ]
        rows.append((f"`{scene}`", len(found), ", ".join(late)))
    bench.table("New objects", ("Scene", "New objects", f"Those with no box after {DELAY_S} s"), rows)


def measure(bench: Bench) -> None:
    os.sched_setaffinity(0, {0})
    main, small = Detector(bench, MAIN), Detector(bench, SMALL)
    ours = {one: {scene: one.agent(scene, 10) for scene in SCENES} for one in (main, small)}
    columns = {
        "YOLOv8n": (main, ours[main]),
        "With fixed axes": (main, {scene: main.agent(scene, 10, main.fixed) for scene in ("night", *QUIET, *BUSY)}),
        "Every 5th frame": (main, {scene: main.every_nth(scene, 5) for scene in SCENES}),
        "YOLOX-nano": (small, ours[small]),
        "Every 5th, YOLOX": (small, {scene: small.every_nth(scene, 5) for scene in SCENES}),
    }
    cells = table(bench, "At 10 frames a second", columns, {"Quiet scenes": QUIET, "Busy scenes": BUSY})
    for group in ("Quiet scenes", "Busy scenes"):
        what = f"A camera's {group.lower()}: times a plain loop's speed, and its boxes found"
        bench.headline(
            what, cells[group]["YOLOv8n"], "Every 5th frame, with following", cells[group]["Every 5th frame"]
        )
    against_labels(bench, ours)
    delays(bench, main, ours[main])
    columns = {"YOLOv8n": (main, {scene: main.agent(scene, 5) for scene in SCENES})}
    columns |= {
        f"Frigate's method, {side} px": (main, {one: main.frigate(one, side) for one in SCENES}) for side in (640, 320)
    }
    columns["YOLOX-nano"] = small, {scene: small.agent(scene, 5) for scene in SCENES}
    columns["Frigate's method, YOLOX"] = small, {scene: small.frigate(scene, 416) for scene in SCENES}
    cells = table(bench, "At 5 frames a second", columns, {"Busy scenes": BUSY, "All scenes": SCENES})["All scenes"]
    what = "All eleven scenes at 5 frames a second: the same figures"
    bench.headline(what, cells["YOLOv8n"], "Frigate's method, with a 320 px model", cells["Frigate's method, 320 px"])
