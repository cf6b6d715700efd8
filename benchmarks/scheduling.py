"""On-time accuracy under each scheduler, in the simulator: python benchmarks/scheduling.py BUNDLE PICTURES"""

import sys
import time
from pathlib import Path

import numpy as np

from edgenet.bundle.inputs import InputSet
from edgenet.bundle.manifest import open_bundle
from edgenet.lab.feed import schedule_at
from edgenet.lab.recorder import Recorder
from edgenet.lab.recording import Recording
from edgenet.lab.simulate import Simulation
from edgenet.topology.load import load_topology
from edgenet.wire.experiments import Feed

MODEL_MS = 102
BOARDS = [f"emulate.model_ms={MODEL_MS}", "emulate.link_mbit=50", "emulate.link_delay_ms=2"]
SHARED = "policy.share_inputs=true"


def simulate(folder: str, pictures: str, name: str, rate: float, *settings: str) -> tuple[float, float]:
    """On-time accuracy, and how many times faster than real time it ran."""
    topology, bundle = load_topology(name, [f"model={folder}", *BOARDS, *settings])
    recorder = Recorder(topology, bundle, schedule_at(None, topology, bundle, Feed(inputs=pictures, rate=rate)), None)
    simulation, started = Simulation(bundle, recorder), time.perf_counter()
    simulation.run()
    elapsed_s, summary = time.perf_counter() - started, recorder.finish()
    return summary.on_time_accuracy, summary.duration_s / elapsed_s


def main(folder: str, pictures: str) -> None:
    bundle = open_bundle(folder)
    labels, recording = bundle.manifest.labels, Recording(bundle)
    inputs, stage_ms = InputSet(Path(pictures), labels), recording.timings().slowed(MODEL_MS).stage_ms
    records = recording.records(inputs, inputs.names)
    confidence = np.array([[one.confidence for one in record.exact] for record in records.values()])
    right = np.array([[labels[one.label] == inputs.truth(name) for one in records[name].exact] for name in records])
    points = []
    for point in bundle.manifest.frontier:
        taken = (confidence > [*point.thresholds, -1]).argmax(axis=1)
        points.append((np.cumsum(stage_ms)[taken].mean(), right[np.arange(len(taken)), taken].mean()))

    def ceiling(devices: int, rate: float, most: float) -> float:
        """The best point of the frontier, with what exceeds the compute dropped, and codecs and links free."""
        return max(accuracy * min(1, most / rate, devices * 1000 / ms / rate) for ms, accuracy in points)

    print("Stages, ms:", ", ".join(f"{ms:.0f}" for ms in stage_ms))
    print("| Devices | Inputs/s | `queue` | `deadline` | Its ceiling | Inputs shared | Its ceiling |")
    for devices, name in ((1, "single"), (3, "mesh3"), (5, "mesh5")):
        for rate in (20, 50, 100):
            ways = (["policy.scheduler=queue"], [], [SHARED])
            queue, alone, shared = (simulate(folder, pictures, name, rate, *way)[0] for way in ways)
            row = queue, alone, ceiling(devices, rate, 1000 / stage_ms[0]), shared, ceiling(devices, rate, np.inf)
            print(f"| {devices} | {rate} | " + " | ".join(f"{100 * share:.1f}" for share in row) + " |")
    before, _ = simulate(folder, pictures, "mesh3", 50, SHARED)
    for newcomer in (f"model_ms={10 * MODEL_MS}", "link_mbit=1"):
        after, _ = simulate(
            folder, pictures, "mesh3", 50, SHARED, "nodes.pi.role=worker", f"nodes.pi.emulate.{newcomer}"
        )
        print(f"A fourth device with {newcomer}: {100 * (after - before):+.1f} points")
    print(f"Five nodes at 20 inputs/s: {simulate(folder, pictures, 'mesh5', 20, SHARED)[1]:.0f} times real time")


if __name__ == "__main__":
    main(*sys.argv[1:])
