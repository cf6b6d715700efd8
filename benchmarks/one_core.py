"""A built bundle on one real core, against the whole network in plain int8, and on pictures of a camera's size."""

import itertools
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import av
import onnx
import timm
import torch
from camera import camera_for
from harness import Bench, points, spread
from onnxruntime import quantization

from edgenet.build.backbones.export import export
from edgenet.bundle.inputs import InputSet
from edgenet.bundle.manifest import PICTURE_INPUT, Bundle, open_bundle
from edgenet.bundle.video_decoder import VideoFrame
from edgenet.fabric.topology.schema import CODECS
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.sessions import Session
from edgenet.model.engine.stages import Engine

ONE_CORE = Processor(["cpu"], threads=1)
ROUND = 100


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, examples: list[dict]) -> None:
        self._examples = iter(examples)

    def get_next(self) -> dict | None:
        return next(self._examples, None)


def plain_int8(bundle: Bundle, examples: list[dict]) -> Session:
    """What a user gets from ONNX Runtime's quantiser alone. Its head is untrained, so it is only timed."""
    name, classes = bundle.manifest.about["backbone"].removeprefix("timm/"), len(bundle.manifest.labels)
    batch = torch.from_numpy(examples[0][PICTURE_INPUT].repeat(2, axis=0))
    model = export(timm.create_model(name, pretrained=True, num_classes=classes), {PICTURE_INPUT: batch}, ["scores"])
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(source, result, Calibration(examples), per_channel=True, activation_type=unsigned)
        return Session(result, ONE_CORE)


def mean_ms(work: Callable[[object], object], inputs: list) -> float:
    started = time.perf_counter()
    for one in inputs:
        work(one)
    return 1000 * (time.perf_counter() - started) / len(inputs)


def first_token_ms(engine: Engine, pictures: list[bytes], codec: str) -> tuple[float, float, float]:
    """Stage 0's time, and the encoder's straight after it, as in an agent; and the code's bytes."""
    rows = []
    for tensors in map(engine.prepare, pictures):
        started = time.perf_counter()
        token, _ = engine.run(0, tensors)
        ran = time.perf_counter()
        packed = engine.pack(1, token, codec)
        rows.append((1000 * (ran - started), 1000 * (time.perf_counter() - ran), sum(len(one.data) for one in packed)))
    return tuple(map(statistics.mean, zip(*rows, strict=True)))


def exits(bench: Bench, about: dict) -> None:
    test = about["test"]
    rows = [
        (number, points(right), f"{compute:.0%}", f"{share:.0%}")
        for number, (right, compute, share) in enumerate(
            zip(test["exit_accuracy"], about["compute"], test["exit_share"], strict=True)
        )
    ]
    rows.append(("Default thresholds", points(test["accuracy"]), f"{test['compute']:.0%}", ""))
    rows.append(("The last exit, in float32", points(about["float_accuracy"]), "", ""))
    bench.table("The bundle", ("Exit", "Accuracy, %", "Compute", "Answers, by default"), rows)


def measure(bench: Bench) -> None:
    bundle, camera = open_bundle(bench.bundle), camera_for(bench)
    engine, manifest = Engine(bundle, ONE_CORE), bundle.manifest
    exits(bench, manifest.about)
    small, large = ([one.read(name) for name in one.names] for one in map(InputSet, (camera.small, camera.large)))
    plain = plain_int8(bundle, [engine.prepare(one) for one in small[:: len(small) // 32]])

    def answer(picture: object, thresholds: tuple[float, ...] = manifest.thresholds) -> object:
        return engine.infer(engine.prepare(picture), thresholds)

    times, tokens, rounds = defaultdict(list), defaultdict(list), max(1, len(small) // ROUND)
    with av.open(str(camera.video)) as video:
        frames = map(VideoFrame, video.decode(video=0))
        # Each round has pictures of every class, and in each the contenders take turns.
        for some in (slice(first, None, rounds) for first in range(rounds)):
            times["plain"].append(mean_ms(lambda one: plain.run(engine.prepare(one))["scores"].argmax(), small[some]))
            times["default"].append(mean_ms(answer, small[some]))
            times["off"].append(mean_ms(lambda one: answer(one, (1.0,) * len(manifest.thresholds)), small[some]))
            times["large"].append(mean_ms(answer, large[some]))
            times["decode"].append(mean_ms(engine.prepare, large[some]))
            times["frame"].append(mean_ms(engine.prepare, list(itertools.islice(frames, ROUND // 4))))
            for codec in CODECS:
                tokens[codec].append(first_token_ms(engine, small[some], codec))

    def ratio(top: str, bottom: str) -> str:
        return spread([one / other for one, other in zip(times[top], times[bottom], strict=True)])

    rows = [
        ("The whole network in plain int8", spread(times["plain"]), ""),
        ("Default thresholds", spread(times["default"]), f"{ratio('plain', 'default')} times plain int8's rate"),
        ("Exits off", spread(times["off"]), f"{ratio('off', 'plain')} times plain int8's time"),
        (
            "Default thresholds, 1080p JPEGs",
            spread(times["large"]),
            f"{ratio('default', 'large')} of the small files' rate",
        ),
        (
            "Of that, decoding and resizing",
            spread(times["decode"]),
            f"{statistics.mean(map(len, large)) / 1000:.0f} KB",
        ),
        ("From a decoded 1080p frame to a tensor", spread(times["frame"]), ""),
    ]
    bench.table(f"One core: the median and range of {rounds} rounds", ("", "ms a picture", "Ratio"), rows)
    about, rows = manifest.about, []
    for codec, each in tokens.items():
        accuracy = about.get(codec, about["test"])["accuracy"]
        shares = [encode_ms / stage_ms for stage_ms, encode_ms, _ in each]
        rows.append(
            (f"`{codec}`", f"{statistics.mean(size for *_, size in each):,.0f}", spread(shares, 3), points(accuracy))
        )
    bench.table(
        "The first token",
        ("Codec", "Bytes", "Encoding, over stage 0's time", "Accuracy, %, with every token encoded"),
        rows,
    )
    ours, theirs = (f"{1000 / statistics.median(times[name]):.0f}" for name in ("default", "plain"))
    right, most = about["test"]["accuracy"], about["test"]["exit_accuracy"][-1]
    bench.headline(
        "Pictures a second on one real core, in a plain loop",
        f"{ours}, at {points(right)}% right",
        "The whole network in plain int8",
        f"{theirs}, at about {points(most)}%",
    )
