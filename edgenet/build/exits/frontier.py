"""Calibration: a temperature for each exit, and the thresholds that buy the most accuracy for their compute."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgenet.bundle.manifest import OperatingPoint

# The accuracy that a whole network's compute is worth. The search goes from favouring speed to favouring accuracy.
PRICES = tuple(np.geomspace(4, 0.002, 48))
MAX_GAP = 0.02
# The number of standard errors in a one-sided 95% confidence margin.
MARGIN_ERRORS = 1.645
# Video frames are judged in this many consecutive stretches. The margin is Student's t for 9 degrees of freedom.
STRETCHES, STRETCH_MARGIN_ERRORS = 10, 1.833
# The default thresholds may answer early at most this share of the pictures that the last exit refuses as unfamiliar.
MAX_UNFAMILIAR_EARLY = 0.15


@dataclass(frozen=True)
class Exit:
    """One exit's confidence and correctness for each picture in a set."""

    confidence: NDArray[np.float64]
    right: NDArray[np.bool_]

    @property
    def accuracy(self) -> float:
        return float(self.right.mean())

    @classmethod
    def of(
        cls,
        logits: NDArray[Any],
        truth: NDArray[np.int64],
        temperature: float,
        refused: NDArray[np.bool_] | bool = False,
    ) -> "Exit":
        """A picture that is `refused` as unfamiliar does not leave here. It is still scored by its best label."""
        spread = np.exp((logits - logits.max(axis=1, keepdims=True)) / temperature).sum(axis=1, dtype=np.float64)
        return cls(np.where(refused, 0.0, 1 / spread), logits.argmax(axis=1) == truth)

    @classmethod
    def joined(cls, parts: Sequence["Exit"]) -> "Exit":
        return cls(np.concatenate([part.confidence for part in parts]), np.concatenate([part.right for part in parts]))


def fit_temperature(logits: NDArray[Any], truth: NDArray[np.int64]) -> float:
    """Returns the temperature with the least cross-entropy.

    Label smoothing worth one picture keeps the temperature of a flawless exit from going to 0.
    """
    shifted = logits - logits.max(axis=1, keepdims=True)
    doubt = 1 / (len(truth) + 2)
    wanted = (1 - doubt) * shifted[np.arange(len(truth)), truth].mean() + doubt * shifted.mean()
    low, high = 0.05, 20.0
    for _ in range(16):  # The loss is convex in 1 / temperature, so its slope changes sign once.
        middle = math.sqrt(low * high)
        weights = np.exp(shifted / middle)
        expected = ((weights * shifted).sum(axis=1) / weights.sum(axis=1)).mean()
        low, high = (middle, high) if expected > wanted else (low, middle)
    return round(math.sqrt(low * high), 4)


