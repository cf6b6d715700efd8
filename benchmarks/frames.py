"""Real processes on three emulated boards, with inputs shared: small files, 1080p JPEGs, and a 1080p video stream."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

from camera import FPS, Camera, camera_for
from harness import (
    BOARDS,
    EDGENET,
    ON_TIME_MS,
    REAL_SEEDS,
    SHARED,
    Bench,
    as_options,
    results_in,
    running,
    with_interval,
)

from edgenet.bundle.inputs import InputSet
from edgenet.bundle.manifest import open_bundle
from edgenet.fabric.transport.brokers.local import LocalBroker

NODES = ("cam1", "nano2", "nano3")


def from_video(bench: Bench, camera: Camera) -> float:
    """Scores the second time that the video plays, when the agents have met. A skipped frame counts as wrong."""
    inputs, count = InputSet(camera.small, open_bundle(bench.bundle).manifest.labels), len(camera.names)
    with tempfile.TemporaryDirectory() as folder, LocalBroker() as broker:
        log = Path(folder, "results.jsonl")
        stream = [f"nodes.cam1.streams.gate.{key}" for key in (f"url={camera.video.resolve()}", "loop=true")]
        settings = [f"model={bench.bundle}", f"brokers={broker.address}", f"nodes.cam1.results_log={log}", *stream]
        settings += [*BOARDS, SHARED, *(f"nodes.{node}.threads=1" for node in NODES)]
        with running(*([*EDGENET, "agent", "mesh3", "--node", node, *as_options(settings)] for node in NODES)):
            time.sleep(10 + 2 * count / FPS)
        results = {int(one["input"].partition("/")[2]): one for one in results_in(log)}
    assert max(results) >= 2 * count, "the video did not play twice"
    answers = [results.get(count + number, {}) for number in range(count)]
    return (
        sum(
            one.get("label") == inputs.truth(name) and one["latency_ms"] <= ON_TIME_MS
            for name, one in zip(camera.names, answers, strict=True)
        )
        / count
    )


def measure(bench: Bench) -> None:
    camera, rows = camera_for(bench), []
    files = ("1 KB files", camera.small, "poisson"), ("1080p JPEGs", camera.large, "poisson")
    for title, folder, arrivals in (*files, ("1 KB files", camera.small, "fixed")):
        own, feed = replace(bench, pictures=str(folder.resolve())), {"rate": FPS, "arrivals": arrivals}
        runs = [own.run("mesh3", [*BOARDS, SHARED], real=True, seed=seed, **feed) for seed in REAL_SEEDS]
        rows.append((title, arrivals, with_interval([run.on_time_accuracy for run in runs])))
    rows.append(("1080p H.264 stream", "fixed", with_interval([from_video(bench, camera) for _ in REAL_SEEDS])))
    bench.table(
        f"The same {len(camera.names):,} pictures at {FPS} a second", ("Sent as", "Arrivals", "Right and on time"), rows
    )
