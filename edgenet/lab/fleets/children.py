"""Nodes as processes of this machine, from both ends. They tell news in JSON lines, and stop when their input closes.

That pipe closes however the parent ends, even by SIGKILL.
"""

import contextlib
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sized
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from edgenet.clock import now_ms
from edgenet.errors import InputError
from edgenet.wire.results import to_json

MAX_PROCESSES = 256
STOP_S = 5

N = TypeVar("N", bound=Struct)


def require_room(title: str, nodes: Sized) -> None:
    if len(nodes) > MAX_PROCESSES:
        raise InputError(f"{title}: one machine runs at most {MAX_PROCESSES} nodes.")


class Children(Generic[N]):
    def __init__(self, module: str, kind: type[N], on_news: Callable[[str, N | None], None]) -> None:
        """`on_news` runs on a thread for each node. None says that its process has ended."""
        self._module, self._kind, self._on_news = module, kind, on_news
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._readers: list[threading.Thread] = []

    def __contains__(self, node: str) -> bool:
        return node in self._processes

    def start(self, node: str) -> None:
        # In a session of its own, so that Ctrl-C reaches only the parent.
        command, pipe = [sys.executable, "-m", self._module, node], subprocess.PIPE
        self._processes[node] = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        self._readers.append(threading.Thread(target=self._read, args=(node,), daemon=True))
        self._readers[-1].start()

    def tell(self, node: str, value: object) -> None:
        pipe = self._processes[node].stdin
        assert pipe is not None
        with contextlib.suppress(BrokenPipeError):  # Its reader reports the end of the process.
            pipe.write(msgspec.json.encode(value) + b"\n")
            pipe.flush()

    def ending(self, node: str) -> str:
        """The end of a sentence about a node whose process has gone."""
        return f"ended unexpectedly, with status {self._processes[node].wait()}."

    def stop(self) -> None:
        for process in self._processes.values():
            assert process.stdin is not None
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()
        give_up_ms = now_ms() + 1000 * STOP_S
        for process in self._processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, give_up_ms - now_ms()) / 1000)
            process.kill()
            process.wait()

    def await_news(self) -> None:
        """After `stop`: until the last of it has been handed on."""
        for reader in self._readers:
            reader.join()

    def _read(self, node: str) -> None:
        pipe = self._processes[node].stdout
        assert pipe is not None
        with pipe, contextlib.suppress(msgspec.DecodeError):  # A killed process may leave half a line.
            for line in pipe:
                self._on_news(node, msgspec.json.decode(line, type=self._kind))
        self._on_news(node, None)


class Parent(logging.Handler):
    """The pipe to the process that started this one. It also takes the log's warnings."""

    def __init__(self, as_news: Callable[[str], Struct]) -> None:
        super().__init__(logging.WARNING)
        self._as_news = as_news
        # Whatever a library prints goes to standard error, and cannot break a line of news.
        self._pipe = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._writing = threading.Lock()

    def tell(self, news: Struct) -> None:
        try:
            with self._writing:
                self._pipe.write(to_json(news) + b"\n")
                self._pipe.flush()
        except BrokenPipeError:
            os._exit(1)

    def emit(self, record: logging.LogRecord) -> None:
        self.tell(self._as_news(self.format(record)))
