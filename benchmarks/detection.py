"""A detector with a student, on a fixed camera's video, as under `detect = "all"`.

The student is built from the video's first 550 frames, and measured on its last 195. A zebra, which the video lacks, is
pasted into some frames. Every F1 is against the whole detector on the same frames.
"""

import io
import shutil
import tempfile
import time
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from statistics import mean
from typing import Any

import av
import msgspec
import numpy as np
from harness import EDGENET, Bench, json_of, on_core, output_of, results_in, running
from PIL import Image

from edgenet.bundle.inputs import InputSet
from edgenet.bundle.manifest import open_bundle
from edgenet.fabric.transport.brokers.local import LocalBroker
from edgenet.inline import InlineStream
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.stages import Engine
from edgenet.model.tasks.boxes import f1, matches
from edgenet.model.tasks.detection import COLUMNS, ROWS
from edgenet.streams.guard import has_changed

DETECTOR, LABELS, VIDEO, OTHER_VIDEO = "detection/yolox_nano.onnx", "detection/coco.txt", "vtest.avi", "Megamind.avi"
ZEBRA = "detection/coco128/images/train/000000000034.jpg"
BUILT_FROM, TESTED, FPS = 550, 195, 10
BOARDS, CAMERAS, MODEL_MS, ON_TIME_MS = 3, 8, 100, 500

GAIN = "Over the whole detector's"

Objects = Sequence[dict[str, Any]]


def bundle_of(bench: Bench, name: str) -> Path:
    """`student` or `whole`. They are kept beside the reports, for other parts."""
    return bench.report.with_name(f"detector-{name}")


def answers(bundle: Path, frames: Sequence[bytes]) -> list[dict[str, Any]]:
    engine = Engine(opened := open_bundle(bundle), Processor(["cpu"]))
    stream = InlineStream(engine, opened.manifest.thresholds, FPS)
    return [msgspec.structs.asdict(stream.infer(frame)) for frame in frames]


def agreement(found: Sequence[Objects], truth: Sequence[Objects]) -> float:
    tables = [
        [
            np.array([(hash(one["label"]) % 10**6, one["confidence"], *one["box"]) for one in own]).reshape(-1, 6)
            for own in side
        ]
        for side in (found, truth)
    ]
    return f1(sum(map(matches, *tables)), sum(map(len, tables[0] + tables[1])))


def held(truth: Sequence[Objects], sampled: Sequence[int]) -> list[Objects]:
    """Each frame gets the detector's boxes from the last sampled frame up to it."""
    return [truth[max((one for one in sampled if one <= number), default=0)] for number in range(len(truth))]


