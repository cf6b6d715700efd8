"""Real cores on a fake clock and network. An input is the list of confidences that its exits will give."""

import itertools
import random
import struct

from edgenet.bundle.manifest import Stage
from edgenet.fabric.core import events as ev
from edgenet.fabric.core.identity import Identity, LoadedModel
from edgenet.fabric.core.state_machine import Core
from edgenet.fabric.topology.load import load_topology
from edgenet.fabric.wire.envelopes import MessageArrived
from edgenet.fabric.wire.messages import Verdict
from edgenet.fabric.wire.tensors import WireTensor
from edgenet.fabric.wire.topics import Address
from edgenet.model.tasks.classification import Classification
from edgenet.research.lab.simulator.fleet import Board, SimulatedFleet

HARD = (0.1, 0.2, 0.3, 0.4)
LABELS = ("exit0", "exit1", "exit2", "exit3")


def topology_of(name, **settings):
    settings = {"policy__scheduler": "queue"} | settings
    return load_topology(name, [f"{key.replace('__', '.')}={value}" for key, value in settings.items()])[0]


def model_of(topology, node, id="m1", stage_ms=10.0, labels=LABELS, **more):
    times = tuple(stage_ms if stage in topology.stages(node) else 0.0 for stage in range(4))
    task = Classification(labels, [Stage(file="stage.onnx", logits="logits")] * 4)
    return ev.ModelAdded(LoadedModel(id, task, times, **more), topology)


def core_of(topology, node, model="m1", boot="b1", stage_ms=10.0, now_ms=0.0, workers=1, decoders=0, **more):
    first = model_of(topology, node, model, stage_ms, **more)
    return Core(Identity(node, boot, workers, decoders), first, random.Random(node), now_ms)


class PaperFleet(SimulatedFleet):
    def __init__(self, name, stage_ms=10.0, link_ms=1.0, models=None, **settings):
        super().__init__(topology_of(name, **settings))
        self.stage_ms, self.link_ms = stage_ms, link_ms
        self.results, self.accepted_ms, self.sent, self.told = [], [], [], []
        # How many copies of a message arrive: 0 loses it.
        self.copies = lambda sender, publish: 1
        self.on_accept = lambda node: None
        self._boots = itertools.count()
        for node in self.topology.nodes:
            self.boot(node, (models or {}).get(node, "m1"))
        self.run_for(2500)

    @property
    def cores(self):
        return {name: board.core for name, board in self.boards.items() if board.is_alive}

    def boot(self, node, model="m1"):
        core = core_of(self.topology, node, model, f"b{next(self._boots)}", self.stage_ms, self.now_ms)
        self.start(Board(name=node, core=core))

    def kill(self, node):
        self.boards[node].is_alive = False

    def tell(self, node, event, in_ms=0):
        self.after(in_ms, self.handle, self.boards[node], event)

    def retune(self, topology):
        for board in self.boards.values():
            self.handle(board, ev.PolicyChanged(board.core.models.current.loaded, topology))

    def feed(self, inputs, gap_ms=0.0, node="cam1"):
        for index, confidences in enumerate(inputs):
            arrival = ev.InputArrived(confidences, str(index), confidences, self.now_ms + index * gap_ms)
            self.tell(node, arrival, index * gap_ms)

    def offer(self, confidences, node="cam1"):
        self.tell(node, ev.InputArrived(confidences, "offer", confidences, None))

    def flood(self, confidences, node="cam1"):
        """An endless feed with no schedule."""
        self.on_accept = lambda taker: self.offer(confidences, taker)
        self.offer(confidences, node)

    def handle(self, board, event):
        super().handle(board, event)
        rules = self.topology.policy.queue
        assert len(board.core.inputs) <= rules.input_queue_size + 4
        assert len(board.core.outputs) <= rules.output_queue_size + 4

    def perform(self, board, work):
        stage, (handle,) = work.stage, work.handles
        if work.operation == "run":
            assert stage in self.topology.stages(board.name)
            data = struct.unpack("4d", handle.packed[0].data) if handle.data is None else handle.data
            return self.stage_ms, ev.Done(work.work, (ev.Ran(data, Verdict(stage, stage, data[stage]), self.stage_ms),))
        assert stage > 0 or self.topology.policy.share_inputs, "an input left its device"
        tensor = WireTensor(name="x", dtype="float64", shape=(4,), data=struct.pack("4d", *handle.data))
        return 0, ev.Done(work.work, (ev.Packed((tensor,)),))

    def transmit(self, sender, message):
        self.sent.append((sender.name, message))
        arrived = MessageArrived(Address(sender.name, message.kind, message.to), message.payload)
        for board in self.listeners(sender.name, message):
            for _ in range(self.copies(sender.name, message) if board.is_alive else 0):
                self.after(self.link_ms, self.handle, board, arrived)

    def observe(self, board, instruction):
        match instruction:
            case ev.Accept():
                self.accepted_ms.append(self.now_ms)
                self.on_accept(board.name)
            case ev.Deliver(ticket, result):
                self.results.append((ticket, result))
            case ev.Tell(text):
                self.told.append(text)
