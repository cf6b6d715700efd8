"""The order of a node's own work under a deadline: origins take turns, and each origin's most urgent job goes first."""

from collections.abc import Callable, Iterable

from edgenet.fabric.core.execution.queues import Job


class Turns:
    def __init__(self, cost_ms: Callable[[Job], float]) -> None:
        self._cost_ms = cost_ms
        self._served_ms: dict[str, float] = {}

    def next_of(self, jobs: Iterable[Job]) -> Job | None:
        """Picks the origin that has had the least of this node's time, and returns that origin's most urgent job."""
        first: dict[str, Job] = {}
        for job in jobs:
            if job.token.origin not in first or job.due_ms < first[job.token.origin].due_ms:
                first[job.token.origin] = job
        if len(first) <= 1:
            self._served_ms.clear()
            return first.popitem()[1] if first else None
        # A source that was idle gets no extra turns when it returns.
        least_ms = min((self._served_ms[origin] for origin in first if origin in self._served_ms), default=0.0)
        self._served_ms = {origin: self._served_ms.get(origin, least_ms) for origin in first}
        job = min(first.values(), key=lambda job: (self._served_ms[job.token.origin], job.due_ms))
        self._served_ms[job.token.origin] += self._cost_ms(job)
        return job
