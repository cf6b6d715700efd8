"""A node's side of the pipes to the `Launcher` that started its process."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from edgenet.errors import OUT_OF_THREADS, EdgenetError, is_out_of_threads
from edgenet.fabric.wire.results import to_json
from edgenet.memory import freeze_imports
from edgenet.research.lab.fleets.launcher import STOP_S, News

Launch = TypeVar("Launch")


class Parent(logging.Handler):
    """The connection to the launcher. As a log handler, it also sends the node's warnings to the launcher."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines = os.fdopen(0, "rb", closefd=False)
        # Redirect standard output to standard error, so that a library's prints cannot corrupt a line of `News`.
        self._pipe = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._writing = threading.Lock()

    def tell(self, news: News[Any, Any]) -> None:
        try:
            with self._writing:
                self._pipe.write(to_json(news) + b"\n")
                self._pipe.flush()
        except BrokenPipeError:
            os._exit(1)

    def emit(self, record: logging.LogRecord) -> None:
        self.tell(News(warning=self.format(record)))

    def listen(self, on_line: Callable[[bytes], None], on_end: Callable[[], None]) -> None:
        """Reads the launcher's lines on a thread. After `on_end`, the node has STOP_S seconds to end cleanly."""

        def read() -> None:
            for line in self.lines:
                on_line(line)
            on_end()
            time.sleep(STOP_S)
            os._exit(1)

        threading.Thread(target=read, name="launcher", daemon=True).start()


def be_a_node(kind: type[Launch], serve: Callable[[str, Launch, Parent], None]) -> None:
    """The main function of a node's process. `serve` gets the node's name and the launcher's decoded first line."""
    freeze_imports()
    parent = Parent()
    logging.getLogger("edgenet").addHandler(parent)
    try:
        if line := parent.lines.readline():
            serve(sys.argv[1], msgspec.json.decode(line, type=kind), parent)
    except EdgenetError as error:
        parent.tell(News(error=str(error), exit_status=error.exit_status))
        sys.exit(error.exit_status)
    except RuntimeError as error:
        if not is_out_of_threads(error):
            raise
        parent.tell(News(error=OUT_OF_THREADS))
