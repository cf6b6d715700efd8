"""The thesis's algorithms 2, 3, 6 and 7: the threshold or the input interval follows the length of the queues."""

import math
from collections.abc import Callable

from edgenet.fabric.topology.fleet import Topology

# The thesis sets no ceiling. Without one, a long stall would leave an interval that takes as long to undo.
MAX_INTERVAL_MS = 60_000.0


class Adaptation:
    def __init__(self, topology: Topology, rule: Callable[[float, int], float] | None = None) -> None:
        """A `rule` replaces the thesis's. It maps the threshold or interval and the queue length to a new value."""
        policy, self._rule = topology.policy, rule
        self._rules = policy.queue
        self._min_interval_ms = policy.interval_min_ms
        self._ceilings = topology.thresholds
        self._low, self._high = topology.threshold_min, topology.threshold_max
        # The deadline dispatcher lowers thresholds by itself, request by request.
        adapt = "none" if topology.schedules_by_time and policy.adapt == "threshold" else policy.adapt
        start = policy.threshold_start if adapt == "threshold" else None
        self.threshold = self._high if start is None else start
        self.interval_ms = policy.interval_start_ms if policy.adapt == "interval" else None
        self.due_ms, self._awaits_work = math.inf, adapt != "none"
        self.next_input_ms = -math.inf

    def work_came(self, now_ms: float) -> None:
        """Starts the loop at the first work. Otherwise an idle wait for inputs would change the starting values."""
        if self._awaits_work:
            self.due_ms, self._awaits_work = now_ms + self._rules.s2_ms, False

    def threshold_of(self, exit: int) -> float:
        return min(self.threshold, self._ceilings[exit])

    def step(self, queued: int, now_ms: float) -> None:
        """One pass of the loop. `queued` is the sum of both queues, which for a node alone is its input queue."""
        rules = self._rules
        if self._rule:
            changed = self._follow(self._rule, queued)
        elif queued < rules.t_queue1:
            changed = self._raise_load(rules.a)
        elif queued < rules.t_queue2:
            changed = self._raise_load(rules.b)
        elif changed := queued >= rules.t_queue3:  # "At least": a queue capped at 60 is never longer than 60.
            self._shed_load(rules.c)
        self.due_ms = now_ms + rules.s2_ms + (rules.s1_ms if changed else 0)

    def _follow(self, rule: Callable[[float, int], float], queued: int) -> bool:
        before = self.threshold, self.interval_ms
        if self.interval_ms is None:
            self.threshold = min(self._high, max(self._low, rule(self.threshold, queued)))
        else:
            self.interval_ms = min(MAX_INTERVAL_MS, max(self._min_interval_ms, rule(self.interval_ms, queued)))
        return before != (self.threshold, self.interval_ms)

    def _raise_load(self, share: float) -> bool:
        if self.interval_ms is None:
            self.threshold = min(self._high, self.threshold + share * self.threshold)
        elif self.interval_ms > self._min_interval_ms:
            self.interval_ms = max(self._min_interval_ms, self.interval_ms - share * self.interval_ms)
        else:
            return False
        return True

    def _shed_load(self, share: float) -> None:
        if self.interval_ms is None:
            self.threshold = max(self._low, self.threshold - share * self.threshold)
        else:
            self.interval_ms = min(MAX_INTERVAL_MS, self.interval_ms + share * self.interval_ms)

    def input_taken(self, now_ms: float) -> None:
        self.work_came(now_ms)
        if self.interval_ms is not None:
            # An input that is less than an interval late keeps the schedule. Otherwise late timers would lower the
            # rate.
            on_beat = now_ms - self.next_input_ms < self.interval_ms
            self.next_input_ms = (self.next_input_ms if on_beat else now_ms) + self.interval_ms
