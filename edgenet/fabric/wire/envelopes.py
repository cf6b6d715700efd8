"""What passes between a program and its brokers: a message on its way out or in, and the news of a connection."""

from dataclasses import dataclass

from edgenet.fabric.wire.topics import Address, TopicKind

# These travel on a second connection to each broker, so that gossip, credit and answers never wait behind them.
BULK = ("work", "edge", "input", "offer", "preview")


@dataclass(slots=True)
class Publish:
    """On this node's topic of that kind, through one broker or, with None, through all."""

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
