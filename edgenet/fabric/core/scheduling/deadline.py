"""The `deadline` scheduler: picks the node that answers soonest, and lowers the thresholds as that node backs up."""

from collections.abc import Callable, Sequence

from edgenet.fabric.core.scheduling.choices import Choice, Step
from edgenet.fabric.core.scheduling.thresholds import ThresholdTable
from edgenet.fabric.topology.fleet import LEAST_DEADLINE_MS, Topology
from edgenet.model.tasks.task import is_confident

# As the wait grows from EASY_WAIT to HARD_WAIT of the deadline, the thresholds fall from highest to lowest.
EASY_WAIT, HARD_WAIT = 0.15, 0.6
EASY_FILL, HARD_FILL = 0.4, 0.9
# A wait counts for more when a request has less than this share of its deadline left.
USUALLY_LEFT = 0.8
# A lossy codec must save this share of the deadline to be worth its errors.
LOSS_PRICE = {"uint8": 0.002, "resized_jpeg": 0.01, "bottleneck": 0.02, "bottleneck_small": 0.06}


class DeadlineScheduler:
    def __init__(self, topology: Topology) -> None:
        self.table = ThresholdTable(topology)
        self._adapts = topology.policy.adapt == "threshold"
        # The deadline, or a default if there is no deadline.
        self.horizon_ms = topology.deadline_ms or LEAST_DEADLINE_MS

    def best(self, choices: Sequence[Choice]) -> Choice:
        """A node with a fuller queue counts as slower. This decides the choice when stage times are negligible."""
        if len(choices) == 1:
            return choices[0]
        return min(
            choices,
            key=lambda one: one.finish_ms + self.horizon_ms * (LOSS_PRICE.get(one.codec or "", 0.0) + 0.02 * one.fill),
        )

    def pressure(self, wait_ms: float, fill: float) -> float:
        """Returns 0 for a node with room to spare, rising to 1 for a node that is about to lose inputs."""
        by_time = (wait_ms / self.horizon_ms - EASY_WAIT) / (HARD_WAIT - EASY_WAIT)
        return min(1.0, max(0.0, by_time, (fill - EASY_FILL) / (HARD_FILL - EASY_FILL)))

    def thresholds(self, wait_ms: float, fill: float, floor: float) -> Sequence[float]:
        return self.table.at(max(floor, 1 - self.pressure(wait_ms, fill)) if self._adapts else 1.0)

    def choose(
        self, step: Step, choices: Sequence[Choice], floor: float, inputs_per_ms: Callable[[], float] = lambda: 0.0
    ) -> Choice | None:
        """`floor` is the lowest height in the table of thresholds that the request allows.

        `inputs_per_ms` gives the inputs that this node loses for each millisecond that it spends on something else.
        """
        best = self.best(choices)
        if step.confidence is None:
            return best
        exit = step.stage - 1
        if best.codec and self._adapts and is_confident(step.confidence, self.table.at(floor)[exit]):
            # Running the stage here would take even more of this node's time, so only a cheaper codec can help.
            rate = inputs_per_ms()
            paying = [one for one in choices if one.codec and self._pays(step.confidence, one.encode_ms * rate)]
            if not paying:
                return None
            best = self.best(paying)
        # At a peer, the request queues a second time, in what is left of its deadline.
        wait_ms = best.wait_ms * (
            max(1.0, USUALLY_LEFT * self.horizon_ms / max(1.0, step.remaining_ms)) if best.codec else 1.0
        )
        return None if is_confident(step.confidence, self.thresholds(wait_ms, best.fill, floor)[exit]) else best

    def _pays(self, confidence: float, inputs_lost: float) -> bool:
        """Whether the later stages gain more right answers than are lost on other inputs while this node encodes."""
        first, last = self.table.accuracies
        mended = (1 - confidence) * (last - first) / max(1e-6, 1 - first)
        return mended >= first * inputs_lost
