"""The ant colony of Li et al. (2023), which looks for the path whose links have the least sum of 1 / bandwidth."""

import itertools
import random
from collections import defaultdict

from edgenet.research.plan.routes import Routes

# The paper's weights for pheromone and for bandwidth. The paper gives no values for the other constants.
ALPHA, BETA = 5, 3
ANTS, ROUNDS = 30, 40
EVAPORATION = 0.1


def overhead(routes: Routes, path: list[int]) -> float:
    return sum(routes.ms_per_byte[link] for link in itertools.pairwise(path))


def neighbours_in(routes: Routes) -> dict[int, list[int]]:
    neighbours = defaultdict(list)
    for tail, head in routes.ms_per_byte:
        neighbours[tail].append(head)
    return neighbours


def colony_path(routes: Routes, start: int, end: int, chance: random.Random) -> list[int]:
    """Returns the best path that the ants find. `start` and `end` must be connected."""
    neighbours, least = neighbours_in(routes), min(routes.ms_per_byte.values())
    appeal = {link: (least / ms) ** BETA for link, ms in routes.ms_per_byte.items()}
    pheromone = dict.fromkeys(appeal, 1.0)
    best: list[int] = []
    for _ in range(ROUNDS):
        weights = {link: pheromone[link] ** ALPHA * appeal[link] for link in appeal}
        paths = [wander(neighbours, weights, start, end, chance) for _ in range(ANTS)]
        best = min(filter(None, [best, *paths]), key=lambda path: overhead(routes, path))
        pheromone = {link: (1 - EVAPORATION) * amount for link, amount in pheromone.items()}
        for path in paths:
            laid = overhead(routes, best) / overhead(routes, path) / ANTS
            for link in itertools.pairwise(path):
                pheromone[link] += laid
    return best


def wander(
    neighbours: dict[int, list[int]], weights: dict[tuple[int, int], float], start: int, end: int, chance: random.Random
) -> list[int]:
    """Returns one ant's path. The ant visits no node twice, and backs out of a dead end."""
    path, visited = [start], {start}
    while path[-1] != end:
        if ahead := [node for node in neighbours[path[-1]] if node not in visited]:
            path += chance.choices(ahead, [weights[path[-1], node] for node in ahead])
            visited.add(path[-1])
        else:
            path.pop()
    return path
