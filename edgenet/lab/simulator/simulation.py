"""`edgenet simulate`: plays a feed to a fleet on a fake clock."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import structs

from edgenet.bundle.inputs import printable
from edgenet.bundle.manifest import Bundle
from edgenet.core import events as ev
from edgenet.lab.feeds.schedule import Arrival
from edgenet.lab.reports.recorder import Recorder
from edgenet.lab.simulator.recorded import RecordedBoard, RecordedFleet
from edgenet.lab.simulator.recording import Recording


@dataclass
class _Ticket:
    name: str
    arrived_ms: float
    # The rest of a feed with no schedule, until this input is taken.
    rest: Iterator[Arrival] | None


class Simulation(RecordedFleet):
    def __init__(self, bundle: Bundle, recorder: Recorder) -> None:
        self._recorder, self._schedule = recorder, recorder.schedule
        self._recording = recording = Recording(bundle, self._schedule.inputs.read)
        records = recording.records(arrival.name for arrival in self._schedule)
        super().__init__([(recorder.topology, recording)], self._schedule.feed.seed, {})
        self._numbers = {name: self.enter(name, record) for name, record in records.items()}
        recorder.mode = "simulated"

    def run(self) -> None:
        for name in self._schedule.sources:
            self.at(self.start_ms, self._feed, self.boards[name], self._arrivals_at(name))
        tally, total = self._recorder.tally, self._schedule.total
        self.run_until(lambda: len(tally) >= total)
        self._recording.save()
        for node in self.boards.values():
            self._recorder.add_state(node.name, node.core.state(self.now_ms), self._in_run_s(self.now_ms))

    def _arrivals_at(self, node: str) -> Iterator[Arrival]:
        return (arrival for arrival in self._schedule if arrival.node == node)

    def _in_run_s(self, at_ms: float) -> float:
        return round((at_ms - self.start_ms) / 1000, 6)

    def gossip(self, board: RecordedBoard) -> None:
        super().gossip(board)
        self._recorder.add_state(board.name, board.core.state(self.now_ms), self._in_run_s(self.now_ms))

    def _feed(self, node: RecordedBoard, arrivals: Iterator[Arrival]) -> None:
        if arrival := next(arrivals, None):
            self.at(self.start_ms + 1000 * (arrival.time_s or 0), self._arrive, node, arrival, arrivals)

    def _arrive(self, node: RecordedBoard, arrival: Arrival, rest: Iterator[Arrival]) -> None:
        (data, fault), is_paced = self.input_of(self._numbers[arrival.name]), arrival.time_s is not None
        ticket = _Ticket(arrival.name, self.now_ms, None if is_paced else rest)
        self.handle(
            node, ev.InputArrived(ticket, printable(arrival.name), data, self.now_ms if is_paced else None, fault)
        )
        if is_paced:
            self._feed(node, rest)

    def observe(self, board: RecordedBoard, instruction: ev.Instruction) -> None:
        match instruction:
            case ev.Accept(_Ticket() as ticket):
                ticket.arrived_ms = self.now_ms
                self._release(board, ticket)
            case ev.Deliver(_Ticket() as ticket, result):
                self._release(board, ticket)
                truth, arrival_s = self._schedule.inputs.truth(ticket.name), self._in_run_s(ticket.arrived_ms)
                self._recorder.add_result(structs.replace(result, truth=truth, arrival_s=arrival_s))
            case ev.Tell(text, warning=True):
                self._recorder.warn(f"{board.name}: {text}")

    def _release(self, node: RecordedBoard, ticket: _Ticket) -> None:
        rest, ticket.rest = ticket.rest, None
        if rest:
            self._feed(node, rest)
