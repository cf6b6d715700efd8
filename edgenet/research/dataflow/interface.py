"""A node's interface ports over MQTT, on the edges that agents use: a write never blocks, a read may yield nothing."""

import logging
import random
import secrets
import threading
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import structs

from edgenet.clock import now_ms
from edgenet.fabric.edge.emulated import Emulation
from edgenet.fabric.edge.reader import EdgeReaders
from edgenet.fabric.edge.writer import IDLE_PROBE_GAP_MS, PROBE_GAP_MS, EdgeWriter
from edgenet.fabric.topology.brokers import BrokerAddress
from edgenet.fabric.topology.fleet import SMALL_FLEET
from edgenet.fabric.topology.schema import Emulate
from edgenet.fabric.transport.client.network import Network
from edgenet.fabric.wire import messages, values
from edgenet.fabric.wire.envelopes import BrokerChanged, MessageArrived, NetworkEvent, Publish
from edgenet.fabric.wire.messages import Chunk, Credit
from edgenet.fabric.wire.tensors import Malformed
from edgenet.research.dataflow.network import NetworkGraph
from edgenet.research.dataflow.schema import DEVICE
from edgenet.research.dataflow.wiring import Channel

# A server answers each probe, so one that has missed a few is taken for gone.
SILENCE_MS = 2.5 * IDLE_PROBE_GAP_MS
MAX_WAITING_TOKENS = 10_000

log = logging.getLogger("edgenet")


class Interface:
    """One node's connections, and the ports of each cut that it is at an end of."""

    def __init__(self, name: str, graph: NetworkGraph, node: str, edges: Mapping[Channel, str]) -> None:
        """`edges` names each cut in topics. A name changes with the graph, so nodes with different ones never mix."""
        settings, tier, is_small = graph.settings, graph.nodes[node], len(graph.nodes) <= SMALL_FLEET
        brokers = list(dict.fromkeys(map(BrokerAddress.parse, settings.brokers)))
        self.graph, self.node, self.buffer_bytes = graph, node, int(settings.buffer_mb * 2**20)
        self.changed = threading.Condition()
        self.counts: Counter[str] = Counter()
        self._is_closed, self._strangers = False, set[str]()
        emulation = Emulation(Emulate(**structs.asdict(settings.emulate)), random.Random())
        self.network = Network(name, node, brokers, self._on_event, hears_all=is_small, emulation=emulation)
        if not is_small:
            self.network.follow([other for other, own in graph.nodes.items() if own != tier])
        ends = {cut: graph.tiers_at(cut) for cut in graph.cuts}
        self.outputs = {cut: OutputPorts(self, edges[cut], far) for cut, (near, far) in ends.items() if near == tier}
        self.inputs = {cut: InputPorts(self, edges[cut], near) for cut, (near, far) in ends.items() if far == tier}

    def start(self) -> None:
        self.network.start()
        if self.outputs:
            threading.Thread(target=self._keep_in_step, name="probes", daemon=True).start()

    def wait_for_peers(self, timeout_s: float) -> list[str]:
        """For a broker, and for the nodes of the tiers ahead. Returns the ones that are still missing."""

        def missing() -> list[str]:
            return [node for ports in self.outputs.values() if not ports.is_way_back for node in ports.missing]

        with self.changed:
            self.changed.wait_for(lambda: self.network.connected and not missing(), timeout_s)
            return list(dict.fromkeys(missing()))

    def close(self) -> None:
        with self.changed:
            self._is_closed = True
            self.changed.notify_all()
        self.network.close()

    def _keep_in_step(self) -> None:
        with self.changed:
            while not self._is_closed:
                for ports in self.outputs.values():
                    ports.probe()
                self.changed.wait(PROBE_GAP_MS / 1000)

    def _on_event(self, event: NetworkEvent) -> None:
        with self.changed:
            if isinstance(event, BrokerChanged):
                self.changed.notify_all()
                return
            try:
                self._on_message(event)
            except Malformed:
                self.counts["malformed"] += 1

    def _on_message(self, message: MessageArrived) -> None:
        sender, kind, rest = message.address
        if kind != "edge":
            every: list[InputPorts | OutputPorts] = [*self.outputs.values(), *self.inputs.values()]
            for ports in every:
                ports.hear(message)
        elif sender not in self.graph.nodes:
            self.counts["unknown_node"] += 1
        elif own := next((one for one in self.inputs.values() if rest == f"{self.node}/{one.edge}"), None):
            own.hear(message)
        else:
            self.counts["other_graph"] += 1
            if sender not in self._strangers:
                self._strangers.add(sender)
                log.warning("%s: %s is not used: its graph or its cut differs. Give both one file.", self.node, sender)


