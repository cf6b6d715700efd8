"""The thresholds that a node steps down through as its backlog grows, from the model's frontier."""

import bisect
from collections.abc import Sequence

from edgenet.fabric.topology.fleet import Topology

# If the model has no frontier, each row has one threshold for all exits, and the rows are evenly spaced.
PLAIN_ROWS = 20
PLAIN_LOWEST = 0.3
# A cautious guess: with these accuracies, the later stages correct only a third of the first exit's mistakes.
PLAIN_ACCURACIES = (0.85, 0.9)
# A smaller gain in accuracy is not worth even idle time.
MIN_GAIN = 0.0003


class ThresholdTable:
    """Height 1 gives the topology's thresholds, and height 0 the cheapest thresholds. Height is linear in compute."""

    def __init__(self, topology: Topology) -> None:
        top, floor = topology.thresholds, topology.policy.threshold_min or 0.0
        points = [(point.compute, point.thresholds) for point in topology.frontier]
        if not points:
            low = min(max(PLAIN_LOWEST, floor), topology.threshold_max)
            levels = (low + (topology.threshold_max - low) * row / PLAIN_ROWS for row in range(PLAIN_ROWS + 1))
            points = [(level, (level,) * len(top)) for level in levels]
        rows: dict[float, tuple[float, ...]] = {}
        for compute, thresholds in points:
            rows[compute] = tuple(min(high, max(floor, one)) for one, high in zip(thresholds, top, strict=True))
            if rows[compute] == top:
                break
        else:
            rows[points[-1][0] + 0.01] = top
        least, span = min(rows), max(rows) - min(rows)
        self.heights = [(compute - least) / span if span else 1.0 for compute in rows]
        self.rows = list(rows.values())
        # The accuracy of the first exit alone, and the model's best accuracy.
        frontier = topology.frontier
        self.accuracies = (frontier[0].accuracy, frontier[-1].accuracy) if frontier else PLAIN_ACCURACIES
        # The thresholds for an idle node. They are not raised if the user has fixed the thresholds or the placement.
        self.idle: Sequence[float] = top
        policy = topology.policy
        if frontier and policy.threshold is None and policy.adapt == "threshold" and not policy.placement:
            best = next(point for point in frontier if point.accuracy >= frontier[-1].accuracy - MIN_GAIN)
            self.idle = tuple(map(max, best.thresholds, top))

    def at(self, height: float) -> Sequence[float]:
        return self.rows[max(0, bisect.bisect_right(self.heights, height + 1e-9) - 1)]
