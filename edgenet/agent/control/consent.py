"""What a node's own file must allow before an order is followed. No order can change these keys."""

import logging

from edgenet.bundle.manifest import Bundle
from edgenet.errors import InputError
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.transport.security.credentials import Credentials
from edgenet.fabric.transport.security.trust import is_trusted

log = logging.getLogger("edgenet")


def require_consent(topology: Topology, node: str, pushed: Bundle) -> None:
    """Refuses a pushed model with raw outputs. Such a model could copy its input, and so publish every picture."""
    if not pushed.manifest.labels and node in topology.sources and not topology.file.outputs.allow_pushed_tensors:
        raise InputError(
            f"the pushed model {pushed.model_id} gives raw tensors, which could carry the pictures to anyone who reads "
            "the results. To accept it, set outputs.allow_pushed_tensors = true in the node's own file."
        )


class OrderGate:
    """Rejects orders that come through a broker which anyone can use."""

    def __init__(self, topology: Topology, node: str, login: Credentials | None) -> None:
        self._topology, self._node, self._login = topology, node, login
        # By broker. A restarted broker may listen on other addresses, so each new connection is checked again.
        self._is_trusted: dict[int, bool] = {}
        self._has_warned = False

    def forget(self, broker: int) -> None:
        self._is_trusted.pop(broker, None)

    def admits(self, broker: int) -> bool:
        topology = self._topology
        if (known := self._is_trusted.get(broker)) is None:
            known = topology.file.allow_anonymous_orders or is_trusted(topology.brokers[broker], self._login)
            self._is_trusted[broker] = known
        return known

    def refusal(self, broker: int) -> str | None:
        """Returns why an order was rejected, or None if the operator can reach this node through another broker."""
        if any(map(self.admits, range(len(self._topology.brokers)))):
            return None
        text = (
            f"it takes no orders through {self._topology.brokers[broker]}, which anyone on the network can use. Secure "
            "the broker with `edgenet broker init`, or set allow_anonymous_orders = true in the node's own file."
        )
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s: %s", self._node, text)
        return text