def one_core(
    bench: Bench, student: Path, whole: Path, folder: Path, frames: Sequence[bytes], truth: Sequence[Objects]
) -> None:
    def per_s(*words: object) -> float:
        return json_of(*words, "--inputs", folder, before=on_core(0))["throughput_per_s"]

    rounds, counts = [], {student: 3 * TESTED, whole: TESTED // 2}
    for _ in range(3):
        ours, theirs = (per_s("model", "eval", one, "--count", count) for one, count in counts.items())
        agent, plain = (per_s("run", "single", f"--set=model={one}", "--count", count) for one, count in counts.items())
        rounds.append({"Frames a second": ours, GAIN: ours / theirs, "The same, both as agents": agent / plain})
    bench.medians("With the student, on one core", rounds)
    gap = float(np.median([one[GAIN] for one in rounds]))
    sampled = [int(at) for at in np.arange(0, len(truth), gap)]
    given = answers(student, frames)
    ours, theirs = (f"{agreement(one, truth):.3f}" for one in ([own["objects"] for own in given], held(truth, sampled)))
    rows = [
        (f"With the student; {mean(one['exit'] for one in given):.0%} of the frames go to the detector", ours),
        (f"The detector on one frame in {gap:.1f}, its boxes reused between", theirs),
    ]
    bench.table("Agreement at one cost", ("At the same cost", "F1"), rows)


def as_jpeg(image: Image.Image) -> bytes:
    image.save(data := io.BytesIO(), "JPEG", quality=92)
    return data.getvalue()


def surprises(
    bench: Bench, student: Path, whole: Path, frames: Sequence[bytes], other: InputSet, picture: Path
) -> None:
    best = answers(whole, [picture.read_bytes()])[0]["objects"][0]
    piece = Image.open(picture).crop(best["box"])
    piece.thumbnail((170, 170))
    delays, kept = [], []
    for start in range(23, 123, 11):
        pasted = list(frames[start - 20 : start + 20])
        for number in range(20, 40):
            (image := Image.open(io.BytesIO(pasted[number]))).paste(piece, (3 * start, 380))
            pasted[number] = as_jpeg(image)
        ours, theirs = (
            [best["label"] in {box["label"] for box in one["objects"]} for one in answers(bundle, pasted)[20:]]
            for bundle in (student, whole)
        )
        if any(theirs):
            delays.append((ours.index(True) if any(ours) else len(ours)) - theirs.index(True))
            kept.append(mean(own for own, seen in zip(ours, theirs, strict=True) if seen))
    size = Image.open(io.BytesIO(frames[0])).size
    cut = [
        *frames[:50],
        *(as_jpeg(Image.open(io.BytesIO(other.read(name))).resize(size)) for name in other.names[:150]),
    ]
    ours, theirs = ([one["objects"] for one in answers(bundle, cut)[50:]] for bundle in (student, whole))
    seconds = [agreement(ours[at : at + FPS], theirs[at : at + FPS]) for at in range(0, len(ours), FPS)]
    rows = [
        (f"A {best['label']} is pasted in, {len(delays)} times: the most frames until it is reported", max(delays)),
        ("The share of its frames in which it is", f"{mean(kept):.2f}"),
        ("After a cut to another video: F1 in the first second", f"{seconds[0]:.2f}"),
        ("The least F1 in any second after it", f"{min(seconds):.2f}"),
    ]
    bench.table("Surprises", ("Surprise", "Result"), rows)


def save_camera(path: Path, frames: Sequence[bytes]) -> None:
    """The JPEG files themselves, as Motion JPEG."""
    with av.open(str(path), "w") as file:
        video = file.add_stream("mjpeg", FPS)
        (video.width, video.height), video.pix_fmt = Image.open(io.BytesIO(frames[0])).size, "yuvj420p"
        for number, frame in enumerate(frames):
            packet = av.Packet(frame)
            packet.stream, packet.time_base, packet.is_keyframe = video, Fraction(1, FPS), True
            packet.pts = packet.dts = number
            file.mux(packet)


def fleet(student: Path, folder: Path, frames: Sequence[bytes], truth: Sequence[Objects]) -> tuple[float, float]:
    """Each camera loops over the frames from another start. Returns the F1, and the share of frames with no answer."""
    starts = [camera * len(frames) // CAMERAS for camera in range(CAMERAS)]
    for camera, start in enumerate(starts):
        save_camera(folder / f"{camera}.avi", [*frames[start:], *frames[:start]])
    with LocalBroker() as broker:
        lines = [f'model = "{student}"', f'brokers = "{broker.address}"']
        lines += ["policy.share_inputs = true", f"emulate.model_ms = {MODEL_MS}"]
        for board in range(BOARDS):
            lines += [f'[nodes.b{board}]\nrole = "source"\nthreads = 1\nresults_log = "b{board}.jsonl"']
            lines += [
                f'streams.c{camera} = {{url = "{camera}.avi", loop = true, detect = "all"}}'
                for camera in range(board, CAMERAS, BOARDS)
            ]
        (file := folder / "cameras.toml").write_text("\n".join(lines))
        with running(*([*EDGENET, "agent", file, "--node", f"b{board}"] for board in range(BOARDS))):
            time.sleep(25 + 2 * len(frames) / FPS)
    results = [one for board in range(BOARDS) for one in results_in(folder / f"b{board}.jsonl")]
    given = {
        one["input"]: one["objects"]
        for one in results
        if one["objects"] is not None and one["latency_ms"] <= ON_TIME_MS
    }
    found, wanted, missed = [], [], 0
    for camera, start in enumerate(starts):
        last: Objects = []
        for number in range(len(frames) // 2, 3 * len(frames) // 2):
            last, missed = given.get(f"c{camera}/{number}", last), missed + (f"c{camera}/{number}" not in given)
            found.append(last)
            wanted.append(truth[(start + number) % len(frames)])
    return agreement(found, wanted), missed / len(found)


def replicas(frames: Sequence[bytes], truth: Sequence[Objects], is_gated: bool) -> float:
    """Ideal ones: the boards' time is shared evenly among the cameras, and nothing else costs any."""
    thumbnails = [
        np.asarray(Image.open(io.BytesIO(one)).resize((COLUMNS, ROWS), Image.Resampling.BOX).convert("YCbCr"), int)
        for one in frames
    ]
    sampled, credit = [0], 0.0
    for number, cells in enumerate(thumbnails):
        credit = min(2.0, credit + BOARDS * 1000 / MODEL_MS / CAMERAS / FPS)
        if credit >= 1 and (not is_gated or has_changed(cells, thumbnails[sampled[-1]]).any()):
            sampled, credit = [*sampled, number], credit - 1
    return agreement(held(truth, sampled), truth)


def build(bench: Bench, student: Path, whole: Path, frames: Path) -> None:
    detector, labels = bench.input(DETECTOR), ("--labels", bench.input(LABELS))
    for bundle in (student, whole):
        shutil.rmtree(bundle, ignore_errors=True)
    output_of("model", "import", detector, *labels, "--out", whole)
    started = time.monotonic()
    output_of(
        "model",
        "build",
        "--backbone",
        detector,
        *labels,
        "--images",
        frames,
        "--out",
        student,
        "--student",
        "--no-int8",
    )
    bench.table(
        "The build", ("Frames", "Seconds to build the student"), [(BUILT_FROM, round(time.monotonic() - started))]
    )


def measure(bench: Bench) -> None:
    video, other, zebra = InputSet(bench.input(VIDEO)), InputSet(bench.input(OTHER_VIDEO)), bench.input(ZEBRA)
    student, whole = bundle_of(bench, "student"), bundle_of(bench, "whole")
    frames = [video.read(name) for name in video.names[-TESTED:]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for part, names in (("first", video.names[:BUILT_FROM]), ("last", video.names[-TESTED:])):
            (folder / part).mkdir()
            for name in names:
                (folder / part / name).write_bytes(video.read(name))
        build(bench, student, whole, folder / "first")
        truth = [one["objects"] for one in answers(whole, frames)]
        one_core(bench, student, whole, folder / "last", frames, truth)
        surprises(bench, student, whole, frames, other, zebra)
        ours, missed = fleet(student, folder, frames, truth)
    plain, gated = (replicas(frames, truth, is_gated) for is_gated in (False, True))
    rows = [
        (f"edgenet, as real agents; {missed:.1%} of the frames keep the boxes before", f"{ours:.3f}"),
        ("Replicas that skip frames, calculated with no overhead", f"{plain:.3f}"),
        ("The same, gated by motion", f"{gated:.3f}"),
    ]
    bench.table(title := f"{CAMERAS} cameras on {BOARDS} emulated boards", (title, "F1 on time"), rows)
