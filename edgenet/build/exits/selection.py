"""Which of the candidate exits to keep, from their measured accuracy and cost."""

from collections.abc import Sequence
from itertools import combinations, pairwise

import numpy as np

from edgenet.build.exits.frontier import PRICES, Exit, frontier, outcome

# The accuracy that a fleet gives up under rising load. Together, these losses weigh as much as the default loss.
LOSSES = (0.03, 0.08, 0.15)
# The assumed fleet size. Unless inputs are shared, the source runs every first stage, which caps the fleet's speed.
BOARDS = 3
# An exit must answer this share of the pictures under the heaviest load to raise that cap.
MIN_SHARE = 0.1
# One more exit must save MIN_SAVING of the whole network's compute. More stages must add MIN_GAIN in accuracy.
MIN_SAVING = 0.002
MIN_GAIN = 0.002


def last_useful(exits: Sequence[Exit]) -> int:
    """Returns the first exit that is about as accurate as the best one. Later stages add nothing."""
    best = max(exit.accuracy for exit in exits)
    return next(index for index, exit in enumerate(exits) if exit.accuracy >= best - MIN_GAIN)


def place(
    exits: Sequence[Exit], depths: Sequence[float], heads: Sequence[float], most: int, last: int, max_loss: float
) -> list[int]:
    """Returns at most `most` early exits, each more accurate than the one before, and then `last`.

    `depths` is the backbone's time up to each candidate, and `heads` is the time of each candidate's head. The cost is
    the mean of two cases: a single board, and a fleet whose inputs stay on their source.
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
