"""A fleet of one int8 node and one float node, against each kind alone. Both are real processes, on the CPU."""

from harness import Bench, points

COUNT = 4000
FLEETS = {
    "int8 alone": ("single", "int8"),
    "float32 alone": ("single", "fp32"),
    "int8 for the first stage, float32 for the rest": ("server", "int8", "fp32"),
    "float32 for the first stage, int8 for the rest": ("server", "fp32", "int8"),
}


def accuracy(bench: Bench, topology: str, *precisions: str) -> float:
    settings = ["policy.adapt=none", "policy.deadline_ms=0", "policy.codec=raw"]
    settings += [f"nodes.{node}.precision={one}" for node, one in zip(("cam1", "server1"), precisions, strict=False)]
    settings += ["nodes.cam1.stages=[0]"] * (topology == "server")
    return bench.run(topology, settings, real=True, count=COUNT).accuracy


def measure(bench: Bench) -> None:
    rows = [(name, points(accuracy(bench, *fleet))) for name, fleet in FLEETS.items()]
    bench.table("At the default thresholds", ("", "Accuracy, %"), rows)
