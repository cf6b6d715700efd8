"""Runs control's blocking jobs one after the other, on a thread that exists only while there are jobs."""

import threading
from collections.abc import Callable
from functools import partial

from edgenet.agent.threads import Threads
from edgenet.clock import now_ms
from edgenet.io_loop import Timers

SPAWN_RETRY_MS = 1000.0
# A stopping node waits no longer for a job, which may be loading a model or be stuck on a disk.
LAST_JOB_S = 1.0


class ControlThread:
    def __init__(self, threads: Threads, timer: Timers) -> None:
        self._threads, self.timer, self._lock = threads, timer, threading.Lock()
        self._jobs: list[Callable[[], None]] = []
        self._thread: threading.Thread | None = None
        self.is_stopped = False

    def run_soon(self, job: Callable[[], None]) -> None:
        """Never blocks. A job that is already waiting is not added again, which bounds the queue."""
        with self._lock:
            if job not in self._jobs:
                self._jobs.append(job)
            try:
                if not (self._thread or self.is_stopped):
                    self._thread = self._threads.spawn("control", self._run, is_awaited=False)
            except RuntimeError:  # The system has no thread to spare just now.
                self.timer.add(now_ms() + SPAWN_RETRY_MS, partial(self.run_soon, job), key="control thread")

    def run_at(self, at_ms: float, job: Callable[[], None]) -> None:
        """Replaces any time that was set for the same job."""
        self.timer.add(at_ms, partial(self.run_soon, job), key=repr(job))

    def _run(self) -> None:
        while True:
            with self._lock:
                if self.is_stopped or not self._jobs:
                    self._thread = None
                    return
                job = self._jobs.pop(0)
            job()

    def stop(self) -> None:
        self.is_stopped = True
        if thread := self._thread:
            thread.join(LAST_JOB_S)
