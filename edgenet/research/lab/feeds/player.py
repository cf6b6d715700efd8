"""Plays a schedule into an agent in the same process, so that the feed puts no load on the network."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from edgenet.agent.node import Node
from edgenet.agent.runner import Ticket, fault_of
from edgenet.bundle.inputs import printable
from edgenet.clock import now_ms
from edgenet.errors import EdgenetError, InputError
from edgenet.fabric.wire.results import Result
from edgenet.research.lab.feeds.schedule import Arrival, Schedule
from edgenet.streams.actions import Frame

BATCH_S = 0.02


class Player:
    def __init__(
        self, node: Node, schedule: Schedule, on_result: Callable[[Result], None], run: str | None = None
    ) -> None:
        """In an operator's `run`, each input is named RUN-NUMBER, which is the name that `replay` expects."""
        self.node, self._schedule, self._on_result, self._run = node, schedule, on_result, run
        # Results wait here, because `on_result` may block and the node's threads must not.
        self._results: deque[Result] = deque()
        self._played, self._has_played = 0, False
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []
        # Set once every input that was played has its result.
        self.done = threading.Event()
        self.failure: Exception | None = None

    def start(self, start_ms: float) -> None:
        for name, job in (("feed", partial(self._play, start_ms)), ("feed's results", self._pass_results_on)):
            self._threads.append(thread := threading.Thread(target=job, name=name, daemon=True))
            thread.start()

    def cancel(self) -> None:
        self._stopped.set()

    def stop(self) -> None:
        """Closes the agent too, which ends the inputs that are still open."""
        self.cancel()
        self.node.close()
        for thread in self._threads:
            thread.join()

    def _play(self, start_ms: float) -> None:
        try:
            for number, arrival in enumerate(self._schedule):
                if arrival.node == self.node.name:
                    name = f"{self._run}-{number}" if self._run else printable(arrival.name)
                    if not self._offer(name, arrival, start_ms):
                        break
                    self._played += 1
        except EdgenetError as error:  # The trace changed after it was checked, or the node has failed.
            self.failure = error
        finally:
            self._has_played = True

    def _pass_results_on(self) -> None:
        """Passes results on in batches, so that a node with one core does not switch threads for each result."""
        passed = 0
        try:
            while not (self._has_played and passed >= self._played):
                time.sleep(BATCH_S)
                while self._results:
                    self._on_result(self._results.popleft())
                    passed += 1
        except Exception as error:
            self.failure = error
            self.cancel()
        self.done.set()

    def _offer(self, name: str, arrival: Arrival, start_ms: float) -> bool:
        inputs, data, fault = self._schedule.inputs, None, None
        try:
            data = inputs.read(arrival.name)
        except InputError as error:
            fault = error
        due_ms = None if arrival.time_s is None else start_ms + arrival.time_s * 1000
        if self._stopped.wait(((due_ms or start_ms) - now_ms()) / 1000):
            return False

        def arrived(at_ms: float) -> None:
            ticket.arrival_s = round((at_ms - start_ms) / 1000, 6)

        ticket = Ticket(self._results.append, arrived, truth=inputs.truth(arrival.name))
        arrived(due_ms or now_ms())
        frame = Frame(name, data, due_ms, ticket, fault_of(data, fault))
        (self.node.inputs.take_in_turn if due_ms is None else self.node.inputs.take)(frame)
        return True
