"""The process's one I/O thread, which serves every socket and every timer. Nothing that runs on it may block."""

import contextlib
import heapq
import itertools
import logging
import math
import os
import selectors
import socket
import threading
from collections.abc import Callable

from edgenet.clock import now_ms

# A selector refuses a very long timeout.
MAX_SLEEP_MS = 3_600_000.0

log = logging.getLogger("edgenet")

Call = Callable[[], None]
OnError = Callable[[BaseException], None]


def log_error(error: BaseException) -> None:
    log.error("A call on the %s thread failed.", threading.current_thread().name, exc_info=error)


def guarded(call: Call, on_error: OnError = log_error) -> None:
    """Makes the call and reports any exception, even `SystemExit`, so that the thread can go on with other work."""
    try:
        call()
    except BaseException as error:
        on_error(error)


class Timers:
    """One owner's timers. From `start` until `stop`, the I/O thread fires them, accurate to about a millisecond."""

    def __init__(self, on_error: OnError = log_error) -> None:
        self._on_error, self._order, self._is_stopped = on_error, itertools.count(), False
        self._due: list[tuple[float, int, Call, str]] = []
        self._calling = threading.RLock()

    def start(self) -> None:
        with _loop.lock:
            if not self._is_stopped:
                _loop.serve(self)

    def add(self, at_ms: float, call: Call, key: str = "") -> None:
        """A call with a `key` replaces the call with the same key. Calls for the same time keep their order."""
        with _loop.lock:
            if not self._is_stopped:
                if key:
                    self._due = sorted([timer for timer in self._due if timer[3] != key])
                heapq.heappush(self._due, (at_ms, next(self._order), call, key))
                _loop.wake_by(at_ms)

    def stop(self, flush: bool = False) -> None:
        """Waits for a call that is running. With `flush`, the calling thread makes the remaining calls at once."""
        with self._calling, _loop.lock:
            due, self._due, self._is_stopped = self._due, [], True
            _loop.owners.discard(self)
            _loop.wake_by(0)
        for _, _, call, _ in sorted(due) if flush else ():
            call()

    def _call_due(self) -> None:
        """The number of calls is fixed beforehand, so a timer that keeps setting itself cannot starve the sockets."""
        with self._calling:
            for _ in range(len(self._due)):
                with _loop.lock:
                    if not self._due or self._due[0][0] > now_ms():
                        return
                    call = heapq.heappop(self._due)[2]
                guarded(call, self._on_error)


class _Loop:
    """The thread runs only while some `Timers` are started. Code that watches a socket must start its own `Timers`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Gives a forked child a new loop. The inherited selector is shared with the parent, and must not change."""
        self.lock, self.owners = threading.RLock(), set[Timers]()
        self.selector: selectors.BaseSelector | None = None
        self.thread: threading.Thread | None = None
        # No timer is due before this time. A timer that is set for later does not wake the thread.
        self._due_ms = 0.0

    def serve(self, owner: Timers) -> None:
        self.owners.add(owner)
        if not self.selector:
            self.selector, (self._wake_writer, wake_reader) = selectors.DefaultSelector(), socket.socketpair()
            self._wake_writer.setblocking(False)
            self.selector.register(wake_reader, selectors.EVENT_READ, lambda: wake_reader.recv(4096))
        if not self.thread:
            thread = threading.Thread(target=self._run, args=(self.selector,), name="I/O", daemon=True)
            thread.start()
            self.thread = thread
        self.wake_by(0)

    def wake_by(self, at_ms: float) -> None:
        if at_ms < self._due_ms:
            self._due_ms = at_ms
            if self.thread and not is_io_thread():
                with contextlib.suppress(BlockingIOError):
                    self._wake_writer.send(b".")

    def _run(self, selector: selectors.BaseSelector) -> None:
        while True:
            for key, _ in selector.select(max(0.0, self._due_ms - now_ms()) / 1000):
                guarded(key.data)
            if now_ms() >= self._due_ms:
                for owner in self.owners.copy():
                    guarded(owner._call_due)
                with self.lock:
                    times_ms = (owner._due[0][0] for owner in self.owners if owner._due)
                    self._due_ms = min(min(times_ms, default=math.inf), now_ms() + MAX_SLEEP_MS)
                    if not self.owners:
                        self.thread = None
                        return


_loop = _Loop()
os.register_at_fork(after_in_child=_loop.reset)


def is_io_thread() -> bool:
    return threading.current_thread() is _loop.thread


def watch(fileno: int, on_ready: Call | None, for_writing: bool = False) -> None:
    """Calls `on_ready` whenever the socket can be read or, with `for_writing`, written.

    Call this with None before the socket is closed.
    """
    with _loop.lock:
        if selector := _loop.selector:
            if fileno in selector.get_map():
                selector.unregister(fileno)
            if on_ready:
                selector.register(
                    fileno, selectors.EVENT_READ | (selectors.EVENT_WRITE if for_writing else 0), on_ready
                )
