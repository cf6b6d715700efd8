"""A node's threads. If one of them fails, the node stops, and does not go on half alive."""

import logging
import threading
from collections.abc import Callable

from edgenet.errors import EdgenetError

log = logging.getLogger("edgenet")


class Threads:
    def __init__(self, node: str, on_failure: Callable[[], None]) -> None:
        self._node, self._on_failure = node, on_failure
        self._awaited: set[threading.Thread] = set()
        self.failure: EdgenetError | None = None

    def spawn(self, name: str, job: Callable[[], None], is_awaited: bool = True) -> threading.Thread:
        """`join` waits for it, unless it may be stuck outside the node."""
        thread = threading.Thread(target=self._watch, args=(job,), name=name, daemon=True)
        thread.start()
        if is_awaited:
            self._awaited -= {one for one in self._awaited.copy() if not one.is_alive()}
            self._awaited.add(thread)
        return thread

    def join(self, name: str | None = None) -> None:
        """Waits for those with that name, or for all."""
        for thread in self._awaited - {threading.current_thread()}:
            if name in (None, thread.name):
                thread.join()

    def _watch(self, job: Callable[[], None]) -> None:
        try:
            job()
        except (Exception, SystemExit) as error:
            name = threading.current_thread().name
            log.exception("%s: the %s thread failed.", self._node, name)
            self.failure = EdgenetError(f"{self._node} stopped: its {name} thread failed with {error!r}.")
            self._on_failure()