class _Ports:
    def __init__(self, interface: Interface, edge: str) -> None:
        self._node, self.edge, self._buffer_bytes = interface.node, edge, interface.buffer_bytes
        self._network, self._changed, self.counts = interface.network, interface.changed, interface.counts


@dataclass(eq=False)
class _Outbound:
    server: str
    writer: EdgeWriter
    # Tokens for which there is no credit yet.
    waiting: deque[bytes] = field(default_factory=deque)
    waiting_bytes: int = 0
    # The broker on which the server last answered; None while it is taken for gone.
    broker: int | None = None
    heard_ms: float = 0.0


class OutputPorts(_Ports):
    def __init__(self, interface: Interface, edge: str, tier: str) -> None:
        """To the nodes of that tier."""
        super().__init__(interface, edge)
        graph, boot, order = interface.graph, secrets.token_hex(4), list(interface.graph.tiers)
        self._edges = {node: _Outbound(node, EdgeWriter(boot)) for node in graph.tiers[tier]}
        self._replicates, self._is_way_home = graph.settings.send == "replicate", tier == DEVICE
        self.is_way_back = order.index(tier) < order.index(graph.nodes[self._node])

    @property
    def missing(self) -> list[str]:
        return [one.server for one in self._edges.values() if one.broker is None]

    @property
    def is_cut_off(self) -> bool:
        return not self._live()

    def flush(self, timeout_s: float) -> None:
        """Waits until each live server has seen all that was written. What still waits then is lost."""
        with self._changed:
            self._changed.wait_for(
                lambda: not any(one.waiting or one.writer.unconfirmed for one in self._live()), timeout_s
            )
            self.counts["lost_unsent"] += sum(len(one.waiting) for one in self._edges.values())

    def write(self, token: values.Numbered) -> None:
        message = values.pack(token)
        if len(message) > self._buffer_bytes // 2:
            raise ValueError(f"a token of {len(message):,} bytes is over half of network.buffer_mb")
        with self._changed:
            self._queue(message, [self._edges[token.device]] if self._is_way_home else self._chosen())

    def _live(self) -> list[_Outbound]:
        return [one for one in self._edges.values() if one.broker is not None]

    def _chosen(self) -> list[_Outbound]:
        """The nodes on the way back start after this one, so a token waits for the first of them."""
        return self._live()[: None if self._replicates else 1] or list(self._edges.values())[: self.is_way_back]

    def _queue(self, message: bytes, chosen: list[_Outbound]) -> None:
        self.counts["lost_no_server"] += not chosen
        for edge in chosen:
            edge.waiting.append(message)
            edge.waiting_bytes += len(message)
            while edge.waiting_bytes > self._buffer_bytes or len(edge.waiting) > MAX_WAITING_TOKENS:
                edge.waiting_bytes -= len(edge.waiting.popleft())
                self.counts["lost_no_room"] += 1
            self._send(edge)

    def _send(self, edge: _Outbound) -> None:
        while edge.waiting and edge.broker is not None and (chunks := edge.writer.write(edge.waiting[0])):
            edge.waiting_bytes -= len(edge.waiting.popleft())
            self.counts[f"sent_to_{edge.server}"] += 1
            for chunk in chunks:
                self._publish(edge, chunk)

    def _publish(self, edge: _Outbound, chunk: Chunk) -> None:
        self._network.publish(Publish("edge", f"{edge.server}/{self.edge}", messages.pack(chunk), edge.broker))

    def probe(self) -> None:
        for edge in self._edges.values():
            if edge.broker is not None and now_ms() - edge.heard_ms > SILENCE_MS:
                self._lose(edge)
            if chunk := edge.writer.probe(now_ms()):
                self._publish(edge, chunk)

    def _lose(self, edge: _Outbound) -> None:
        log.info("%s: %s is gone.", self._node, edge.server)
        stranded, edge.waiting, edge.waiting_bytes, edge.broker = edge.waiting, deque(), 0, None
        if self._replicates or self._is_way_home:
            self.counts["lost_unsent"] += len(stranded)
        else:
            for message in stranded:
                self._queue(message, self._chosen())
        self._changed.notify_all()

    def hear(self, message: MessageArrived) -> None:
        if (edge := self._edges.get(message.address.node)) is None:
            return
        if message.address.kind == "status" and message.payload == b"offline" and edge.broker == message.broker:
            self._lose(edge)
        credit = messages.unpack_control(message.payload) if message.address.kind == "control" else None
        if isinstance(credit, Credit) and credit.edge == self.edge and edge.writer.on_credit(credit):
            if edge.broker is None:
                log.info("%s: %s is online.", self._node, edge.server)
                edge.broker = message.broker
            edge.heard_ms = now_ms()
            self._send(edge)
            self._changed.notify_all()


