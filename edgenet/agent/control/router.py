"""Routes operators' messages and bundle transfers: first through the consent gate, and then to their handler."""

from functools import partial

from edgenet.agent.control.consent import OrderGate
from edgenet.agent.control.leases import Body, LeaseHolder, OrderHandler
from edgenet.agent.control.reconciler import Reconciler
from edgenet.agent.control.thread import ControlThread
from edgenet.agent.threads import SerialThread
from edgenet.errors import EdgenetError
from edgenet.fabric.transport.client.network import Network
from edgenet.fabric.wire.envelopes import BrokerChanged, MessageArrived, Publish
from edgenet.fabric.wire.messages import pack, unpack_json
from edgenet.fabric.wire.order_envelope import Order, OrderHeader, Reply
from edgenet.fabric.wire.stored_orders import unpack_orders
from edgenet.fabric.wire.tensors import Malformed
from edgenet.fabric.wire.topics import FILES, OPERATOR
from edgenet.release import VERSION

MAX_WAITING_PIECES = 256


class OrderRouter:
    def __init__(
        self, node: str, gate: OrderGate, network: Network, thread: ControlThread, lending: SerialThread
    ) -> None:
        """Transfers run on `lending`, because their disk may hang, and `thread` may be waiting for a piece."""
        self._node, self._gate, self._network, self._thread = node, gate, network, thread
        self._lending = lending
        self._holders: dict[type, LeaseHolder] = {}
        # Only a node that has a topology file follows standing orders.
        self.reconciler: Reconciler | None = None

    def add(self, kind: type[Body], handler: OrderHandler[Body]) -> None:
        self._holders[kind] = LeaseHolder(handler, self._thread, self._reply)

    @staticmethod
    def takes(message: MessageArrived) -> bool:
        sender, kind, rest = message.address
        return sender == OPERATOR or (kind == "control" and rest.endswith(FILES))

    def on_broker(self, change: BrokerChanged) -> None:
        self._gate.forget(change.broker)
        if self.reconciler and change.connected:
            self.reconciler.expect_standing(change.broker)

    def hear(self, message: MessageArrived) -> None:
        (sender, kind, _), payload, broker = message.address, message.payload, message.broker
        is_admitted = self._gate.admits(broker)
        refusal = self._gate.refusal(broker) if payload and not is_admitted else None
        try:
            if kind not in ("control", "standing") and (is_admitted or refusal):
                self._on_order(payload, broker, refusal)
            elif is_admitted and self.reconciler and kind == "control":
                if len(self._lending) < MAX_WAITING_PIECES:  # The other side asks again for a dropped piece.
                    self._lending.put(partial(self._on_transfer, self.reconciler, sender, payload, broker))
            elif is_admitted and self.reconciler and payload:
                self.reconciler.on_standing(unpack_orders(payload), broker)
        except Malformed:
            self._network.counts["malformed_order"] += 1

    def _on_transfer(self, reconciler: Reconciler, sender: str, payload: bytes, broker: int) -> None:
        try:
            reconciler.transfers.hear(sender, payload, broker)
        except Malformed:
            self._network.counts["malformed_order"] += 1

    def _on_order(self, payload: bytes, broker: int, refusal: str | None) -> None:
        header = unpack_json(payload, OrderHeader)
        if header.node not in (None, self._node):
            return
        try:
            if refusal:
                raise EdgenetError(refusal)
            order = unpack_json(payload, Order)
            if not (holder := self._holders.get(type(order.body))):
                raise EdgenetError("it belongs to `edgenet run`, which takes no standing orders.")
            holder.hear(order, broker)
            return
        except Malformed:
            self._network.counts["malformed_order"] += 1
            refusal = f"it runs edgenet {VERSION}, and cannot read this order. Use one release on every machine."
        except EdgenetError as error:
            refusal = str(error)
        self._reply(Reply(id=header.id, phase="done" if header.lease_ms else "ended", refused=refusal))

    def _reply(self, reply: Reply) -> None:
        self._network.publish(Publish("control", OPERATOR, pack(reply)))
