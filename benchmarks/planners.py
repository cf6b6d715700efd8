"""The planners side by side, in the cost model alone."""

import itertools
import random
import statistics
import tempfile
import time
from pathlib import Path

import networkx as nx
import numpy as np
from harness import Bench, json_of
from msgspec.structs import replace

from edgenet.model.engine.operators import operator_ms
from edgenet.research.plan.costs import Costs
from edgenet.research.plan.profile import Block, Link, Profile, write_profile
from edgenet.research.plan.profiling.calibration_layers import specimen_of
from edgenet.research.plan.profiling.layers import Layer, LayerKind
from edgenet.research.plan.search import ants, genetic
from edgenet.research.plan.search.exact import exact
from edgenet.research.plan.search.neurosurgeon import rank

SEEDS = range(10)
# Each tier's time over that of one core here.
TIERS = {"device": 20, "gateway": 6, "edge": 2, "cloud": 0.25}


def made_up(chance: random.Random, blocks: int, graph: "nx.Graph[int]") -> Profile:
    """Nodes get quicker towards the last, and activations shrink by fits and starts."""
    speeds = [20 * 0.02 ** (node / (len(graph) - 1)) * chance.uniform(0.7, 1.4) for node in range(len(graph))]
    work = [chance.uniform(0.2, 2) * 100 / blocks for _ in range(blocks)]
    sizes = [6e5 * 0.01 ** (block / blocks) * chance.lognormvariate(0, 0.8) for block in range(blocks - 1)]
    return Profile(
        format=1,
        source="n0",
        input_bytes=6e5,
        blocks=[
            Block(
                name=f"b{at}",
                output_bytes=round(size),
                ms={f"n{n}": round(ms * one, 4) for n, one in enumerate(speeds)},
            )
            for at, (ms, size) in enumerate(zip(work, [*sizes, 100], strict=True))
        ],
        links=[Link(a=f"n{a}", b=f"n{b}", mbit=10 ** chance.uniform(0.5, 2), delay_ms=1) for a, b in graph.edges],
    )


def speed(bench: Bench) -> None:
    shapes = {"A chain": nx.path_graph(100), "300 links": nx.connected_watts_strogatz_graph(100, 6, 0.3, seed=0)}
    rows = []
    for name, graph in (shapes | {"All 4,950 links": nx.complete_graph(100)}).items():
        profile, started = made_up(random.Random(0), 1000, graph), time.perf_counter()
        exact(Costs(profile), "latency")
        search_s = time.perf_counter() - started
        with tempfile.TemporaryDirectory() as folder:
            write_profile(profile, path := Path(folder, "profile.json"))
            started = time.perf_counter()
            json_of("plan", path)
        rows.append((name, f"{search_s:.2f}", f"{time.perf_counter() - started:.2f}"))
    bench.table("1,000 blocks on 100 nodes, seconds", ("Network", "`exact`", "The whole command"), rows)


