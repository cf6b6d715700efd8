"""A whole fleet of real cores on a fake clock. Stages give recorded answers; links are the emulated ones."""

import random
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import structs

from edgenet.agent.control.own_scheduler import own_scheduler
from edgenet.agent.workers.engines import held_ms
from edgenet.bundle.arrays import NUMPY_FILES
from edgenet.bundle.inputs import printable
from edgenet.bundle.manifest import Bundle
from edgenet.core import events as ev
from edgenet.core.identity import Identity, LoadedModel
from edgenet.core.state_machine import Core
from edgenet.edge.emulated import EmulatedLink
from edgenet.engine.timings import Timings
from edgenet.lab.feeds.schedule import Arrival
from edgenet.lab.reports.recorder import Recorder
from edgenet.lab.simulator.fleet import Board, SimulatedFleet
from edgenet.lab.simulator.recording import Recording
from edgenet.tasks import task_for
from edgenet.wire.envelopes import BULK, MessageArrived, Publish
from edgenet.wire.results import Reason
from edgenet.wire.tensors import FILE, WireTensor
from edgenet.wire.topics import Address

# Through a broker on an unlimited link; and about what a topic adds to a message.
HOP_MS = 0.15
TOPIC_BYTES = 40
MEET_PERIODS = 3
# What stands in for a picture or a token's tensors: how the input's file starts, which tells a picture from arrays; its
# number; and the last lossy codec that changed it.
_STAND_IN = struct.Struct("6sIB")
_CHANGES = ("raw", "resized_jpeg", "bottleneck", "bottleneck_small")


@dataclass(eq=False, kw_only=True)
class _Node(Board):
    timings: Timings
    outward: EmulatedLink
    inward: EmulatedLink
    # Messages that have reached it, and their bytes.
    heard: int = 0
    heard_bytes: int = 0


@dataclass
class _Ticket:
    name: str
    arrived_ms: float
    # The rest of a feed with no schedule, until this input is taken.
    rest: Iterator[Arrival] | None


