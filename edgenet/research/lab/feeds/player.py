"""Plays a schedule into an agent in the same process, so that the feed puts no load on the network."""

import threading
from collections.abc import Callable

from edgenet.agent.node import Node
from edgenet.agent.sinks.delivery import Ticket
from edgenet.bundle.inputs import printable
from edgenet.clock import now_ms
from edgenet.errors import InputError
from edgenet.fabric.wire.results import Result
from edgenet.research.lab.feeds.schedule import Arrival, Schedule


class Player:
    def __init__(
        self, node: Node, schedule: Schedule, on_result: Callable[[Result], None], run: str | None = None
    ) -> None:
        """In an operator's `run`, inputs are named as `replay` numbers them."""
        self.node, self._schedule, self._on_result, self._run = node, schedule, on_result, run
        self._answered = threading.Semaphore(0)
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        # Set once every input that was played has its result.
        self.done = threading.Event()
        self.failure: InputError | None = None

    def start(self, start_ms: float) -> None:
        self._thread = threading.Thread(target=self._play, args=(start_ms,), name="feed", daemon=True)
        self._thread.start()

    def cancel(self) -> None:
        self._stopped.set()

    def stop(self) -> None:
        """Closes the agent too, which ends the inputs that are still open."""
        self.cancel()
        self.node.close()
        if self._thread:
            self._thread.join()

    def _play(self, start_ms: float) -> None:
        played = 0
        try:
            for number, arrival in enumerate(self._schedule):
                if arrival.node == self.node.name:
                    name = f"{self._run}-{number}" if self._run else printable(arrival.name)
                    if not self._offer(name, arrival, start_ms):
                        break
                    played += 1
        except InputError as error:  # The trace changed after it was checked.
            self.failure = error
        for _ in range(played):
            self._answered.acquire()
        self.done.set()

    def _offer(self, name: str, arrival: Arrival, start_ms: float) -> bool:
        inputs, taken = self._schedule.inputs, threading.Event()
        data, fault = None, None
        try:
            data = inputs.read(arrival.name)
        except InputError as error:
            fault = error
        due_ms = None if arrival.time_s is None else start_ms + arrival.time_s * 1000
        if self._stopped.wait(((due_ms or start_ms) - now_ms()) / 1000):
            return False

        def on_accept() -> None:
            ticket.arrival_s = round((now_ms() - start_ms) / 1000, 6)
            taken.set()

        def on_result(result: Result) -> None:
            taken.set()
            try:
                self._on_result(result)
            finally:
                self._answered.release()

        ticket = Ticket(
            on_result, on_accept, inputs.truth(arrival.name), round(((due_ms or now_ms()) - start_ms) / 1000, 6)
        )
        self.node.loop.take(name, data, ticket, due_ms, fault)
        return due_ms is not None or taken.wait()
