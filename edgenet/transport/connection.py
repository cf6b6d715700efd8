"""One connection to one broker, which keeps coming back and never lets its own backlog grow without bound."""

import contextlib
import logging
import secrets
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from paho.mqtt import client as mqtt
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from edgenet.errors import EdgenetError
from edgenet.topology.brokers import BrokerAddress

KEEPALIVE_S = 20
RECONNECT_S = 1
CONNECT_S = 6
# paho queues QoS 0 without limit, however slow the link is.
MAX_UNSENT_BYTES = 48 << 20
_BYTES_PER_ENTRY = 2048

log = logging.getLogger("edgenet")

OnMessage = Callable[[str, bytes, bool], None]
OnChange = Callable[[], None]


class Connection:
    """Callbacks run on the connection's own thread. `on_message` gets the topic, the payload and the retain flag."""

    def __init__(
        self,
        broker: BrokerAddress,
        filters: Sequence[str],
        on_message: OnMessage,
        on_change: OnChange,
        will: tuple[str, bytes] | None = None,
    ) -> None:
        self.broker = broker
        # True once the subscriptions stand. Until then, `problem` says why the last attempt failed.
        self.up = False
        self.problem = ""
        self._filters, self._on_message, self._on_change, self._will = filters, on_message, on_change, will
        self._unsent: deque[tuple[mqtt.MQTTMessageInfo, int]] = deque()
        self._unsent_bytes = 0
        self._lock = threading.Lock()
        self._closed = threading.Event()
        # Random, because a broker evicts a client whose id comes again, and cloned boards share their host name.
        self._client = client = mqtt.Client(CallbackAPIVersion.VERSION2, f"edgenet{secrets.token_hex(8)}")
        client.reconnect_delay_set(RECONNECT_S, RECONNECT_S)
        client.on_socket_open = self._on_socket_open
        client.on_connect = self._on_connect
        client.on_connect_fail = self._on_connect_fail
        client.on_subscribe = self._on_subscribe
        client.on_disconnect = self._on_disconnect
        client.on_message = self._on_publish
        if will:
            client.will_set(*will, retain=True)
        if broker.tls:
            client.tls_set()

    def start(self) -> None:
        self._client.connect_async(self.broker.host, self.broker.port, KEEPALIVE_S)
        self._client.loop_start()

    def publish(self, topic: str, payload: bytes, retain: bool = False) -> bool:
        """Never blocks. False if the message was dropped here."""
        with self._lock:
            while self._unsent and _has_left(self._unsent[0][0]):
                self._unsent_bytes -= self._unsent.popleft()[1]
            size = len(payload) + _BYTES_PER_ENTRY
            if not self.up or self._unsent_bytes + size > MAX_UNSENT_BYTES:
                return False
            info = self._client.publish(topic, payload, retain=retain)
            self._unsent.append((info, size))
            self._unsent_bytes += size
            return not info.rc

    def close(self) -> None:
        """Sends what is queued and then the will, which a broker omits after a goodbye. Waits a second at most."""
        self._on_change, self._on_message = lambda: None, lambda *_: None
        if self._will:
            self.publish(*self._will, retain=True)
        was_up, self.up = self.up, False
        self._closed.clear()
        self._client.disconnect()
        # `loop_stop` waits without limit for a thread that may be stuck on a dead link.
        threading.Thread(target=self._stop_loop, daemon=True).start()
        if was_up:
            self._closed.wait(1)

    def _stop_loop(self) -> None:
        with contextlib.suppress(AttributeError):  # paho forgets a thread that ends while it is being stopped.
            self._client.loop_stop()

    def _on_socket_open(self, _client: mqtt.Client, _data: object, sock: Any) -> None:
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Nagle adds 40 ms to a small message.

    def _on_connect(self, client: mqtt.Client, _data: object, _flags: object, code: ReasonCode, _more: object) -> None:
        if code.is_failure:
            self._changed(False, f"it refused the connection ({code})")
        else:
            client.subscribe([(topic, 0) for topic in self._filters])

    def _on_connect_fail(self, _client: mqtt.Client, _data: object) -> None:
        error = sys.exc_info()[1]  # paho calls this from its handler, and passes nothing on.
        self._changed(False, str(getattr(error, "strerror", None) or error or "no answer"))

    def _on_subscribe(self, _c: mqtt.Client, _data: object, _mid: int, codes: list[ReasonCode], _more: object) -> None:
        refused = any(code.is_failure for code in codes)
        self._changed(not refused, "it refused a subscription" if refused else "")

    def _on_disconnect(self, *_: object) -> None:
        self._closed.set()
        self._changed(False, self.problem or "the connection was closed")

    def _changed(self, up: bool, problem: str) -> None:
        with self._lock:
            self._unsent.clear()
            self._unsent_bytes = 0
            is_news = (up, problem) != (self.up, self.problem)
            self.up, self.problem = up, problem
        if is_news:
            self._guarded(self._on_change)

    def _on_publish(self, _client: mqtt.Client, _data: object, message: mqtt.MQTTMessage) -> None:
        self._guarded(lambda: self._on_message(message.topic, bytes(message.payload), message.retain))

    def _guarded(self, call: Callable[[], None]) -> None:
        """An exception would end paho's thread and leave a connection that looks alive and hears nothing."""
        try:
            call()
        except Exception:
            log.exception("Failed to handle an event from %s.", self.broker)

    def complaint(self) -> str:
        return f"Cannot reach the broker {self.broker}: {self.problem or 'no answer'}."


def _has_left(info: mqtt.MQTTMessageInfo) -> bool:
    try:
        return info.is_published()
    except (RuntimeError, ValueError):  # paho has given up on it.
        return True


def connect(brokers: Sequence[BrokerAddress], filters: Sequence[str], on_message: OnMessage) -> list[Connection]:
    """For a command that cannot go on without a broker: waits until each has answered or failed once."""
    connections = [Connection(broker, filters, on_message, lambda: None) for broker in brokers]
    for connection in connections:
        connection.start()
    give_up = time.monotonic() + CONNECT_S
    while time.monotonic() < give_up and not all(one.up or one.problem for one in connections):
        time.sleep(0.01)
    if not any(connection.up for connection in connections):
        complaints = " ".join(connection.complaint() for connection in connections)
        for connection in connections:
            connection.close()
        raise EdgenetError(f"{complaints} Start one with `edgenet broker run`, or correct `brokers` in the topology.")
    return connections
