"""What passes between a program and its brokers: outgoing and incoming messages, and changes of a connection."""

from dataclasses import dataclass

from edgenet.fabric.wire.topics import Address, TopicKind

# These kinds use a second connection to each broker, so that gossip, credit and answers never wait behind them.
BULK = ("work", "edge", "input", "offer", "preview")


@dataclass(slots=True)
class Publish:
    """A message for this node's topic of that `kind`. If `broker` is None, the message goes to every broker."""

    kind: TopicKind
    to: str
    payload: bytes
    broker: int | None = None


@dataclass(slots=True)
class MessageArrived:
    address: Address
    payload: bytes
    broker: int = 0


@dataclass(slots=True)
class BrokerChanged:
    broker: int
    connected: bool


NetworkEvent = MessageArrived | BrokerChanged
