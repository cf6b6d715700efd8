"""A node's interface ports over MQTT, on the agents' edge driver. A write never blocks and may be lost."""

import logging
import random
import secrets
import threading
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import structs

from edgenet.clock import now_ms
from edgenet.fabric.edge.driver import PROBE_GAP_MS, EdgeReaders, EdgeWriter
from edgenet.fabric.edge.emulated import Emulation
from edgenet.fabric.topology.brokers import BrokerAddress
from edgenet.fabric.topology.fleet import SMALL_FLEET
from edgenet.fabric.topology.schema import Emulate
from edgenet.fabric.transport.client.network import Network
from edgenet.fabric.wire import messages, values
from edgenet.fabric.wire.envelopes import MessageArrived, NetworkEvent
from edgenet.fabric.wire.messages import Credit
from edgenet.fabric.wire.tensors import Malformed
from edgenet.research.dataflow.network import NetworkGraph
from edgenet.research.dataflow.schema import DEVICE
from edgenet.research.dataflow.wiring import Channel

# A server counts as gone when it has left probes unanswered for this long.
SILENCE_MS = 2500.0
MAX_WAITING_TOKENS = 10_000

log = logging.getLogger("edgenet")


class Interface:
    """One node's connections, and the node's ports at each cut."""

    def __init__(self, name: str, graph: NetworkGraph, node: str, edges: Mapping[Channel, str]) -> None:
        """`edges` gives each cut's name in topics. The names depend on the graph, so different graphs never mix."""
        settings, tier, is_small = graph.settings, graph.nodes[node], len(graph.nodes) <= SMALL_FLEET
        brokers = list(dict.fromkeys(map(BrokerAddress.parse, settings.brokers)))
        self.graph, self.node, self.buffer_bytes = graph, node, int(settings.buffer_mb * 2**20)
        self.changed = threading.Condition()
        self.counts: Counter[str] = Counter()
        self._is_closed, self._warned_senders = False, set[str]()
        emulation = Emulation(Emulate(**structs.asdict(settings.emulate)), random.Random())
        self.network = Network(name, node, brokers, self._on_event, hears_all=is_small, emulation=emulation)
        if not is_small:
            self.network.follow([other for other, own in graph.nodes.items() if own != tier])
        ends = {cut: graph.tiers_at(cut) for cut in graph.cuts}
        self.outputs = {cut: OutputPorts(self, edges[cut], far) for cut, (near, far) in ends.items() if near == tier}
        self.inputs = {cut: InputPorts(self, near) for cut, (near, far) in ends.items() if far == tier}
        self._inputs_by_topic = {f"{node}/{edges[cut]}": ports for cut, ports in self.inputs.items()}

    def start(self) -> None:
        self.network.start()
        if self.outputs:
            threading.Thread(target=self._probe_servers, name="probes", daemon=True).start()

    def wait_for_peers(self, timeout_s: float) -> list[str]:
        """Waits for a broker, and for the nodes of the tiers ahead. Returns the nodes that are still missing."""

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

    def _probe_servers(self) -> None:
        with self.changed:
            while not self._is_closed:
                for ports in self.outputs.values():
                    ports.probe()
                self.changed.wait(PROBE_GAP_MS / 1000)

    def _on_event(self, event: NetworkEvent) -> None:
        with self.changed:
            try:
                if isinstance(event, MessageArrived):
                    self._on_message(event)
                else:
                    self.changed.notify_all()
            except Malformed:
                self.counts["malformed"] += 1

    def _on_message(self, message: MessageArrived) -> None:
        sender, kind, rest = message.address
        if kind == "control" and isinstance(credit := messages.unpack_control(message.payload), Credit):
            for output in self.outputs.values():
                output.on_credit(sender, credit, message.broker)
        elif kind == "status" and message.payload == b"offline":
            for output in self.outputs.values():
                output.on_offline(sender, message.broker)
            for ports in self.inputs.values():
                ports.readers.close(sender)
        elif kind == "edge" and sender not in self.graph.nodes:
            self.counts["unknown_node"] += 1
        elif kind == "edge" and (own := self._inputs_by_topic.get(rest)):
            own.on_chunk(message)
        elif kind == "edge":
            self.counts["other_graph"] += 1
            if sender not in self._warned_senders:
                self._warned_senders.add(sender)
                text = "%s: %s is not used: its graph, its cut or its protocol differs. Give both one file and release."
                log.warning(text, self.node, sender)


@dataclass(eq=False)
class _Outbound:
    server: str
    writer: EdgeWriter
    # Tokens for which there is no credit yet.
    waiting: deque[bytes] = field(default_factory=deque)
    waiting_bytes: int = 0
    # The broker on which the server answered. None while the server counts as gone.
    broker: int | None = None