class InputPorts(_Ports):
    """Tokens are read in the order in which they came. Credit gives each sender the same share of the buffer."""

    def __init__(self, interface: Interface, edge: str, tier: str) -> None:
        """From the nodes of that tier."""
        super().__init__(interface, edge)
        graph = interface.graph
        self._readers = EdgeReaders(graph.tiers[tier], self._buffer_bytes, self.counts)
        self._devices = frozenset(graph.devices)
        self._arrived: deque[tuple[str, int, bytes]] = deque()
        self._is_draining = False
        # By device: the run and the index of the last token that was read.
        self.latest: dict[str, tuple[str, int]] = {}

    def drain(self) -> None:
        """`read` gives what has arrived, and then None."""
        with self._changed:
            self._is_draining = True
            self._changed.notify_all()

    def read(self) -> values.Numbered | None:
        """The next token from any sender, with its device. A silent one holds up none of the others."""
        while True:
            with self._changed:
                while not self._arrived and not self._is_draining:
                    self._changed.wait()
                if not self._arrived:
                    return None
                sender, broker, message = self._arrived.popleft()
                self._readers.release(sender, len(message))
                self._grant(sender, broker)
            try:
                token = values.unpack(message)
            except Malformed:
                token = None
            with self._changed:
                if token := self._checked(sender, token):
                    return token

    def _checked(self, sender: str, token: values.Numbered | None) -> values.Numbered | None:
        """Replicas each pass an iteration on. The first counts, so a device's tokens stay single and in order."""
        if token and sender in self._devices:
            token = structs.replace(token, device=sender)
        if not token or token.device not in self._devices:
            self.counts["malformed"] += 1
            return None
        self.counts[f"read_from_{sender}"] += 1
        boot, index = self.latest.get(token.device, ("", -1))
        if token.boot and token.boot == boot and token.index <= index:
            self.counts["repeated"] += 1
            return None
        self.latest[token.device] = token.boot, token.index
        self._changed.notify_all()
        return token

    def _grant(self, sender: str, broker: int) -> None:
        if self._readers.credit_is_due(sender) and (credit := self._readers.credit(sender, name=self.edge)):
            self._network.publish(Publish("control", sender, messages.pack(credit), broker))

    def hear(self, message: MessageArrived) -> None:
        sender, kind, _ = message.address
        if sender not in self._readers:
            self.counts["unknown_node"] += kind == "edge"
        elif kind == "status" and message.payload == b"offline":
            self._readers.close(sender)
        elif kind == "edge" and not self._is_draining:
            if whole := self._readers.read(sender, messages.unpack(message.payload, Chunk)):
                self._arrived.append((sender, message.broker, whole))
                self._changed.notify_all()
            self._grant(sender, message.broker)
