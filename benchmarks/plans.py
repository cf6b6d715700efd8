"""A plan against every other placement, on three emulated tiers and real processes."""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

from harness import EDGENET, HERE, Bench, as_options, json_of, running

from edgenet.fabric.transport.brokers.local import LocalBroker
from edgenet.research.plan.costs import Costs
from edgenet.research.plan.profile import read_profile
from edgenet.research.plan.runnable import Subject
from edgenet.research.plan.search.explorer import try_out

TIERS, COUNT = HERE.resolve().parent / "examples" / "planning" / "tiers.toml", 5


def compare(bench: Bench, folder: Path, broker: str) -> None:
    where, path = as_options([f"brokers={broker}"]), folder / "profile.json"
    with running(*([*EDGENET, "agent", TIERS, "--node", node, *where] for node in ("pi", "gateway", "server"))):
        time.sleep(8)
        json_of("profile", TIERS, *where, "--out", path)
        plan, profile = json_of("plan", path, "--out", folder), read_profile(path)
        costs, subject, times = Costs(profile), Subject.of(profile, profile.made_from, folder), {}
        for rest in itertools.product(costs.hosts, repeat=len(profile.blocks) - 1):
            placement = [costs.source, *rest]
            times[tuple(costs.names[node] for node in placement)] = try_out(costs, subject, placement, COUNT)
    summary = json_of("run", folder / "topology.toml", "--rate", 2, "--arrivals", "fixed", "--count", 20)
    errors = [abs(predicted / real - 1) for predicted, real in times.values()]
    rows = [
        ("The plan, predicted", f"{plan['latency_ms']:.1f} ms"),
        ("The plan, measured", f"{times[tuple(plan['placement'])][1]:.1f} ms"),
        ("The plan's files in `edgenet run`", f"{summary['latency_ms']['mean']:.1f} ms"),
        (f"The quickest of all {len(times)} placements, measured", f"{min(real for _, real in times.values()):.1f} ms"),
        ("The prediction's error over all: median and worst", f"{statistics.median(errors):.1%}, {max(errors):.1%}"),
    ]
    bench.table("A plan", ("", "Latency"), rows)


def measure(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as name, LocalBroker() as local:
        compare(bench, Path(name), str(local.address))
