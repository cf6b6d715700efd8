"""The agent's end of a worker process. A model that crashes, hangs or holds the GIL there leaves the agent running."""

import contextlib
import itertools
import os
import platform
import selectors
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from edgenet.errors import EdgenetError
from edgenet.model.engine import host

MAX_STDERR_BYTES = 4000


class RunFailed(EdgenetError):
    """A model could not compute on the tensors that it was given."""


class ProcessEnded(EdgenetError):
    def __init__(self, how: str, was_idle: bool) -> None:
        super().__init__(f"A worker process {how}.")
        self.how, self.was_idle = how, was_idle


class WorkerProcess:
    def __init__(self, python: str = "") -> None:
        """`python` is the interpreter to start. The default is the agent's own."""
        ours, theirs = socket.socketpair()
        with theirs, _stop_signals_blocked():
            try:
                self._process = subprocess.Popen(
                    [python or sys.executable, host.__file__, str(theirs.fileno())],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    env=_environment() if python else None,
                )
            except OSError as error:
                ours.close()
                raise EdgenetError(f"{python or sys.executable} cannot be started: {error.strerror}.") from None
        assert self._process.stderr
        self._errors, self._stderr_tail = self._process.stderr, b""
        os.set_blocking(self._errors.fileno(), False)
        self._reading = threading.Lock()
        threading.Thread(target=self._drain_stderr, name="worker's log", daemon=True).start()
        # The numbers of resident tensors that nothing refers to any more.
        self.freed: deque[int] = deque()
        self.pid = self._process.pid
        self._channel = host.Channel(ours)
        self.numbers = itertools.count()
        self._calling = threading.Lock()
        self._why_killed = ""
        # The longest time that opening a model has held the worker process's GIL.
        self.gil_ms = 0.0

    def _drain_stderr(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._errors, selectors.EVENT_READ)
            while selector.select() and self._read_stderr():
                pass
            with self._reading:
                self._errors.close()

    def _read_stderr(self) -> bool:
        """Reads what the process has written to standard error. Returns False once that has closed."""
        with self._reading:
            if self._errors.closed:
                return False
            try:
                data = os.read(self._errors.fileno(), 1 << 16)
            except BlockingIOError:
                return True
            self._stderr_tail = (self._stderr_tail + data)[-MAX_STDERR_BYTES:]
            return bool(data)

    def take_stderr(self) -> str:
        """Returns and clears the end of the process's standard error, where ONNX Runtime and CUDA log failures."""
        self._read_stderr()
        with self._reading:
            said, self._stderr_tail = self._stderr_tail, b""
        return said.decode(errors="replace")

    def open_session(
        self, path: str, providers: Sequence[Sequence[Any]], threads: int
    ) -> tuple["RemoteSession", host.Header]:
        """Like `host.open_session`, but in the worker process."""
        number = next(self.numbers)
        facts, _ = self.call(
            {"do": "open", "session": number, "path": path, "providers": providers, "threads": threads}
        )
        self.gil_ms = max(self.gil_ms, facts["gil_ms"])
        return RemoteSession(self, number), facts

    def call(self, request: host.Header, arrays: host.Arrays | None = None) -> tuple[host.Header, host.Arrays]:
        """Sends a request and returns the reply. Raises RuntimeError with ONNX Runtime's own message."""
        with self._calling:
            was_idle = self._process.poll() is not None
            if self.freed:
                request = request | {"free": [self.freed.popleft() for _ in range(len(self.freed))]}
            try:
                self._channel.send(request, arrays or {})
                reply, made = self._channel.receive()
            except (EOFError, OSError, MemoryError):  # After half a message, the channel cannot recover.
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
        with self._calling:
            self._channel.close()
            self._process.wait()
            if self._process.stdin:
                self._process.stdin.close()


class ProcessGroup:
    """All of a node's worker processes. Closing the group also ends those that are still loading a model."""

    def __init__(self) -> None:
        self._members: weakref.WeakSet[WorkerProcess] = weakref.WeakSet()
        self._changing, self._is_closed = threading.Lock(), False

    def start(self, python: str = "") -> WorkerProcess:
        with self._changing:
            if self._is_closed:
                raise EdgenetError("it is stopping.")
            self._members.add(process := WorkerProcess(python))
            return process

    def close(self) -> None:
        with self._changing:
            self._is_closed = True
        for process in list(self._members):
            process.close()


class Resident:
    """A tensor on the device of a worker process. The tensor is freed after this object is garbage-collected."""

    def __init__(self, process: WorkerProcess, number: int) -> None:
        self.process, self.number = process, number
        weakref.finalize(self, process.freed.append, number)

    def numpy(self) -> Any:
        try:
            return self.process.call({"do": "fetch", "value": self.number})[1]["value"]
        except (ProcessEnded, RuntimeError):  # The tensor may belong to another worker's process.
            raise RunFailed("its tensors were lost with a worker process") from None


def on_host(tensor: Any) -> Any:
    """Returns the tensor as a NumPy array, copying it from the device if necessary."""
    return tensor.numpy() if hasattr(tensor, "numpy") else tensor


class RemoteSession:
    """Stands in for ONNX Runtime's own session."""

    def __init__(self, process: WorkerProcess, number: int) -> None:
        self._process, self._number = process, number

    def run(self, outputs: Sequence[str], feeds: host.Arrays) -> list[Any]:
        _, made = self._process.call({"do": "run", "session": self._number}, feeds)
        return [made[name] for name in outputs]

    def run_bound(self, feeds: host.Arrays, kept: Sequence[str], device: str) -> host.Arrays:
        """Like `host.run_bound`, but in the worker process."""
        process, numbers = self._process, {name: next(self._process.numbers) for name in kept}
        held = {name: one.number for name, one in feeds.items() if isinstance(one, Resident) and one.process is process}
        arrays = {name: on_host(one) for name, one in feeds.items() if name not in held}
        request = {"do": "run_bound", "session": self._number, "held": held, "kept": numbers, "device": device}
        return {**process.call(request, arrays)[1], **{name: Resident(process, at) for name, at in numbers.items()}}

    def close(self) -> None:
        self._process.call({"do": "close", "session": self._number})


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Blocks stop signals for a child to inherit. The child gets them too, but must run until its agent has drained.

    A new process session would keep Ctrl-C away, but Linux would give the child as much CPU as the agent's whole
    session.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _environment() -> dict[str, str]:
    """The environment for another Python. Without OPENBLAS_CORETYPE, JetPack 4's NumPy hits an illegal instruction."""
    usual = {"OPENBLAS_CORETYPE": "ARMV8"} if platform.machine() == "aarch64" else {}
    return usual | {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}


def _ending(status: int) -> str:
    return f"ended with status {status}" if status >= 0 else f"ended on a signal ({signal.strsignal(-status)})"
