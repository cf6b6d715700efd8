"""A fleet of one int8 node and one float node, against each kind alone. Both are real processes, on the CPU.

python benchmarks/mixed.py BUNDLE PICTURES [COUNT]
"""

import json
import subprocess
import sys

from harness import EDGENET, Bench, as_options, points

FLEETS = {
    "int8 alone": ("single", "int8"),
    "float32 alone": ("single", "fp32"),
    "int8 for the first stage, float32 for the rest": ("server", "int8", "fp32"),
    "float32 for the first stage, int8 for the rest": ("server", "fp32", "int8"),
}


def accuracy(bundle: str, pictures: str, count: str, topology: str, *precisions: str) -> float:
    settings = [f"model={bundle}", "policy.adapt=none", "policy.deadline_ms=0", "policy.codec=raw"]
    settings += [f"nodes.{node}.precision={one}" for node, one in zip(("cam1", "server1"), precisions, strict=False)]
    settings += ["nodes.cam1.stages=[0]"] * (topology == "server")
    command = [*EDGENET, "run", topology, "--inputs", pictures, "--count", count, "--json", *as_options(settings)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["accuracy"]


if __name__ == "__main__":
    given = [*sys.argv[1:], "10000"][:3]
    rows = [(name, points(accuracy(*given, *fleet))) for name, fleet in FLEETS.items()]
    Bench().table("At the default thresholds", ("", "Accuracy"), rows)
