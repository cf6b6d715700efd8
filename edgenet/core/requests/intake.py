"""A source's door: takes an input, keeps it waiting, or turns it away with the reason."""

import math
from collections import deque
from collections.abc import Callable

from edgenet.core import events as ev
from edgenet.core.models import Models
from edgenet.core.requests.table import Requests
from edgenet.wire.results import Reason

MAX_WAITING = 256
# For the inputs that wait, and again for those of open requests.
MAX_HELD_BYTES = 256 << 20
LEAST_WORK_MS = 0.1


class Intake:
    def __init__(self, requests: Requests, models: Models, emit: Callable[[ev.Instruction], None]) -> None:
        self._requests, self._models, self._emit = requests, models, emit
        # The newest frame of each live stream. Streams take turns with each other, and with the inputs below.
        self.frames: dict[str, ev.InputArrived] = {}
        self._frame_is_next = True
        # Start-time fair queuing: the work that each stream has had, and where the last frame's began. So a quick
        # model's stream is not held to a slow one's pace, and a stream whose frame was skipped keeps its turn.
        self._served_ms: dict[str, float] = {}
        self._turn_ms = 0.0
        # Inputs with no schedule, until the queues have a place for them.
        self._waiting: deque[ev.InputArrived] = deque()
        self._waiting_bytes = 0
        self.is_closed = False

    @property
    def first(self) -> ev.InputArrived | None:
        if self.frames and (self._frame_is_next or not self._waiting):
            return self.frames[min(self.frames, key=self._start_ms)]
        return self._waiting[0] if self._waiting else None

    def _start_ms(self, stream: str) -> float:
        return max(self._turn_ms, self._served_ms.get(stream, 0.0))

    def admits(self, arrival: ev.InputArrived, obstacle: Reason | None, now_ms: float) -> bool:
        """True if it is to start now. Otherwise it waits here, has been skipped, or has had its result."""
        if self.is_closed and arrival.stream:  # A folder offers it again at the next start.
            self._emit(ev.Skip(arrival.ticket))
            return False
        if arrival.is_live and not arrival.fault:
            if older := self.frames.get(arrival.stream):
                self._emit(ev.Skip(older.ticket))
            self.frames[arrival.stream] = arrival
            return False
        fault: tuple[Reason, str | None] | None = (Reason.STOPPED, None) if self.is_closed else arrival.fault
        if fault is None and arrival.scheduled_ms is None:
            if len(self._waiting) < MAX_WAITING and self._waiting_bytes < MAX_HELD_BYTES:
                self._waiting.append(arrival)
                self._waiting_bytes += arrival.size
                return False
            obstacle = Reason.QUEUE_FULL
        if fault := fault or ((obstacle, None) if obstacle else None):
            self._requests.close(self._requests.open(arrival, self._models.of(arrival), now_ms), now_ms, *fault)
        return fault is None

    def take(self) -> ev.InputArrived:
        first = self.first
        assert first is not None, "nothing waits"
        self._frame_is_next = not first.is_live
        if first.is_live:
            self._turn_ms = self._start_ms(first.stream)
            self._served_ms[first.stream] = self._turn_ms + max(LEAST_WORK_MS, self._models.of(first).costs.work_ms[0])
            return self.frames.pop(first.stream)
        self._waiting_bytes -= first.size
        return self._waiting.popleft()

    def skip_frames(self, before_ms: float) -> None:
        for stream in [name for name, frame in self.frames.items() if (frame.scheduled_ms or 0) < before_ms]:
            self._emit(ev.Skip(self.frames.pop(stream).ticket))

    def stop(self, now_ms: float) -> None:
        self.is_closed = True
        self.skip_frames(math.inf)
        while self._waiting:
            self._requests.open(first := self.take(), self._models.of(first), now_ms)
        for request in self._requests:
            self._requests.close(request, now_ms, Reason.STOPPED)
