"""A node's interface ports over MQTT, on the edges that agents use: a write never blocks, a read may yield nothing."""

import contextlib
import logging
import random
import secrets
import threading
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from edgenet.clock import now_ms
from edgenet.dataflow.network import NetworkGraph
from edgenet.edge.emulated import Emulation
from edgenet.edge.reader import EdgeReaders
from edgenet.edge.writer import IDLE_PROBE_GAP_MS, PROBE_GAP_MS, EdgeWriter
from edgenet.topology.brokers import BrokerAddress
from edgenet.topology.fleet import SMALL_FLEET
from edgenet.topology.schema import Emulate
from edgenet.transport.client.network import Network
from edgenet.wire import messages, values
from edgenet.wire.envelopes import BrokerChanged, MessageArrived, NetworkEvent, Publish
from edgenet.wire.messages import Chunk, Credit
from edgenet.wire.tensors import Malformed

# A server answers each probe, so one that has missed a few is taken for gone.
SILENCE_MS = 2.5 * IDLE_PROBE_GAP_MS
MAX_WAITING_TOKENS = 10_000

log = logging.getLogger("edgenet")


class _Ports:
    def __init__(self, name: str, graph: NetworkGraph, node: str, edge: str) -> None:
        """`edge` names the edge in topics. It changes with the graph, so that nodes with different ones never mix."""
        settings = graph.settings
        brokers = list(dict.fromkeys(map(BrokerAddress.parse, settings.brokers)))
        is_small = len(graph.devices) + len(graph.servers) <= SMALL_FLEET
        self._node, self._edge, self._buffer_bytes = node, edge, int(settings.buffer_mb * 2**20)
        self._changed = threading.Condition()
        self._is_closed = False
        self.counts: Counter[str] = Counter()
        emulation = Emulation(Emulate(**structs.asdict(settings.emulate)), random.Random())
        self._network = Network(name, node, brokers, self._on_event, hears_all=is_small, emulation=emulation)
        if not is_small:
            self._network.follow(graph.devices if node in graph.servers else graph.servers)

    def start(self) -> None:
        self._network.start()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._network.close()

    def _on_event(self, event: NetworkEvent) -> None:
        with self._changed:
            if isinstance(event, BrokerChanged):
                self._changed.notify_all()
                return
            try:
                self._on_message(event)
            except Malformed:
                self.counts["malformed"] += 1

    def _on_message(self, message: MessageArrived) -> None:
        raise NotImplementedError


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
    def __init__(self, name: str, graph: NetworkGraph, node: str, edge: str) -> None:
        super().__init__(name, graph, node, edge)
        boot = secrets.token_hex(4)
        self._edges = {one.server: _Outbound(one.server, EdgeWriter(boot)) for one in graph.edges if one.device == node}
        self._replicates = graph.settings.send == "replicate"
        self._index = 0

    def start(self) -> None:
        super().start()
        threading.Thread(target=self._keep_in_step, name="probes", daemon=True).start()

    def wait_for_servers(self, timeout_s: float) -> list[str]:
        """Returns the ones that are still missing."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._live()) == len(self._edges), timeout_s)
            return [one.server for one in self._edges.values() if one.broker is None]

    def flush(self, timeout_s: float) -> None:
        """Waits until each live server has seen all that was written. What still waits then is lost."""
        with self._changed:
            self._changed.wait_for(
                lambda: not any(one.waiting or one.writer.unconfirmed for one in self._live()), timeout_s
            )
            self.counts["lost_unsent"] += sum(len(one.waiting) for one in self._edges.values())

    def write(self, token: Any) -> None:
        message = values.pack(values.Numbered(self._index, token))
        if len(message) > self._buffer_bytes // 2:
            raise ValueError(f"a token of {len(message):,} bytes is over half of network.buffer_mb")
        with self._changed:
            self._index += 1
            self._route(message)

    def _live(self) -> list[_Outbound]:
        return [one for one in self._edges.values() if one.broker is not None]

    def _route(self, message: bytes) -> None:
        chosen = self._live()[: None if self._replicates else 1]
        self.counts["lost_no_server"] += not chosen
        for edge in chosen:
            edge.waiting.append(message)
            edge.waiting_bytes += len(message)
            while edge.waiting_bytes > self._buffer_bytes or len(edge.waiting) > MAX_WAITING_TOKENS:
                edge.waiting_bytes -= len(edge.waiting.popleft())
                self.counts["lost_no_room"] += 1
            self._send(edge)

    def _send(self, edge: _Outbound) -> None:
        while edge.waiting and (chunks := edge.writer.write(edge.waiting[0])):
            edge.waiting_bytes -= len(edge.waiting.popleft())
            self.counts[f"sent_to_{edge.server}"] += 1
            for chunk in chunks:
                self._publish(edge, chunk)

    def _publish(self, edge: _Outbound, chunk: Chunk) -> None:
        self._network.publish(Publish("edge", f"{edge.server}/{self._edge}", messages.pack(chunk), edge.broker))

    def _keep_in_step(self) -> None:
        with self._changed:
            while not self._is_closed:
                for edge in self._edges.values():
                    if edge.broker is not None and now_ms() - edge.heard_ms > SILENCE_MS:
                        self._lose(edge)
                    if chunk := edge.writer.probe(now_ms()):
                        self._publish(edge, chunk)
                self._changed.wait(PROBE_GAP_MS / 1000)

    def _lose(self, edge: _Outbound) -> None:
        log.info("%s: %s is gone.", self._node, edge.server)
        stranded, edge.waiting, edge.waiting_bytes, edge.broker = edge.waiting, deque(), 0, None
        if self._replicates:
            self.counts["lost_unsent"] += len(stranded)
        else:
            for message in stranded:
                self._route(message)
        self._changed.notify_all()

    def _on_message(self, message: MessageArrived) -> None:
        if (edge := self._edges.get(message.address.node)) is None:
            return
        if message.address.kind == "status" and message.payload == b"offline" and edge.broker == message.broker:
            self._lose(edge)
        credit = messages.unpack_control(message.payload) if message.address.kind == "control" else None
        if isinstance(credit, Credit) and credit.edge == self._edge and edge.writer.on_credit(credit):
            if edge.broker is None:
                log.info("%s: %s is online.", self._node, edge.server)
                edge.broker = message.broker
            edge.heard_ms = now_ms()
            self._send(edge)
            self._changed.notify_all()


class InputPorts(_Ports):
    """Tokens are read in the order in which they came. Credit gives each device the same share of the buffer."""

    def __init__(self, name: str, graph: NetworkGraph, node: str, edge: str) -> None:
        super().__init__(name, graph, node, edge)
        senders = [one.device for one in graph.edges if one.server == node]
        self._readers = EdgeReaders(senders, self._buffer_bytes, self.counts)
        self._arrived: deque[tuple[str, int, bytes]] = deque()
        self._is_draining = False
        self._strangers: set[str] = set()

    def wait_for_broker(self, timeout_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._network.connected, timeout_s)

    def drain(self) -> None:
        """`read` gives what has arrived, and then None."""
        with self._changed:
            self._is_draining = True
            self._changed.notify_all()

    def read(self) -> tuple[str, values.Numbered] | None:
        """The next token from any device, and that device. A silent one holds up none of the others."""
        while True:
            with self._changed:
                while not self._arrived and not self._is_draining:
                    self._changed.wait()
                if not self._arrived:
                    return None
                device, broker, message = self._arrived.popleft()
                self._readers.release(device, len(message))
                self._grant(device, broker)
            with contextlib.suppress(Malformed):
                numbered = values.unpack(message)
                self.counts[f"read_from_{device}"] += 1
                return device, numbered
            self.counts["malformed"] += 1

    def _grant(self, device: str, broker: int) -> None:
        if self._readers.credit_is_due(device) and (credit := self._readers.credit(device, name=self._edge)):
            self._network.publish(Publish("control", device, messages.pack(credit), broker))

    def _on_message(self, message: MessageArrived) -> None:
        device, kind, rest = message.address
        if device not in self._readers:
            self.counts["unknown_node"] += kind == "edge"
        elif kind == "status" and message.payload == b"offline":
            self._readers.close(device)
        elif kind == "edge" and rest != f"{self._node}/{self._edge}":
            self.counts["other_graph"] += 1
            if device not in self._strangers:
                self._strangers.add(device)
                log.warning("%s: %s is not used: its graph or its cut differs. Give both one file.", self._node, device)
        elif kind == "edge" and not self._is_draining:
            if whole := self._readers.read(device, messages.unpack(message.payload, Chunk)):
                self._arrived.append((device, message.broker, whole))
                self._changed.notify_all()
            self._grant(device, message.broker)
