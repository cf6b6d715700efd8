"""Reads pictures that another program publishes over MQTT, on the fleet's brokers or on another broker."""

import queue
import ssl
import threading
from urllib.parse import unquote

from edgenet.agent.readers.payloads import picture_in
from edgenet.agent.readers.reader import Reader, Taker
from edgenet.agent.readings import Readings
from edgenet.bundle.inputs import NoRoom, TooLarge
from edgenet.clock import now_ms
from edgenet.errors import EdgenetError, InputError
from edgenet.fabric.topology.brokers import BrokerAddress
from edgenet.fabric.topology.schema import Stream
from edgenet.fabric.topology.streams import MAX_CAMERAS, PROTOCOL_ROOT, has_wildcard
from edgenet.fabric.transport.client.connection import Connection
from edgenet.fabric.transport.client.network import MAX_BULK_PACKET
from edgenet.fabric.transport.client.paho_client import Oversized
from edgenet.fabric.transport.security.credentials import Credentials

# The limit on the messages that the stream's thread has not read yet.
MAX_UNREAD_BYTES = 64 << 20


def other_broker(name: str, url: str) -> tuple[BrokerAddress, Credentials]:
    scheme, _, rest = url.partition("://")
    login, _, host = rest.rpartition("@")
    user, _, password = map(unquote, login.partition(":"))
    try:
        address = BrokerAddress.parse(f"{scheme}://{host}")
    except ValueError:
        raise InputError(f"The stream {name} needs a url like mqtt://HOST:1883, with the topic apart.") from None
    return address, Credentials(ssl.create_default_context(), (user, password or None) if user else None, None)


class TopicReader(Reader):
    gives_stills = True

    def __init__(
        self, name: str, keys: Stream, url: str, core: Readings, taker: Taker, login: Credentials | None
    ) -> None:
        super().__init__(name, keys, url, core, taker)
        self._fleets_brokers, self._cameras = (core.topology.brokers, login), set[str]()
        # Messages for the stream's thread, as unwrapping a picture is too slow for the I/O thread. None ends the
        # stream.
        self._unread: queue.SimpleQueue[tuple[str, bytes | EdgenetError, float] | None] = queue.SimpleQueue()
        self._unread_bytes, self._sizing = 0, threading.Lock()

    def stop(self) -> None:
        super().stop()
        self._unread.put(None)

    def read(self) -> None:
        brokers, login = self._fleets_brokers
        if self._url:
            address, login = other_broker(self._name, self._url)
            brokers = [address]
        self._connections = [
            Connection(broker, [self._keys.topic], self._on_message, self._on_change, None, login, MAX_BULK_PACKET)
            for broker in brokers
        ]
        for connection in self._connections:
            connection.start()
        while message := self._unread.get():
            self._take(*message)
        for connection in self._connections:
            connection.close()

    def _camera_of(self, name: str) -> str:
        """Treats each topic that a wildcard matches as a camera, so that cameras do not displace each other."""
        if len(self._cameras) < MAX_CAMERAS:
            self._cameras.add(name)
        return f"{self._name} ({name})" if name in self._cameras and has_wildcard(self._keys.topic) else ""

    def _on_change(self) -> None:
        if any(one.up for one in self._connections):
            self._report("")
        elif all(one.problem for one in self._connections):
            self._report(f"its broker cannot be reached ({self._connections[0].problem})")

    def _on_message(self, topic: str, payload: bytes, is_retained: bool) -> None:
        """Ignores retained pictures, which may be old, and empty messages, which only clear a retained one."""
        # A filter such as `#` also matches the fleet's own messages.
        if is_retained or topic.startswith(PROTOCOL_ROOT) or not (payload or isinstance(payload, Oversized)):
            return
        with self._sizing:
            if isinstance(payload, Oversized):
                self._unread.put((topic, TooLarge(payload.size), now_ms()))
            elif self._unread_bytes >= MAX_UNREAD_BYTES:
                self._unread.put((topic, NoRoom("pictures come faster than the node can read them"), now_ms()))
            else:
                self._unread_bytes += len(payload)
                self._unread.put((topic, payload, now_ms()))

    def _take(self, topic: str, payload: bytes | EdgenetError, at_ms: float) -> None:
        picture, fault = None, payload if isinstance(payload, EdgenetError) else None
        if isinstance(payload, bytes):
            with self._sizing:
                self._unread_bytes -= len(payload)
            try:
                picture = picture_in(payload, self._keys.field)
            except InputError as error:
                fault = error
        self._hand_over(topic, picture, at_ms, fault=fault)
