"""A source's door: takes an input, keeps it waiting, or turns it away with the reason."""

from collections import deque

from edgenet.core import events as ev
from edgenet.core.requests import Requests
from edgenet.wire.results import Reason

MAX_WAITING = 256
# For the files of inputs that wait, and again for those of open requests.
MAX_HELD_BYTES = 256 << 20


class Intake:
    def __init__(self, requests: Requests) -> None:
        self._requests = requests
        # Inputs with no schedule, until the queues have a place for them.
        self._waiting: deque[ev.InputArrived] = deque()
        self._waiting_bytes = 0
        self.is_closed = False

    @property
    def first(self) -> ev.InputArrived | None:
        return self._waiting[0] if self._waiting else None

    def admits(self, arrival: ev.InputArrived, obstacle: Reason | None, now_ms: float) -> bool:
        """True if it is to start now. Otherwise it waits here, or has had its result."""
        fault: tuple[Reason, str | None] | None = (Reason.STOPPED, None) if self.is_closed else arrival.fault
        if fault is None and arrival.scheduled_ms is None:
            if len(self._waiting) < MAX_WAITING and self._waiting_bytes < MAX_HELD_BYTES:
                self._waiting.append(arrival)
                self._waiting_bytes += arrival.size
                return False
            obstacle = Reason.QUEUE_FULL
        if fault := fault or ((obstacle, None) if obstacle else None):
            self._requests.close(self._requests.open(arrival, now_ms), now_ms, *fault)
        return fault is None

    def take(self) -> ev.InputArrived:
        self._waiting_bytes -= self._waiting[0].size
        return self._waiting.popleft()

    def stop(self, now_ms: float) -> None:
        self.is_closed = True
        while self._waiting:
            self._requests.open(self.take(), now_ms)
        for request in self._requests:
            self._requests.close(request, now_ms, Reason.STOPPED)
