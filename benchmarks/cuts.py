"""Estimates for a cut graph against runs. It needs two idle cores.

The bundle's graph runs with exits off. The device has one core and the server the other, and the link is emulated.
"""

import multiprocessing
import os
import statistics
import time
from multiprocessing.connection import Connection

from harness import Bench

from edgenet.bundle.manifest import open_bundle
from edgenet.dataflow import run
from edgenet.fabric.transport.brokers.local import LocalBroker
from edgenet.formats.tomlfile import as_settings
from edgenet.research.dataflow.analysis import Checked
from edgenet.research.dataflow.files import read_graph
from edgenet.research.plan.graphs.estimate import Crossing, estimate_ms
from edgenet.research.plan.graphs.explore import switch_ms
from edgenet.research.plan.graphs.weights import weigh

ITERATIONS, ROUNDS, LINKS_MBIT = 100, 3, (20, 1000)
CORES = sorted(os.sched_getaffinity(0))


def serve(bundle: str, settings: list[str], core: int, report: Connection) -> None:
    os.sched_setaffinity(0, {core})
    times: list[float] = []
    graph = read_graph(bundle, settings)
    run(graph, count=ITERATIONS, node="server1", on_output=lambda _: times.append(time.perf_counter()))
    report.send(1000 * (times[-1] - times[0]) / (len(times) - 1))


def measured_ms(bundle: str, settings: list[str]) -> float:
    """For one picture."""
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=serve, args=(bundle, settings, CORES[1], theirs))
    server.start()
    run(read_graph(bundle, settings), count=ITERATIONS, node="device1")
    server.join()
    return ours.recv()


def compare(bench: Bench, broker: str) -> None:
    bundle, pictures = bench.bundle, bench.pictures
    os.sched_setaffinity(0, {CORES[0]})
    common = as_settings({"bundle.inputs": pictures, "bundle.threshold": 1, "bundle.rate": 1e6})
    cuts = [f"select{stage}.token" for stage in range(len(open_bundle(bundle).manifest.stages) - 1)]
    rounds: dict[tuple[str, int], list[tuple[float, float]]] = {(cut, mbit): [] for cut in cuts for mbit in LINKS_MBIT}
    for _ in range(ROUNDS):
        weights = weigh(graph := Checked(read_graph(bundle, common)).contents, ITERATIONS)
        switch, mapping = switch_ms(weights), {name: graph.mapping_of(name) for name in graph.actors}
        for (cut, mbit), pairs in rounds.items():
            keys = {"network.cut": cut, "network.emulate.link_mbit": mbit, "network.brokers": broker}
            checked = Checked(read_graph(bundle, settings := [*common, *as_settings(keys)]))
            place, far = checked.require_sound().channels.index(checked.network.cuts[0]), checked.network.segments[1]
            crossing = Crossing((place,), dict.fromkeys(far.actors, far.tier), 0, 8e-3 / mbit, 1)
            pairs.append((estimate_ms(weights, switch, mapping, crossing) / ITERATIONS, measured_ms(bundle, settings)))
    medians = {case: [statistics.median(own) for own in zip(*pairs, strict=True)] for case, pairs in rounds.items()}
    rows = [(*case, f"{guess:.1f}", f"{ms:.1f}", f"{guess / ms - 1:+.0%}") for case, (guess, ms) in medians.items()]
    bench.table("For one picture", ("Cut", "Mbit/s", "Estimated, ms", "Measured", "Error"), rows)


def measure(bench: Bench) -> None:
    with LocalBroker() as local:
        compare(bench, str(local.address))
