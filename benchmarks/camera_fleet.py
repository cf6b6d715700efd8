"""How many cameras a fleet serves, in the simulator; and the memory of a real agent with four 1080p streams."""

import re
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scenes
from camera_baselines import NO_BOXES
from cameras import MAIN, Detector
from harness import EDGENET, Bench, results_in, running
from msgspec import structs
from scenes import BUSY, QUIET

from edgenet.fabric.topology.load import load_topology
from edgenet.fabric.transport.brokers.local import LocalBroker
from edgenet.research.lab.simulator.footage import Shot
from edgenet.research.lab.simulator.streams import StreamSimulation

MODEL_MS, FPS, PLAYED_S, SETTLE_S, WANTED = 150, 5, 22, 4, 0.9
# By the number of boards.
CAMERAS = {1: (8, 16, 24), 3: (24, 40, 48)}
MIX = [scene for pair in zip(BUSY, QUIET, strict=True) for scene in pair]
MEMORY_S = 40


class Shortened(StreamSimulation):
    """Every stream ends after the same time, whatever its own rate."""

    def _arrive(self, camera: Any, shot: Shot) -> None:
        if shot.clock_ms < 1000 * PLAYED_S:
            super()._arrive(camera, shot)
        else:
            self._playing -= 1


class Service(NamedTuple):
    # Of the plain loop's sure boxes: the share that is found, and the mean of each camera's share.
    found: float
    mean_found: float
    skipped: float
    p95_ms: float


def serve(detector: Detector, boards: int, cameras: int) -> Service:
    played = {(f"b{at % boards}", f"c{at}"): MIX[at % len(MIX)] for at in range(cameras)}
    lines = [f'model = "{detector.bundle}"', "policy.share_inputs = true"]
    lines += [f"emulate = {{model_ms = {MODEL_MS}, link_mbit = 50, link_delay_ms = 2}}"]
    lines += [f'nodes.b{at}.role = "source"' for at in range(boards)]
    for (node, name), scene in played.items():
        lines += [f'nodes.{node}.streams.{name} = {{url = "{detector.footage.path(scene)}", max_fps = {FPS}}}']
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "yard.toml")).write_text("\n".join(lines))
        (simulation := Shortened(*load_topology(str(file), []), None, 0)).run()
    labels, latencies, frames, counts = list(detector.engine.manifest.labels), [], 0, []
    timed = {scene: [one[:2] for one in detector.footage.frames(scene, FPS)] for scene in MIX}
    for camera, scene in played.items():
        plain = detector.plain(scene, (at for at, ms in timed[scene] if SETTLE_S <= ms / 1000 < PLAYED_S))
        results = [one for one in simulation.results_of(*camera) if one.objects is not None]
        boxes = dict(scenes.numbered_table(structs.asdict(one), labels) for one in results)
        counts.append(scenes.count_found(plain, {at: boxes.get(at, NO_BOXES) for at in plain}))
        latencies += [one.latency_ms for one, at in zip(results, boxes, strict=True) if at in plain]
        frames += len(plain)
    found, wanted = np.array([one for one in counts if one[1]]).T
    skipped = 1 - len(latencies) / frames
    return Service(found.sum() / wanted.sum(), np.mean(found / wanted), skipped, np.percentile(latencies, 95))


def memory(bench: Bench, detector: Detector) -> None:
    with tempfile.TemporaryDirectory() as folder, LocalBroker() as broker:
        lines = [f'model = "{detector.bundle}"', f'brokers = "{broker.address}"']
        lines += ["[nodes.cam1]", 'role = "source"', 'results_log = "log"']
        for at, scene in enumerate(("field-walkers", "far") * 2):
            lines += [f'streams.c{at} = {{url = "{detector.footage.path(scene)}", loop = true, events = true}}']
        (file := Path(folder, "yard.toml")).write_text("\n".join(lines))
        with running([*EDGENET, "agent", file, "--node", "cam1"]) as (agent,):
            time.sleep(MEMORY_S)
            peak_kb = int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{agent.pid}/status").read_text())[0])
        results = results_in(file.with_name("log"))
    header = ("A real agent with four 1080p streams and events", "Answers", "Peak memory, MB")
    bench.table("Memory", header, [(f"{MEMORY_S} s on two cores", len(results), peak_kb // 1024)])


def measure(bench: Bench) -> None:
    detector, rows, most = Detector(bench, MAIN), [], {}
    memory(bench, detector)
    for boards, cameras in ((boards, one) for boards, own in CAMERAS.items() for one in own):
        own = serve(detector, boards, cameras)
        rows.append((boards, cameras, *(f"{one:.1%}" for one in own[:3]), f"{own.p95_ms:.0f}"))
        most |= {boards: cameras} if own.found >= WANTED else {}
    header = ("Boards", "Cameras", "Boxes found", "As a mean over the cameras", "Frames skipped", "Latency at 95%, ms")
    bench.table("Cameras", header, rows)
    what = f"Cameras that three boards serve at {WANTED:.0%} of a plain loop's boxes (simulated)"
    bench.headline(what, str(most.get(3, 0)), "Plain loops (calculated)", str(3 * 1000 // (MODEL_MS * FPS)))
