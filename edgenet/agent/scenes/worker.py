"""The thread that makes pictures and publishes events for all of a node's streams, so that no result waits for it."""

import queue
import threading
from collections.abc import Callable

from edgenet.agent.threads import Threads
from edgenet.clock import now_ms

SWEEP_MS = 250.0
# The most frames that wait to be made into pictures.
MAX_FRAMES = 8


class SceneWorker:
    def __init__(self, threads: Threads, sweep: Callable[[], None]) -> None:
        self._sweep = sweep
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.put = self._jobs.put
        # To be taken for each job that holds a frame.
        self.frames = threading.Semaphore(MAX_FRAMES)
        self._thread = threads.spawn("scenes", self._run)

    def _run(self) -> None:
        due_ms = now_ms()
        while True:
            if now_ms() >= due_ms:
                due_ms = now_ms() + SWEEP_MS
                self._sweep()
            try:
                job = self._jobs.get(timeout=max(0.0, due_ms - now_ms()) / 1000)
            except queue.Empty:
                continue
            if job is None:
                return
            job()

    def close(self) -> None:
        """Returns once all that was put has been done."""
        self._jobs.put(None)
        self._thread.join()
