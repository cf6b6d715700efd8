"""Real cores on a fake clock and network. An input is the list of confidences that its exits will give."""

import heapq
import itertools
import random
import struct

from edgenet.core import events as ev
from edgenet.core.exchange import Identity
from edgenet.core.node import Core
from edgenet.topology.load import load_topology
from edgenet.wire.messages import Verdict, Vitals
from edgenet.wire.tensors import WireTensor
from edgenet.wire.topics import Address

HARD = (0.1, 0.2, 0.3, 0.4)
LABELS = ("exit0", "exit1", "exit2", "exit3")


def topology_of(name, **settings):
    settings = {"policy__scheduler": "queue"} | settings
    return load_topology(name, [f"{key.replace('__', '.')}={value}" for key, value in settings.items()])[0]


def core_of(topology, node, model="m1", boot="b1", stage_ms=10.0, now_ms=0.0):
    times = tuple(stage_ms if stage in topology.stages(node) else 0.0 for stage in range(4))
    return Core(topology, Identity(node, boot, model, LABELS, times), random.Random(node), now_ms)


class PaperFleet:
    def __init__(self, name, stage_ms=10.0, link_ms=1.0, models=None, **settings):
        self.topology = topology_of(name, **settings)
        self.now_ms, self.stage_ms, self.link_ms = 0.0, stage_ms, link_ms
        self.cores, self.results, self.accepted_ms, self.sent, self.told = {}, [], [], [], []
        # How many copies of a message arrive: 0 loses it.
        self.copies = lambda sender, publish: 1
        self.on_accept = lambda node: None
        self._due, self._order, self._timers = [], itertools.count(), {}
        for node in self.topology.nodes:
            self.boot(node, (models or {}).get(node, "m1"))
        self.run(2500)

    def boot(self, node, model="m1"):
        core = core_of(self.topology, node, model, f"b{next(self._order)}", self.stage_ms, self.now_ms)
        self.cores[node] = core
        self._at(0, core, ev.GossipDue(Vitals()))

    def kill(self, node):
        del self.cores[node]

    def feed(self, inputs, gap_ms=0.0, node="cam1"):
        for index, confidences in enumerate(inputs):
            arrival = ev.InputArrived(confidences, str(index), confidences, self.now_ms + index * gap_ms)
            self._at(index * gap_ms, self.cores[node], arrival)

    def offer(self, confidences, node="cam1"):
        self._at(0, self.cores[node], ev.InputArrived(confidences, "offer", confidences, None))

    def flood(self, confidences, node="cam1"):
        """An endless feed with no schedule."""
        self.on_accept = lambda taker: self.offer(confidences, taker)
        self.offer(confidences, node)

    def run(self, ms):
        end_ms = self.now_ms + ms
        while self._due and self._due[0][0] <= end_ms:
            self.now_ms, _, core, event = heapq.heappop(self._due)
            node = next((name for name, live in self.cores.items() if live is core), None)
            if node is None or (isinstance(event, ev.TimerFired) and self._timers[node] is not event):
                continue
            if isinstance(event, ev.GossipDue):
                self._at(self.topology.policy.gossip_ms, core, event)
            for instruction in core.handle(event, self.now_ms):
                self._carry_out(node, core, instruction)
            rules = self.topology.policy.queue
            assert len(core.inputs) <= rules.input_queue_size + 4
            assert len(core.outputs) <= rules.output_queue_size + 4
        self.now_ms = end_ms

    def _at(self, delay_ms, core, event):
        heapq.heappush(self._due, (self.now_ms + delay_ms, next(self._order), core, event))

    def _carry_out(self, node, core, instruction):
        match instruction:
            case ev.RunStage(stage, data, packed):
                assert stage in self.topology.stages(node)
                data = struct.unpack("4d", packed[0].data) if data is None else data
                self._at(self.stage_ms, core, ev.StageFinished(data, Verdict(stage, stage, data[stage]), self.stage_ms))
            case ev.PackTensors(stage, data):
                assert stage > 0 or self.topology.policy.share_inputs, "an input left its device"
                tensor = WireTensor(name="x", dtype="float64", shape=(4,), data=struct.pack("4d", *data))
                self._at(0, core, ev.TensorsPacked((tensor,)))
            case ev.Publish(kind, to, payload):
                self.sent.append((node, instruction))
                for name in [to] if to else self.cores:
                    for _ in range(self.copies(node, instruction) if name in self.cores else 0):
                        self._at(self.link_ms, self.cores[name], ev.MessageArrived(Address(node, kind, to), payload))
            case ev.SetTimer(at_ms):
                self._timers[node] = ev.TimerFired()
                heapq.heappush(self._due, (max(at_ms, self.now_ms), next(self._order), core, self._timers[node]))
            case ev.Accept():
                self.accepted_ms.append(self.now_ms)
                self.on_accept(node)
            case ev.Deliver(ticket, result):
                self.results.append((ticket, result))
            case ev.Tell(text):
                self.told.append(text)
