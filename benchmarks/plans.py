"""A plan against every other placement, on three emulated tiers and real processes: python benchmarks/plans.py"""

import itertools
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from harness import EDGENET, HERE, as_options, running

from edgenet.plan.costs import Costs
from edgenet.plan.profile import read_profile
from edgenet.plan.runnable import Subject
from edgenet.plan.search.explorer import try_out
from edgenet.transport.brokers.local import LocalBroker

TIERS, COUNT = HERE.resolve().parent / "examples" / "planning" / "tiers.toml", 5


def edgenet(*words: object) -> dict:
    return json.loads(subprocess.run([*EDGENET, *map(str, words), "--json"], capture_output=True, check=True).stdout)


def main(folder: Path, broker: str) -> None:
    where, path = as_options([f"brokers={broker}"]), folder / "profile.json"
    with running(*([*EDGENET, "agent", TIERS, "--node", node, *where] for node in ("pi", "gateway", "server"))):
        time.sleep(8)
        edgenet("profile", TIERS, *where, "--out", path)
        plan, profile = edgenet("plan", path, "--out", folder), read_profile(path)
        costs, subject, times = Costs(profile), Subject.of(profile, profile.made_from, folder), {}
        for rest in itertools.product(costs.hosts, repeat=len(profile.blocks) - 1):
            placement = [costs.source, *rest]
            times[tuple(costs.names[node] for node in placement)] = try_out(costs, subject, placement, COUNT)
    summary = edgenet("run", folder / "topology.toml", "--rate", 2, "--arrivals", "fixed", "--count", 20)
    errors = [abs(predicted / real - 1) for predicted, real in times.values()]
    best, own_ms = min(times, key=lambda one: times[one][1]), times[tuple(plan["placement"])][1]
    print(f"The plan: {', '.join(plan['placement'])}. Predicted {plan['latency_ms']:.1f} ms;", end=" ")
    print(f"`edgenet run` on its files gives {summary['latency_ms']['mean']:.1f} ms, {summary['ok']} ok.")
    print(f"The best of {len(times)} placements: {', '.join(best)}, {times[best][1]:.1f} ms; the plan {own_ms:.1f} ms.")
    print(f"The prediction's error over all: median {statistics.median(errors):.1%}, worst {max(errors):.1%}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, LocalBroker() as local:
        main(Path(name), str(local.address))