class OutputPorts:
    """The ports at one cut, towards each node of the next tier."""

    def __init__(self, interface: Interface, edge: str, tier: str) -> None:
        self._node, self._buffer_bytes = interface.node, interface.buffer_bytes
        self._changed, self._counts = interface.changed, interface.counts
        graph, stream, order = interface.graph, secrets.token_hex(8), list(interface.graph.tiers)
        self._edges = {
            node: _Outbound(node, EdgeWriter(stream, "edge", f"{node}/{edge}", interface.network.publish))
            for node in graph.tiers[tier]
        }
        self._replicates, self._is_way_home = graph.settings.send == "replicate", tier == DEVICE
        self.is_way_back = order.index(tier) < order.index(graph.nodes[self._node])

    @property
    def missing(self) -> list[str]:
        return [one.server for one in self._edges.values() if one.broker is None]

    @property
    def is_cut_off(self) -> bool:
        return not self._live()

    def flush(self, timeout_s: float) -> None:
        """Waits until each live server has confirmed all tokens. Tokens still queued at the timeout count as lost."""
        with self._changed:
            self._changed.wait_for(
                lambda: not any(one.waiting or one.writer.unconfirmed for one in self._live()), timeout_s
            )
            self._counts["lost_unsent"] += sum(len(one.waiting) for one in self._edges.values())

    def write(self, token: values.Numbered) -> None:
        message = values.pack(token)
        if len(message) > self._buffer_bytes // 2:
            raise ValueError(f"a token of {len(message):,} bytes is over half of network.buffer_mb")
        with self._changed:
            self._queue(message, [self._edges[token.device]] if self._is_way_home else self._chosen())

    def _live(self) -> list[_Outbound]:
        return [one for one in self._edges.values() if one.broker is not None]

    def _chosen(self) -> list[_Outbound]:
        if live := self._live():
            return live if self._replicates else live[:1]
        # Nodes on the return path start later than this node, so the token is queued for the first of them.
        return list(self._edges.values())[:1] if self.is_way_back else []

    def _queue(self, message: bytes, chosen: list[_Outbound]) -> None:
        if not chosen:
            self._counts["lost_no_server"] += 1
        for edge in chosen:
            edge.waiting.append(message)
            edge.waiting_bytes += len(message)
            while edge.waiting_bytes > self._buffer_bytes or len(edge.waiting) > MAX_WAITING_TOKENS:
                edge.waiting_bytes -= len(edge.waiting.popleft())
                self._counts["lost_no_room"] += 1
            self._send(edge)

    def _send(self, edge: _Outbound) -> None:
        while edge.waiting and edge.broker is not None and edge.writer.write(edge.waiting[0], edge.broker):
            edge.waiting_bytes -= len(edge.waiting.popleft())
            self._counts[f"sent_to_{edge.server}"] += 1

    def probe(self) -> None:
        for edge in self._edges.values():
            if edge.broker is not None and now_ms() - edge.writer.asked_ms > SILENCE_MS:
                self._lose(edge)
            edge.writer.probe(now_ms(), edge.broker)

    def _lose(self, edge: _Outbound) -> None:
        log.info("%s: %s is gone.", self._node, edge.server)
        stranded, edge.waiting, edge.waiting_bytes, edge.broker = edge.waiting, deque(), 0, None
        if self._replicates or self._is_way_home:
            self._counts["lost_unsent"] += len(stranded)
        else:
            for message in stranded:
                self._queue(message, self._chosen())
        self._changed.notify_all()

    def on_offline(self, server: str, broker: int) -> None:
        if (edge := self._edges.get(server)) and edge.broker == broker:
            self._lose(edge)

    def on_credit(self, server: str, credit: Credit, broker: int) -> None:
        if (edge := self._edges.get(server)) and edge.writer.on_credit(credit):
            if edge.broker is None:
                log.info("%s: %s is online.", self._node, edge.server)
                edge.broker = broker
            self._send(edge)
            self._changed.notify_all()


class InputPorts:
    """The ports at one cut, from each node of the tier before. Tokens are read in the order of their arrival."""

    def __init__(self, interface: Interface, tier: str) -> None:
        self._changed, self._counts, graph = interface.changed, interface.counts, interface.graph
        self.readers = EdgeReaders(graph.tiers[tier], interface.buffer_bytes, self._counts, interface.network.publish)
        self._devices = frozenset(graph.devices)
        # The sender and the bytes of each token that waits to be read.
        self._arrived: deque[tuple[str, bytes]] = deque()
        self._is_draining = False
        # By device: the run and the index of the last token that was read.
        self.latest: dict[str, tuple[str, int]] = {}

    def drain(self) -> None:
        """From now on, `read` returns the tokens that have arrived, and then None."""
        with self._changed:
            self._is_draining = True
            self._changed.notify_all()

    def read(self) -> values.Numbered | None:
        """Returns the next token from any sender, with its device. A silent sender holds up no other sender."""
        while True:
            with self._changed:
                while not self._arrived and not self._is_draining:
                    self._changed.wait()
                if not self._arrived:
                    return None
                sender, message = self._arrived.popleft()
                self.readers.release(sender, len(message))
                self.readers.grant(sender)
            try:
                token = values.unpack(message)
            except Malformed:
                token = None
            with self._changed:
                if token := self._checked(sender, token):
                    return token

    def _checked(self, sender: str, token: values.Numbered | None) -> values.Numbered | None:
        """Returns the token, or None if it is malformed or repeated.

        Every replica forwards each iteration. Only the first copy is kept, so a device's tokens stay in order.
        """
        if token and sender in self._devices:
            token = structs.replace(token, device=sender)
        if not token or token.device not in self._devices:
            self._counts["malformed"] += 1
            return None
        self._counts[f"read_from_{sender}"] += 1
        boot, index = self.latest.get(token.device, ("", -1))
        if token.boot and token.boot == boot and token.index <= index:
            self._counts["repeated"] += 1
            return None
        self.latest[token.device] = token.boot, token.index
        self._changed.notify_all()
        return token

    def on_chunk(self, arrived: MessageArrived) -> None:
        if not self._is_draining and (read := self.readers.read(arrived)):
            sender, (message, _) = arrived.address.node, read
            self._arrived.append((sender, message))
            self.readers.grant(sender)
            self._changed.notify_all()
