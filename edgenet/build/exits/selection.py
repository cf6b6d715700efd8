"""Which of the candidate exits to keep, from their measured accuracy and cost."""

from collections.abc import Sequence
from itertools import combinations, pairwise

import numpy as np

from edgenet.build.exits.frontier import PRICES, Exit, frontier, outcome

# What a fleet under more and more load gives up. Together these count as much as the default's loss.
LOSSES = (0.03, 0.08, 0.15)
# Unless inputs are shared, the source runs every picture's first stage, which caps a fleet of so many boards.
BOARDS = 3
# An exit that answers less than this share of the pictures, even under the heaviest load, does not lift that cap.
MIN_SHARE = 0.1
# What one more exit must save, as a share of the whole network's compute, and what more stages must add in accuracy.
MIN_SAVING = 0.002
MIN_GAIN = 0.002


def last_useful(exits: Sequence[Exit]) -> int:
    """The stages after it buy nothing."""
    best = max(exit.accuracy for exit in exits)
    return next(index for index, exit in enumerate(exits) if exit.accuracy >= best - MIN_GAIN)


def place(
    exits: Sequence[Exit], depths: Sequence[float], heads: Sequence[float], most: int, last: int, max_loss: float
) -> list[int]:
    """At most `most` early exits, each more accurate than the one before, and then `last`.

    `depths` is the backbone's time up to each candidate, and `heads` is that of its own head. One board, and a fleet
    whose inputs stay on their source, count alike.
    """

    def compute_needed(early: tuple[int, ...]) -> float:
        chosen = [*early, last]
        costs = np.array([depths[index] for index in chosen]) + np.cumsum([heads[index] for index in chosen])
        points = frontier([exits[index] for index in chosen], costs.tolist(), PRICES[::2])
        accuracy, compute = [point.accuracy for point in points], [point.compute for point in points]
        needed = np.interp([exits[last].accuracy - loss for loss in (max_loss, *LOSSES)], accuracy, compute)
        hurried = next((point for point in points if point.accuracy >= exits[last].accuracy - LOSSES[-1]), points[-1])
        taken, _ = outcome([exits[index] for index in chosen], hurried.thresholds)
        needed = (needed + np.maximum(needed, BOARDS * np.quantile(costs[taken], MIN_SHARE))) / 2
        return float(needed[0] + needed[1:].mean()) / 2 + MIN_SAVING * len(early)

    choices = [
        early
        for count in range(most + 1)
        for early in combinations(range(last), count)
        if all(exits[before].accuracy < exits[after].accuracy for before, after in pairwise(early))
    ]
    return [*min(choices, key=compute_needed), last]
