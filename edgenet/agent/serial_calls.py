"""Makes calls one at a time and in order, without a thread of its own."""

import threading
from collections import deque

from edgenet.io_loop import Call, OnError, guarded, log_error


class SerialCalls:
    """An owner calls `put` under its lock, which fixes the order, and `run` after it has released that lock."""

    def __init__(self, on_error: OnError = log_error) -> None:
        self._calls, self._running, self._on_error = deque[Call](), threading.Lock(), on_error
        self.put = self._calls.append

    def run(self, wait_s: float = 0) -> None:
        """Makes the queued calls, unless another thread is doing so. Waits up to `wait_s` for that thread to finish."""
        while (self._calls or wait_s) and self._running.acquire(timeout=wait_s):
            try:
                while self._calls:
                    guarded(self._calls.popleft(), self._on_error)
            finally:
                self._running.release()
            wait_s = 0