def outcome(exits: Sequence[Exit], thresholds: Sequence[float]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """For each picture, the exit that answers, and whether it is right."""
    confident = [exit.confidence > threshold for exit, threshold in zip(exits, [*thresholds, -1.0], strict=True)]
    taken = np.argmax(confident, axis=0)
    return taken, np.array([exit.right for exit in exits])[taken, np.arange(len(taken))]


def point_at(exits: Sequence[Exit], costs: Sequence[float], thresholds: Sequence[float]) -> OperatingPoint:
    taken, right = outcome(exits, thresholds)
    accuracy, compute = (round(float(values.mean()), 5) for values in (right, np.array(costs)[taken]))
    return OperatingPoint(thresholds=tuple(thresholds), accuracy=accuracy, compute=compute)


def frontier(exits: Sequence[Exit], costs: Sequence[float], prices: Sequence[float] = PRICES) -> list[OperatingPoint]:
    """Returns the operating points from cheapest to most accurate. `costs` is the compute up to each exit's end."""
    orders = [np.argsort(-exit.confidence) for exit in exits[:-1]]
    thresholds = [0.0] * len(orders)
    points = [point_at(exits, costs, thresholds), point_at(exits, costs, [1.0] * len(orders))]
    # Each search starts from the last result and tunes one exit at a time. Sweep both ways to escape local optima.
    for price in (*prices, *reversed(prices)):
        worth = [exit.right - price * cost for exit, cost in zip(exits, costs, strict=True)]
        for _ in range(2):
            onward = worth[-1]
            for index in reversed(range(len(orders))):
                confidence, order = exits[index].confidence, orders[index]
                arrives = np.ones(len(order), bool)
                for earlier in range(index):
                    arrives &= exits[earlier].confidence <= thresholds[earlier]
                order = order[arrives[order]] if arrives.any() else order
                thresholds[index] = _best_cut(confidence[order], (worth[index] - onward)[order])
                onward = np.where(confidence > thresholds[index], worth[index], onward)
        points.append(point_at(exits, costs, thresholds))
    corners = undominated(points)
    for one, other in pairwise(corners):  # Prices find only the convex hull's corners, so fill the gaps.
        between = np.linspace(one.thresholds, other.thresholds, 2 + int((other.compute - one.compute) / MAX_GAP))
        corners = [*corners, *(point_at(exits, costs, row.round(6).tolist()) for row in between[1:-1])]
    return undominated(corners)


def undominated(points: Sequence[OperatingPoint]) -> list[OperatingPoint]:
    best: list[OperatingPoint] = []
    for point in sorted(points, key=lambda point: (point.compute, -point.accuracy)):
        if not best or point.accuracy > best[-1].accuracy:
            best.append(point)
    return best


def _best_cut(falling: NDArray[np.float64], gain: NDArray[np.float64]) -> float:
    """Returns the threshold that maximises the total gain of the pictures that leave."""
    leaving = int(np.concatenate([[0.0], np.cumsum(gain)]).argmax())
    if leaving in (0, len(falling)):
        return 1.0 if leaving == 0 else 0.0
    return round(float(falling[leaving - 1] + falling[leaving]) / 2, 6)


def footage_margin(lost: NDArray[Any], counts: NDArray[Any]) -> float:
    """Returns how much more than `lost.sum() / counts.sum()` other footage may lose. Entries are per frame.

    Adjacent frames go wrong together, so the margin comes from how much whole stretches differ. One extra mistake is
    assumed, so that nearly empty footage gets a wide margin.
    """
    total = max(1.0, float(counts.sum()))
    excess = np.array([part.sum() for part in np.array_split(lost - counts * lost.sum() / total, STRETCHES)])
    return STRETCH_MARGIN_ERRORS * math.sqrt(1 + STRETCHES * excess.var(ddof=1)) / total


def default_point(
    exits: Sequence[Exit],
    costs: Sequence[float],
    points: Sequence[OperatingPoint],
    max_loss: float,
    is_footage: bool = False,
) -> OperatingPoint:
    """Returns the cheapest point that loses at most `max_loss` against the last exit, allowing for sampling error."""
    last, refused = exits[-1].right, exits[-1].confidence == 0
    if refused.any():  # Try higher thresholds too. They gain no accuracy, but answer fewer unfamiliar pictures early.
        rising = np.linspace(points[-1].thresholds, np.ones(len(exits) - 1), 20).round(6).tolist()
        points = [*points, *(point_at(exits, costs, row) for row in rising)]
    for point in points:
        taken, right = outcome(exits, point.thresholds)
        if np.count_nonzero(taken[refused] < len(exits) - 1) > MAX_UNFAMILIAR_EARLY * np.count_nonzero(refused):
            continue
        margin = MARGIN_ERRORS * math.sqrt(1 + np.count_nonzero(right != last)) / len(last)
        if is_footage:
            margin = max(margin, footage_margin(last.astype(float) - right, np.ones(len(last))))
        if last.mean() - right.mean() + margin <= max_loss:
            return point
    return point_at(exits, costs, [1.0] * (len(exits) - 1))
