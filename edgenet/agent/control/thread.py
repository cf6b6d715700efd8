"""Runs control's blocking jobs one after the other, on a thread that exists only while there are jobs."""

from collections.abc import Callable
from functools import partial

from edgenet.agent.threads import SerialThread
from edgenet.clock import now_ms
from edgenet.io_loop import OnError, Timers

SPAWN_RETRY_MS = 1000.0
# How long a stopping node waits for the current job, which may be loading a model or be stuck on a disk.
LAST_JOB_S = 1.0


class ControlThread:
    def __init__(self, on_error: OnError, timer: Timers) -> None:
        self._thread, self.timer, self.is_stopped = SerialThread("control", on_error), timer, False

    def run_soon(self, job: Callable[[], None]) -> None:
        """Never blocks. A job that is already waiting is not added again, which bounds the queue."""
        try:
            if not self.is_stopped:
                self._thread.put(job, is_once=True)
        except RuntimeError:  # The system has no thread to spare just now.
            self.timer.add(now_ms() + SPAWN_RETRY_MS, partial(self.run_soon, job), key="control thread")

    def run_at(self, at_ms: float, job: Callable[[], None]) -> None:
        """Runs the job at that time. Replaces any earlier timer for the same job."""
        self.timer.add(at_ms, partial(self.run_soon, job), key=repr(job))

    def stop(self) -> None:
        self.is_stopped = True
        self._thread.cancel()
        self._thread.wait(LAST_JOB_S)
