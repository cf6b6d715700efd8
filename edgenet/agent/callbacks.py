"""Runs a program's callbacks on their own thread, so that a callback which blocks or exits delays no result."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from edgenet.agent.threads import start_thread
from edgenet.fabric.wire.results import Result

# The most callbacks that may be added and not yet run. At this limit, `add_done_callback` waits.
MAX_PENDING = 10_000
# How long closing waits for one callback.
CLOSE_S = 10.0

log = logging.getLogger("edgenet")


class Callbacks:
    """Runs the callbacks one at a time, in the order of their results.

    A `SerialThread` would end while idle. This thread stays, because the last callbacks may run while the interpreter
    exits, when Python 3.12 starts no new thread.
    """

    def __init__(self) -> None:
        self._due: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._pending = self._finished = 0
        self._thread: threading.Thread | None = None

    def reserve(self) -> Callable[[Callable[[], object]], None]:
        """Waits for room for one more callback. Returns the function that queues the callback when it is due."""
        with self._changed:
            if self._thread is None:
                self._thread = start_thread("callbacks", self._run)
            if threading.current_thread() is not self._thread:
                self._changed.wait_for(lambda: self._pending < MAX_PENDING)
            self._pending += 1
        return self._due.put

    def _run(self) -> None:
        while callback := self._due.get():
            try:
                callback()
            except BaseException:
                log.exception("A callback of a result has failed.")
            with self._changed:
                self._pending, self._finished = self._pending - 1, self._finished + 1
                self._changed.notify_all()

    def close(self) -> None:
        """Returns when all queued callbacks have run, or when one callback has blocked for `CLOSE_S`."""
        self._due.put(None)
        finished = -1
        while self._thread and self._thread is not threading.current_thread() and finished != self._finished:
            finished = self._finished
            self._thread.join(CLOSE_S)


class ResultFuture(Future[Result]):
    def __init__(self, callbacks: Callbacks) -> None:
        super().__init__()
        self._callbacks = callbacks
        self.set_running_or_notify_cancel()

    def add_done_callback(self, fn: Callable[["Future[Result]"], object]) -> None:
        if self.done():
            super().add_done_callback(fn)
        else:
            enqueue = self._callbacks.reserve()
            super().add_done_callback(lambda future: enqueue(partial(fn, future)))
