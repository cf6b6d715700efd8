"""The `deadline` scheduler: go where the answer comes soonest, and ask less of an exit as even that place backs up."""

from collections.abc import Sequence

from edgenet.core.choices import Choice, Step
from edgenet.core.ladder import Ladder
from edgenet.topology.fleet import Topology

# What stands in for the deadline if there is none.
DEFAULT_HORIZON_MS = 500.0
# The waits, as shares of the deadline, between which the thresholds go from the top of the ladder to its foot.
EASY_WAIT, HARD_WAIT = 0.15, 0.6
EASY_FILL, HARD_FILL = 0.4, 0.9
# A lossy codec must save this share of the deadline to be worth its errors.
LOSS_PRICE = {"uint8": 0.002, "bottleneck": 0.02}


class DeadlineScheduler:
    def __init__(self, topology: Topology) -> None:
        self.ladder = Ladder(topology)
        self._adapts = topology.policy.adapt == "threshold"
        self._horizon_ms = topology.deadline_ms or DEFAULT_HORIZON_MS
        # The lowest height that the request in hand allows.
        self.floor = 0.0

    def best(self, choices: Sequence[Choice]) -> Choice:
        """A node whose queue is filling counts as slower, which matters where stages are too quick to take time."""
        return min(
            choices,
            key=lambda one: one.finish_ms + self._horizon_ms * (LOSS_PRICE.get(one.codec or "", 0.0) + 0.02 * one.fill),
        )

    def pressure(self, wait_ms: float, fill: float) -> float:
        """0 for a node with room to spare, and 1 for one that is about to lose inputs."""
        by_time = (wait_ms / self._horizon_ms - EASY_WAIT) / (HARD_WAIT - EASY_WAIT)
        return min(1.0, max(0.0, by_time, (fill - EASY_FILL) / (HARD_FILL - EASY_FILL)))

    def thresholds(self, wait_ms: float, fill: float) -> Sequence[float]:
        return self.ladder.at(max(self.floor, 1 - self.pressure(wait_ms, fill)) if self._adapts else 1.0)

    def choose(self, step: Step, choices: Sequence[Choice]) -> Choice | None:
        best = self.best(choices)
        if step.confidence is not None and step.confidence > self.thresholds(best.wait_ms, best.fill)[step.stage - 1]:
            return None
        return best
