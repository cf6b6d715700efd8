"""The most pictures a second from three emulated boards with exits, over one board without."""

from harness import BOARDS, EXITS_OFF, SHARED, Bench
from replicas import plain_share

from edgenet.bundle.manifest import open_bundle

MAX_LOSS = 0.02


def measure(bench: Bench) -> None:
    """At the cheapest thresholds that lose at most two points on the validation pictures."""
    manifest = open_bundle(bench.bundle).manifest
    most = manifest.about["validation"]["exit_accuracy"][-1]
    point = next(one for one in manifest.frontier if one.accuracy >= most - MAX_LOSS)
    fixed = [*BOARDS, "policy.adapt=none", f"policy.threshold={list(point.thresholds)}"]
    rows, whole = [], bench.run("single", [*BOARDS, *EXITS_OFF])
    plain_per_s = whole.throughput_per_s / plain_share(manifest.about)
    for name, settings in (("Shared", [*fixed, SHARED]), ("Not shared", fixed)):
        run, real = bench.run("mesh3", settings), bench.run("mesh3", settings, real=True, count=2000)
        ratios = [one.throughput_per_s / whole.throughput_per_s for one in (run, real)]
        ratios.append(real.throughput_per_s / plain_per_s)
        rows.append((name, *(f"{one:.2f}" for one in ratios), f"{100 * (whole.accuracy - run.accuracy):.1f}"))
    header = ("Inputs", "Throughput, simulated", "Real processes", "Those, over plain int8", "Points lost")
    bench.table("Three emulated boards with exits, over one without", header, rows)
