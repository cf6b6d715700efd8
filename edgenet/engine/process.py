"""The agent's end of a worker process. A model that crashes, hangs or holds the GIL there leaves the agent running."""

import contextlib
import itertools
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from edgenet.engine import host
from edgenet.errors import EdgenetError


class ProcessEnded(EdgenetError):
    def __init__(self, how: str, was_idle: bool) -> None:
        super().__init__(f"A worker process {how}.")
        self.how, self.was_idle = how, was_idle


class WorkerProcess:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs, _deaf_to_signals():
            self._process = subprocess.Popen(
                [sys.executable, host.__file__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self.pid = self._process.pid
        self._channel = host.Channel(ours)
        self._numbers = itertools.count()
        self._calling = threading.Lock()
        self._why_killed = ""
        # The longest that opening a model has held the GIL there.
        self.gil_ms = 0.0

    def open_session(
        self, path: str, providers: Sequence[Sequence[Any]], threads: int
    ) -> tuple["RemoteSession", host.Header]:
        """As `host.open_session`."""
        number = next(self._numbers)
        facts, _ = self.call(
            {"do": "open", "session": number, "path": path, "providers": providers, "threads": threads}
        )
        self.gil_ms = max(self.gil_ms, facts["gil_ms"])
        return RemoteSession(self, number), facts

    def call(self, request: host.Header, arrays: host.Arrays | None = None) -> tuple[host.Header, host.Arrays]:
        """Raises RuntimeError with ONNX Runtime's own words."""
        with self._calling:
            was_idle = self._process.poll() is not None
            try:
                self._channel.send(request, arrays or {})
                reply, made = self._channel.receive()
            except (EOFError, OSError, MemoryError):  # After half a message, the two ends are out of step for good.
                self._process.kill()
                raise ProcessEnded(self._why_killed or _ending(self._process.wait()), was_idle) from None
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply, made

    def kill(self, why: str) -> None:
        """Never blocks. A call that is under way raises ProcessEnded."""
        self._why_killed = why
        self._process.kill()

    def close(self) -> None:
        self.kill("was closed")
        with self._calling, self._process:
            self._channel.close()


class ProcessGroup:
    """All of a node's worker processes, so that those which are still loading a model end with it too."""

    def __init__(self) -> None:
        self._members: weakref.WeakSet[WorkerProcess] = weakref.WeakSet()
        self._changing, self._is_closed = threading.Lock(), False

    def start(self) -> WorkerProcess:
        with self._changing:
            if self._is_closed:
                raise EdgenetError("it is stopping.")
            self._members.add(process := WorkerProcess())
            return process

    def close(self) -> None:
        with self._changing:
            self._is_closed = True
        for process in list(self._members):
            process.close()


class RemoteSession:
    """Stands in for ONNX Runtime's own session."""

    def __init__(self, process: WorkerProcess, number: int) -> None:
        self._process, self._number = process, number

    def run(self, outputs: Sequence[str], feeds: host.Arrays) -> list[Any]:
        _, made = self._process.call({"do": "run", "session": self._number}, feeds)
        return [made[name] for name in outputs]

    def close(self) -> None:
        self._process.call({"do": "close", "session": self._number})


@contextlib.contextmanager
def _deaf_to_signals() -> Iterator[None]:
    """For a child, which inherits that. Ctrl-C and a service manager signal it too, but its agent must drain first.

    A session of its own would keep Ctrl-C away, but Linux would then give it as much CPU as the agent's whole session.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _ending(status: int) -> str:
    return f"ended with status {status}" if status >= 0 else f"ended on a signal ({signal.strsignal(-status)})"
