"""With no emulation: what a worker process costs against a thread, and what one agent makes of a second core."""

import json
import subprocess
from collections.abc import Sequence

from camera import camera_for
from harness import EDGENET, EXITS_OFF, Bench, as_options

COUNT, ROUNDS = 600, 7


def per_s(bench: Bench, cores: str, pictures: object, settings: Sequence[str] = ()) -> float:
    """One agent on those cores, fed as fast as it takes pictures."""
    agent = [*EDGENET, "agent", "single", "--node", "cam1", *as_options([f"model={bench.bundle}", *settings])]
    feed = ["--inputs", str(pictures), "--count", str(COUNT), "--exit-when-done", "--json"]
    summary = json.loads(
        subprocess.run(["taskset", "-c", cores, *agent, *feed], capture_output=True, check=True).stdout
    )
    return summary["throughput_per_s"] * summary["ok"] / summary["inputs"]


def one_round(bench: Bench) -> dict[str, float]:
    ratios, large = {}, camera_for(bench).large
    for name, exits in (("exits off", EXITS_OFF), ("default thresholds", ["policy.adapt=none"])):
        kinds = ([*exits, f"nodes.cam1.worker_type={kind}"] for kind in ("thread", "process"))
        thread, process = (per_s(bench, "0", bench.pictures, settings) for settings in kinds)
        ratios[f"A process's time over a thread's, on one core, {name}"] = thread / process
    one = ratios["1080p JPEGs a second, on one core"] = per_s(bench, "0", large)
    for name, keys in (("with the defaults", []), ("with `workers = 2`", ["nodes.cam1.workers=2"])):
        ratios[f"Two cores over one, {name}"] = per_s(bench, "0,1", large, keys) / one
    return ratios


def measure(bench: Bench) -> None:
    bench.medians("Workers", [one_round(bench) for _ in range(ROUNDS)])
