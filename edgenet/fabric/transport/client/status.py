"""Publishes a node's retained `online` status on one broker, so that the status cannot outlast the node for long.

The MQTT will covers a node that dies. But a broker that is down at that moment restores `online` from its disk. So the
node repeats `online`, and tells a broker that speaks MQTT 5 to expire each copy soon.
"""

from edgenet.fabric.transport.client.connection import Connection
from edgenet.fabric.transport.security.credentials import Credentials

REPEAT_S, EXPIRY_S = 10, 30


class Status:
    def __init__(self, main: Connection, topic: str, login: Credentials | None) -> None:
        """`main` is the connection that has the will. It keeps to MQTT 3.1.1, which every broker speaks."""
        self._main, self._topic, self._login = main, topic, login
        self._expiring: Connection | None = None

    def announce(self) -> None:
        """Publishes `online`. Call this after connecting, or after the broker has sent an old connection's will."""
        self._main.publish(self._topic, b"online", retain=True)
        self.close()
        broker = self._main.broker
        self._expiring = Connection(broker, [], lambda *_: None, self._on_change, None, self._login, expiry_s=EXPIRY_S)
        self._expiring.start()

    def _on_change(self) -> None:
        if (expiring := self._expiring) and expiring.up:
            self.repeat()
        elif expiring and expiring.failure.is_refusal:
            expiring.close()

    def repeat(self) -> None:
        expiring = self._expiring
        if self._main.up and expiring and not expiring.publish(self._topic, b"online", retain=True):
            self._main.publish(self._topic, b"online")

    def close(self) -> None:
        expiring, self._expiring = self._expiring, None
        if expiring:
            expiring.close()
