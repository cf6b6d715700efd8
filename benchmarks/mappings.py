"""Estimates from one trace against real runs, over mappings drawn by chance."""

import random
import statistics

import numpy as np
from harness import HERE, Bench

from edgenet.research.dataflow.analysis import Checked
from edgenet.research.dataflow.files import read_graph
from edgenet.research.dataflow.graph import Contents
from edgenet.research.dataflow.schema import ActorMapping
from edgenet.research.plan.graphs.estimate import estimate_ms
from edgenet.research.plan.graphs.explore import Exploration, measured_ms, switch_ms
from edgenet.research.plan.graphs.weights import Weights, weigh

GRAPHS = {"adaptive_cnn": "actors.camera.args.batches=100", "predistortion": "actors.signal.args.blocks=100"}
MAPPINGS, ITERATIONS, ROUNDS = 12, 30, 3


def drawn(weights: Weights, chance: random.Random) -> dict[str, ActorMapping]:
    wiring, threads, buffer, mapping = weights.trace.wiring, "abc"[: chance.randint(1, 3)], chance.choice((None, 8)), {}
    for name, units in weights.units.items():
        unit, thread = chance.choice(list(units)), chance.choice([*threads, None])
        can_overlap = thread is None and wiring.graph.actors[name].stateless and wiring.inputs[name]
        mapping[name] = ActorMapping(
            group=thread,
            parallel=chance.randint(1, 2) if can_overlap else 1,
            batch=chance.choice((1, 1, 4)) if units[unit].batches else 1,
            buffer_firings=buffer,
            providers=[unit.provider] if unit else [],
            threads=unit and unit.threads,
        )
    return mapping


def one_round(graph: Contents) -> tuple[list[float], list[float]]:
    """Each round has its own trace, since this machine's speed drifts by more than the error."""
    weights = weigh(graph, ITERATIONS)
    switch, mappings = switch_ms(weights), [drawn(weights, random.Random(seed)) for seed in range(MAPPINGS)]
    return [estimate_ms(weights, switch, one) for one in mappings], [measured_ms(weights, one) for one in mappings]


def measure(bench: Bench) -> None:
    rows = []
    for name, setting in GRAPHS.items():
        path = str(HERE.parent / "examples" / "dataflow" / f"{name}.toml")
        graph = Checked(read_graph(path, [setting])).contents
        rounds = [one_round(graph) for _ in range(ROUNDS)]
        estimates, times = np.min(rounds, axis=0)
        errors = estimates / times - 1
        outcome = Exploration(path, [setting], ITERATIONS, None).outcome
        sizes = (f"{pick(map(abs, errors)):.1%}" for pick in (statistics.median, max))
        gain = f"{outcome.given.measured_ms:.0f} to {outcome.chosen.measured_ms:.0f} ms"
        rows.append((f"`{name}`", f"{min(times):.0f} to {max(times):.0f} ms", *sizes, gain))
    header = ("Graph", "Measured", "Median error", "Worst", "From the default to the chosen")
    bench.table(f"{MAPPINGS} mappings of {ITERATIONS} iterations", header, rows)
