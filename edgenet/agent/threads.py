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
        """`join` waits for the thread if it `is_awaited`. A thread that may be stuck outside the node is not."""
        thread = threading.Thread(target=self._watch, args=(job,), name=name, daemon=True)
        thread.start()
        if is_awaited:
            self._awaited -= {one for one in self._awaited.copy() if not one.is_alive()}
            self._awaited.add(thread)
        return thread

    def join(self, name: str | None = None) -> None:
        """Waits for the threads with that name, or for all."""
        for thread in self._awaited - {threading.current_thread()}:
            if name in (None, thread.name):
                thread.join()

    def _watch(self, job: Callable[[], None]) -> None:
        try:
            job()
        except BaseException as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        """Stops the node for an error on the calling thread, which may be any thread."""
        if self.failure is not None:
            return
        if isinstance(error, EdgenetError):  # Such an error explains itself, as when a user's scheduler fails.
            self.failure = error
            log.error("%s stops: %s", self._node, error)
        else:
            name = threading.current_thread().name
            self.failure = EdgenetError(f"{self._node} stopped: its {name} thread failed with {error!r}.")
            log.error("%s: the %s thread failed.", self._node, name, exc_info=error)
        self._on_failure()