class Simulation(SimulatedFleet[_Node]):
    def __init__(self, bundle: Bundle, recorder: Recorder) -> None:
        super().__init__(recorder.topology)
        self._recorder, self._schedule = recorder, recorder.schedule
        topology, seed = recorder.topology, recorder.schedule.feed.seed
        self._recording = recording = Recording(bundle, self._schedule.inputs)
        records = recording.records(arrival.name for arrival in self._schedule)
        self._numbers, self._records = {name: number for number, name in enumerate(records)}, list(records.items())
        self._stages = bundle.manifest.stages
        self._start_ms = 1500 + MEET_PERIODS * topology.policy.gossip_ms
        measured = recording.timings().only(topology.codecs)
        for name in topology.nodes:
            emulate, chance = topology.emulation(name), random.Random(f"{seed}/{name}")
            timings = measured.slowed(emulate.model_ms) if emulate.model_ms else measured
            keys, stage_ms = topology.file.nodes[name], held_ms(topology, name, timings)
            loaded = LoadedModel(
                bundle.model_id,
                task_for(bundle.manifest, min_confidence=topology.policy.min_confidence),
                stage_ms,
                timings.codecs,
                provider="simulated",
            )
            me = Identity(name, "0", keys.workers or 1, keys.decoders or 0)
            core = Core(me, ev.ModelAdded(loaded, topology, own_scheduler(topology)), chance, self.now_ms)
            outward, inward = (EmulatedLink(*emulate.link, chance) for _ in range(2))
            node = _Node(name=name, core=core, timings=timings, outward=outward, inward=inward)
            self.start(node, chance.random() * topology.policy.gossip_ms)
        recorder.mode = "simulated"

    def run(self) -> None:
        for name in self._schedule.sources:
            self.at(self._start_ms, self._feed, self.boards[name], self._arrivals_at(name))
        tally, total = self._recorder.tally, self._schedule.total
        self.run_until(lambda: len(tally) >= total)
        self._recording.save()
        for node in self.boards.values():
            self._recorder.add_state(node.name, node.core.state(self.now_ms), self._in_run_s(self.now_ms))

    def _arrivals_at(self, node: str) -> Iterator[Arrival]:
        return (arrival for arrival in self._schedule if arrival.node == node)

    def _in_run_s(self, at_ms: float) -> float:
        return round((at_ms - self._start_ms) / 1000, 6)

    def gossip(self, board: _Node) -> None:
        super().gossip(board)
        self._recorder.add_state(board.name, board.core.state(self.now_ms), self._in_run_s(self.now_ms))

    def _feed(self, node: _Node, arrivals: Iterator[Arrival]) -> None:
        if arrival := next(arrivals, None):
            self.at(self._start_ms + 1000 * (arrival.time_s or 0), self._arrive, node, arrival, arrivals)

    def _arrive(self, node: _Node, arrival: Arrival, rest: Iterator[Arrival]) -> None:
        number, is_paced = self._numbers[arrival.name], arrival.time_s is not None
        _, record = self._records[number]
        data = _stand_in(number, 0, record.size, b"" if record.copy_bytes else NUMPY_FILES[0])
        fault = (Reason.BAD_INPUT, record.error) if record.error else None
        ticket = _Ticket(arrival.name, self.now_ms, None if is_paced else rest)
        self.handle(
            node, ev.InputArrived(ticket, printable(arrival.name), data, self.now_ms if is_paced else None, fault)
        )
        if is_paced:
            self._feed(node, rest)

    def observe(self, board: _Node, instruction: ev.Instruction) -> None:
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

    def _release(self, node: _Node, ticket: _Ticket) -> None:
        rest, ticket.rest = ticket.rest, None
        if rest:
            self._feed(node, rest)

    def perform(self, board: _Node, work: ev.Execute) -> tuple[float, ev.Done]:
        """No batch was measured here, so the work is always for one token."""
        (handle,) = work.handles
        data = handle.data if isinstance(handle.data, bytes) else handle.packed[0].data
        if work.operation == "pack":
            ms, outcome = self._pack(board, work.stage, data, work.codec)
        elif work.operation == "prepare":
            ms = self._unpack_ms(board, 0, data, handle)
            outcome = ev.Prepared(data, ms)
        else:
            ms, outcome = self._run_stage(board, work.stage, data, self._unpack_ms(board, work.stage, data, handle))
        return ms, ev.Done(work.work, (outcome,))

    def _unpack_ms(self, node: _Node, stage: int, data: bytes, handle: ev.Handle) -> float:
        codec = handle.packed[0].codec if handle.packed else "raw"
        if stage == 0 and codec == "raw" and not handle.is_prepared:
            number: int = _STAND_IN.unpack_from(data)[1]
            _, record = self._records[number]
            return record.decode_ms
        return node.timings.codec(stage, codec).unpack_ms if handle.packed else 0.0

    def _run_stage(self, node: _Node, stage: int, data: bytes, unpack_ms: float) -> tuple[float, ev.Outcome]:
        _, number, change = _STAND_IN.unpack_from(data)
        (name, record), stage_ms = self._records[number], node.timings.stage_ms
        verdict = self._recording.verdicts(name, record, _CHANGES[change])[stage]
        outputs = () if verdict is None and stage == len(stage_ms) - 1 else None
        ran = ev.Ran(_stand_in(number, change, 0), verdict, stage_ms[stage], unpack_ms, outputs)
        return unpack_ms + stage_ms[stage], ran

    def _pack(self, node: _Node, stage: int, data: bytes, codec: str) -> tuple[float, ev.Outcome]:
        _, number, change = _STAND_IN.unpack_from(data)
        (_, record), cost = self._records[number], node.timings.codecs[stage][codec]
        size, pack_ms = int(cost.size), cost.pack_ms
        if stage == 0:
            size, pack_ms = record.copy_bytes[codec], record.decode_ms + pack_ms
        elif (codec := self._stages[stage].codec_for(codec)) == "uint8":
            size = record.uint8_bytes[stage]
        data = _stand_in(number, _CHANGES.index(codec) if codec in _CHANGES[1:] else change, size)
        tensor = WireTensor(name="x" if stage else FILE, dtype="uint8", shape=(), codec=codec, data=data)
        packed = ev.Packed((tensor,), 0.0 if stage else pack_ms)
        return pack_ms, packed

    def transmit(self, sender: _Node, message: Publish) -> None:
        at_ms = sender.outward.arrival_ms(TOPIC_BYTES + len(message.payload), message.kind in BULK, self.now_ms)
        if at_ms is not None:
            self.at(at_ms + HOP_MS, self._relay, sender, message)

    def _relay(self, sender: _Node, message: Publish) -> None:
        arrived = MessageArrived(Address(sender.name, message.kind, message.to), message.payload)
        for node in self.listeners(sender.name, message):
            if node is not sender:
                node.heard, node.heard_bytes = node.heard + 1, node.heard_bytes + len(message.payload)
                at_ms = node.inward.arrival_ms(TOPIC_BYTES + len(message.payload), message.kind in BULK, self.now_ms)
                if at_ms is not None:
                    self.at(at_ms, self.handle, node, arrived)


def _stand_in(number: int, change: int, size: int, start: bytes = b"") -> bytes:
    return _STAND_IN.pack(start, number, change).ljust(size, b"\0")