def cuts(bench: Bench) -> None:
    rows = []
    for blocks in (20, 100, 1000):
        ratios = []
        for seed in SEEDS:
            costs, path = Costs(made_up(random.Random(seed), blocks, nx.path_graph(6))), list(range(6))
            ways = ((True, True), (True, False), (False, False))
            found = [genetic.evolve(costs, path, "latency", seed, *way) for way in ways]
            found.append(costs.split(rank(costs, 5, "latency")[0].cut, 5))
            found.append(genetic.along(path, [blocks * tier // 6 for tier in range(1, 6)], blocks))
            ratios.append([costs.latency_ms(one) / costs.latency_ms(exact(costs, "latency")[0]) for one in found])
        rows.append((blocks, *(f"{statistics.mean(own):.3f} ({max(own):.2f})" for own in zip(*ratios, strict=True))))
    header = ("Blocks", "`oega`", "Elitist", "Plain", "Two-way", "Even")
    bench.table("Latency over `exact`'s on six tiers: mean (worst)", header, rows)


def paths(bench: Bench) -> None:
    rows = []
    for count in (10, 30, 100):
        ratios = []
        for seed in SEEDS:
            chance, graph, end = (
                random.Random(seed),
                nx.connected_watts_strogatz_graph(count, 4, 0.2, seed=seed),
                count // 2,
            )
            costs = Costs(made_up(chance, 20, graph))
            routes, near = costs.routes, ants.neighbours_in(costs.routes)
            # Weights so far apart that the widest link is all but certain to be taken.
            widest = {link: 2.0 ** -min(1000, 4e5 * ms) for link, ms in routes.ms_per_byte.items()}
            found = [ants.colony_path(routes, 0, end, chance), ants.wander(near, widest, 0, end, chance)]
            found += [nx.shortest_path(graph, 0, end), ants.wander(near, dict.fromkeys(widest, 1.0), 0, end, chance)]
            least = nx.dijkstra_path_length(graph, 0, end, lambda a, b, _, own=routes.ms_per_byte: own[a, b])
            whole = genetic.oega(costs, costs.quickest_server(), "latency", seed)[0]
            both = costs.latency_ms(whole) / costs.latency_ms(exact(costs, "latency")[0])
            ratios.append([*(ants.overhead(routes, path) / least for path in found), both])
        rows.append((count, *(f"{statistics.mean(own):.2f}" for own in zip(*ratios, strict=True))))
    header = ("Nodes", "Ants", "Greedy", "Fewest hops", "Random", "`oega`'s latency over `exact`'s")
    bench.table("A path's sum of 1 / bandwidth, over the least", header, rows)


def network(side: int, channels: int, recipe: str) -> tuple[int, list[Layer]]:
    """`64x3s2` is a convolution, `p3` a pooling, and a bare number a full layer. With its input's bytes, as uint8."""
    layers, size = [], side * side * channels
    for word in recipe.split():
        if word.isdigit():
            layers.append(Layer(LayerKind.PRODUCT, channels * side * side, int(word), 1))
        elif word[0] == "p":
            layers.append(Layer(LayerKind.MAX_POOL, channels, channels, side - side % 2, int(word[1:]), 2))
        else:
            width, kernel, *stride = map(int, word.replace("s", "x").split("x"))
            layers.append(Layer(LayerKind.CONVOLUTION, channels, width, side, kernel, *stride))
        side, channels = round(layers[-1].places ** 0.5), layers[-1].channels_out
    return size, layers


NETWORKS = {
    "LeNet-5": network(32, 1, "6x5 p2 16x5 p2 120 84 10"),
    "AlexNet": network(220, 3, "96x11s4 p3 256x5 p3 384x3 384x3 256x3 p3 4096 4096 1000"),
    "VGG-16": network(
        224, 3, f"{'64x3 ' * 2}p2 {'128x3 ' * 2}p2 {'256x3 ' * 3}p2 {('512x3 ' * 3 + 'p2 ') * 2}4096 4096 1000"
    ),
}


def tiers(bench: Bench) -> None:
    """A batch takes one latency, and then the time of the busiest node or link for each further request."""
    rows = []
    for name, (size, layers) in NETWORKS.items():
        blocks = []
        for number, layer in enumerate(layers):
            specimen = specimen_of(layer)
            ms = sum(operator_ms(specimen.model, {"x": np.ones(specimen.shape, np.float32)}, 1, 9).values())
            given = 4 * layer.channels_out * layer.places if number < len(layers) - 1 else 8
            blocks.append(Block(name=str(number), output_bytes=given, ms={tier: ms * by for tier, by in TIERS.items()}))
        for rate in (0.1, 1, 5):
            links = [Link(a=a, b=b, mbit=8 * rate) for a, b in itertools.pairwise(TIERS)]
            profile = Profile(format=1, source="device", input_bytes=size, blocks=blocks, links=links)
            cells = []
            for used in (["device"], ["cloud"], ["device", "cloud"], list(TIERS)):
                costs = Costs(
                    replace(profile, blocks=[replace(one, ms={n: one.ms[n] for n in used}) for one in blocks])
                )
                plans = [exact(costs, objective)[0] for objective in ("latency", "throughput")]
                batch_ms = min(costs.latency_ms(one) + 99 * costs.score(one, "throughput") for one in plans)
                cells.append(f"{costs.latency_ms(plans[0]):,.1f} / {batch_ms / 100:,.1f}")
            rows.append((name, rate, *cells))
    header = ("Network", "MB/s", "Device", "Cloud", "Two tiers", "Four tiers")
    bench.table("Milliseconds for a request, alone / in a batch of 100", header, rows)


def measure(bench: Bench) -> None:
    for part in (speed, cuts, paths, tiers):
        part(bench)
