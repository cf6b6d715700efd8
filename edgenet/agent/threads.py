"""A node's threads. If one of them fails, the node stops, and does not go on half alive."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from edgenet.errors import OUT_OF_THREADS, EdgenetError, is_out_of_threads
from edgenet.io_loop import OnError, guarded

# A `SerialThread` ends when it has had no job for this long.
LINGER_S = 1.0

log = logging.getLogger("edgenet")


def start_thread(name: str, job: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=job, name=name, daemon=True)
    thread.start()
    return thread


class Threads:
    def __init__(self, node: str, on_failure: Callable[[], None]) -> None:
        self._node, self._on_failure = node, on_failure
        self._awaited: set[threading.Thread] = set()
        self.failure: EdgenetError | None = None

    def spawn(self, name: str, job: Callable[[], None], is_awaited: bool = True) -> threading.Thread:
        """`join` waits for the thread if `is_awaited`. Pass False for a thread that may hang outside the node."""
        thread = start_thread(name, partial(guarded, job, self.fail))
        if is_awaited:
            self._awaited -= {one for one in self._awaited.copy() if not one.is_alive()}
            self._awaited.add(thread)
        return thread

    def join(self) -> None:
        for thread in self._awaited - {threading.current_thread()}:
            thread.join()

    def fail(self, error: BaseException) -> None:
        """Stops the node for an error on the calling thread, which may be any thread."""
        if self.failure is not None:
            return
        if is_out_of_threads(error):
            error = EdgenetError(OUT_OF_THREADS)
        if isinstance(error, EdgenetError):  # Such an error explains itself, as when a user's scheduler fails.
            self.failure = error
            log.error("%s stops: %s", self._node, error)
        else:
            name = threading.current_thread().name
            self.failure = EdgenetError(f"{self._node} stopped: its {name} thread failed with {error!r}.")
            log.error("%s: the %s thread failed.", self._node, name, exc_info=error)
        self._on_failure()


class SerialThread:
    """Runs jobs one after the other, on a thread that exists only while there are jobs."""

    def __init__(self, name: str, on_error: OnError) -> None:
        self._name, self._on_error, self._changed = name, on_error, threading.Condition()
        self._jobs: deque[Callable[[], None]] = deque()
        self._has_thread = self._is_busy = False

    def __len__(self) -> int:
        return len(self._jobs)

    def put(self, job: Callable[[], None], is_once: bool = False) -> None:
        """Never blocks. With `is_once`, a job that is already waiting is not added again."""
        with self._changed:
            if not (is_once and job in self._jobs):
                self._jobs.append(job)
            self._changed.notify_all()
            if not self._has_thread:
                start_thread(self._name, self._run)
                self._has_thread = True

    def cancel(self) -> None:
        """Drops the jobs that have not started."""
        with self._changed:
            self._jobs.clear()

    def wait(self, timeout_s: float) -> None:
        """Waits until no job is left, or until the timeout."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._jobs or self._is_busy), timeout_s)

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._jobs, LINGER_S):
                    self._has_thread = False
                    return
                job, self._is_busy = self._jobs.popleft(), True
            guarded(job, self._on_error)
            del job  # The job may hold a frame, which must not stay in memory while the thread idles.
            with self._changed:
                self._is_busy = False
                self._changed.notify_all()
