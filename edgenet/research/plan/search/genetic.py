"""The ordered elitist genetic algorithm of Li et al. (2023): where to cut a model along a path of tiers.

A chromosome holds one cut between each two tiers, in any order. Equal cuts skip a tier.
"""

import functools
import math
import random
from collections.abc import Sequence

import numpy as np

from edgenet.errors import InputError
from edgenet.research.plan.costs import Costs, Objective, Placement
from edgenet.research.plan.routes import Floats
from edgenet.research.plan.search.ants import colony_path

POPULATION, GENERATIONS = 100, 200
CROSSING, MUTATION = 0.8, 0.1
# The paper's alpha: the share of the fitness that comes from delay, and not from order.
DELAY_WEIGHT = 0.8


def oega(costs: Costs, server: int, objective: Objective, seed: int) -> tuple[Placement, list[int]]:
    """Returns the placement, and the path that the ant colony chose."""
    path = colony_path(costs.routes, costs.source, server, random.Random(seed))
    placement = evolve(costs, path, objective, seed)
    if math.isinf(costs.score(placement, objective)):
        way = ", ".join(costs.names[node] for node in path)
        raise InputError(f"No cuts were found along {way} that keep the constraints. Try --method exact.")
    return placement, path


def along(tiers: Sequence[int], cuts: Sequence[int], blocks: int) -> Placement:
    placement: list[int] = np.repeat(tiers, np.diff([0, *sorted(cuts), blocks])).tolist()
    return placement


def evolve(
    costs: Costs, path: Sequence[int], objective: Objective, seed: int, elitist: bool = True, ordered: bool = True
) -> Placement:
    """Returns the last generation's best. Without `ordered` this is the paper's EGA; without both flags, its SGA."""
    hosts, blocks = set(costs.hosts), len(costs.sizes)
    tiers, rng = [node for node in path if node in hosts], np.random.default_rng(seed)

    @functools.cache
    def delay_of(cuts: tuple[int, ...]) -> float:
        return costs.score(along(tiers, cuts, blocks), objective)

    population = rng.integers(0, blocks + 1, (POPULATION, len(tiers) - 1))
    elite, elite_ms = population[0], math.inf
    for _ in range(GENERATIONS):
        delays = np.array([delay_of(tuple(cuts)) for cuts in np.sort(population).tolist()])
        if elitist and elite_ms < delays.min():
            place = rng.integers(POPULATION)
            population[place], delays[place] = elite, elite_ms
        elite, elite_ms = population[delays.argmin()].copy(), delays.min()
        # Divide the delays by the best delay, because the sigmoid is flat at realistic times in milliseconds.
        fitness = _sigma(delays / max(elite_ms, 1e-9)) if elite_ms < math.inf else np.ones(POPULATION)
        if ordered:
            inversions = np.triu(population[:, :, None] > population[:, None, :]).sum(axis=(1, 2))
            fitness = DELAY_WEIGHT * fitness + (1 - DELAY_WEIGHT) * _sigma(inversions)
        mothers, fathers = population[rng.choice(POPULATION, (2, POPULATION), p=fitness / fitness.sum())]
        points = np.where(rng.random(POPULATION) < CROSSING, rng.integers(0, len(tiers), POPULATION), 0)
        population = np.where(np.arange(len(tiers) - 1) < points[:, None], fathers, mothers)
        population = np.where(
            rng.random(population.shape) < MUTATION, rng.integers(0, blocks + 1, population.shape), population
        )
    return along(tiers, elite.tolist(), blocks)


def _sigma(values: Floats) -> Floats:
    return np.asarray(2 / (1 + np.exp(np.minimum(values, 100))))
