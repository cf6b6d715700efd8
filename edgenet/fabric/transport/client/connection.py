"""One connection to one broker, which keeps coming back and never lets its own backlog grow without bound."""

import contextlib
import logging
import math
import secrets
import selectors
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, cast

from paho.mqtt import client as mqtt
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from edgenet.clock import now_ms
from edgenet.errors import EdgenetError
from edgenet.fabric.topology.brokers import BrokerAddress
from edgenet.fabric.transport.client.paho_client import UNKNOWN_CERTIFICATE, WRONG_SCHEME, Client, Failure, failure_of
from edgenet.fabric.transport.security.credentials import AUTHORITY, PASSWORD, USERNAME, Credentials, find_credentials

KEEPALIVE_S = 20
RECONNECT_S = 1
CONNECT_S = 6
# From the socket's opening until the subscriptions stand. A port that accepts and says nothing is given up on.
HANDSHAKE_S = 4
CLOSE_S = 1
POLL_S = 0.5
# The most packets that are read before the first of them is passed on.
MAX_NEWS = 32
# paho queues QoS 0 without limit, however slow the link is.
MAX_UNSENT_BYTES = 48 << 20
_BYTES_PER_ENTRY = 2048
MAX_SMALL_PACKET = 1 << 20
# AWS IoT takes no more in one packet.
FILTERS_AT_ONCE = 8
_BAD_LOGIN = (134, 135)

log = logging.getLogger("edgenet")

OnMessage = Callable[[str, bytes, bool], None]
OnChange = Callable[[], None]


class Connection:
    """Callbacks run on the connection's own thread. `on_message` gets the topic, the payload and the retain flag.

    It drives paho by hand, under one lock, so that whoever publishes also writes to the socket. Waking paho's thread
    for each message would take as long as the message's way through the broker.
    """

    def __init__(
        self,
        broker: BrokerAddress,
        filters: Sequence[str],
        on_message: OnMessage,
        on_change: OnChange,
        will: tuple[str, bytes] | None = None,
        credentials: Credentials | None = None,
        max_bytes: int = MAX_SMALL_PACKET,
        expiry_s: int | None = None,
    ) -> None:
        """With `expiry_s`, the broker forgets what is published here after so long. That needs MQTT 5."""
        self.broker, self.credentials = broker, credentials
        # True once the subscriptions stand. Until then, `failure` says why the last attempt failed.
        self.up = False
        self.failure = Failure()
        # What it would mean if the connection ended now.
        self._reason = Failure()
        self._filters, self._on_message, self._on_change, self._will = list(filters), on_message, on_change, will
        self._unsent: deque[tuple[mqtt.MQTTMessageInfo, int]] = deque()
        self._unsent_bytes = 0
        self._lock = threading.Lock()
        # What paho has reported under the lock, to be passed on outside it.
        self._news: deque[Callable[[], None]] = deque()
        self._closing = threading.Event()
        # When paho last saw to the keep-alive.
        self._tended = -math.inf
        # When the last `probe` was sent that the broker has answered; and the one that it has not yet.
        self.alive_ms = -math.inf
        self._probed_ms: float | None = None
        # How many SUBSCRIBE packets await their answer, and whether an earlier one was refused.
        self._subscribing, self._is_refused = 0, False
        self._bell: socket.socket | None = None
        self._thread = threading.Thread(target=self._keep_connected, name="network", daemon=True)
        # Random, because a broker evicts a client whose id comes again, and cloned boards share their host name.
        self._client = client = Client(
            f"edgenet{secrets.token_hex(8)}",
            max_bytes,
            mqtt.MQTTv5 if expiry_s else mqtt.MQTTv311,
            str(broker) if broker.path else "",
        )
        self._properties = Properties(PacketTypes.PUBLISH) if expiry_s else None  # type: ignore[no-untyped-call]
        if self._properties:
            self._properties.MessageExpiryInterval = expiry_s
        # By message id, whom to tell when the broker acknowledges it.
        self._awaited: dict[int, Callable[[], None]] = {}
        client.on_socket_open = self._on_socket_open
        client.on_connect = self._on_connect
        client.on_subscribe = self._on_subscribe
        client.on_unsubscribe = self._on_unsubscribe
        client.on_disconnect = self._on_disconnect
        client.on_message = self._on_publish
        if will:
            client.will_set(*will, retain=True)
        if broker.tls:
            client.tls_set_context(credentials.tls if credentials else ssl.create_default_context())
        if credentials and credentials.login:
            client.username_pw_set(*credentials.login)

    @property
    def problem(self) -> str:
        return self.failure.words

    def start(self) -> None:
        self._thread.start()

    def publish(self, topic: str, payload: bytes, retain: bool = False) -> bool:
        """Never blocks. False if the message was dropped here."""
        with self._lock:
            while self._unsent and _has_left(self._unsent[0][0]):
                self._unsent_bytes -= self._unsent.popleft()[1]
            size = len(payload) + _BYTES_PER_ENTRY
            if not self.up or self._unsent_bytes + size > MAX_UNSENT_BYTES:
                return False
            info = self._client.publish(topic, payload, retain=retain, properties=self._properties)
            if self._client.want_write():
                self._unsent.append((info, size))
                self._unsent_bytes += size
            if self._unsent or not self.up:
                self._ring()
            return not info.rc

    def publish_acknowledged(self, topic: str, payload: bytes, on_ack: Callable[[], None]) -> None:
        """At QoS 1. The caller bounds how many wait, and sends them again if the connection ends first."""
        with self._lock:
            if self.up:
                self._client.on_publish = self._on_ack
                self._awaited[self._client.publish(topic, payload, qos=1).mid] = on_ack
                if self._client.want_write() or not self.up:
                    self._ring()

    def listen(self, filters: Sequence[str]) -> None:
        """To these from now on, in place of the earlier ones."""
        with self._lock:
            before, self._filters = set(self._filters), list(filters)
            if self._client.is_connected():
                self._subscribe([topic for topic in filters if topic not in before])
                if dropped := list(before.difference(filters)):
                    self._client.unsubscribe(dropped)
                self._ring()

    def probe(self) -> None:
        """A hung broker keeps its connections. Ending a subscription that was never made is answered under any ACL."""
        with self._lock:
            if self.up and self._probed_ms is None:
                self._probed_ms = now_ms()
                self._client.unsubscribe("edgenet/probe")
                self._ring()

    def close(self, sign_off: bool = True) -> None:
        """Sends what is queued and then the will, which a broker omits after a goodbye. Waits a second at most."""
        if self._will and sign_off:
            self.publish(*self._will, retain=True)
        with self._lock:
            self._closing.set()
            was_up, self.up = self.up, False
            if was_up:
                self._client.disconnect()
            self._ring()
        if was_up and threading.current_thread() is not self._thread:
            self._thread.join(CLOSE_S)

    def _ring(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if self._bell:
                self._bell.send(b".")

    def _keep_connected(self) -> None:
        while not self._closing.is_set():
            # TLS 1.3 judges a client after the handshake, and the reset often overtakes the alert that says why.
            self._reason = UNKNOWN_CERTIFICATE if self.broker.tls else WRONG_SCHEME
            try:
                self._client.connect(self.broker.host, self.broker.port, KEEPALIVE_S)
                self._serve()
            except OSError as error:
                with self._lock:
                    self._changed(failure_of(error))
            self._pass_on()
            self._closing.wait(RECONNECT_S)

    def _serve(self) -> None:
        """Until the connection ends."""
        client, give_up, up_by = self._client, math.inf, time.monotonic() + HANDSHAKE_S
        if (sock := cast(socket.socket | None, client.socket())) is None:
            return
        bell, ear = socket.socketpair()
        bell.setblocking(False)
        with bell, ear, contextlib.closing(sock), selectors.DefaultSelector() as selector:
            selector.register(ear, selectors.EVENT_READ)
            key, self._bell = selector.register(sock, selectors.EVENT_READ), bell
            try:
                while time.monotonic() < give_up:
                    with self._lock:
                        if client.socket() is None:
                            return
                        if self._closing.is_set():
                            give_up = min(give_up, time.monotonic() + CLOSE_S * client.want_write())
                        elif not self.up and time.monotonic() > up_by:
                            self._reason = self.failure if self.problem else Failure("it does not answer")
                            return
                        wanted = selectors.EVENT_READ | selectors.EVENT_WRITE * client.want_write()
                        key = key if wanted == key.events else selector.modify(sock, wanted)
                        is_buffered = client.has_unread or (isinstance(sock, ssl.SSLSocket) and sock.pending())
                        # Once it is up, only the keep-alive needs the clock.
                        wait_s = 0 if is_buffered else KEEPALIVE_S / 10 if self.up else POLL_S
                    if any(ready.fileobj is ear for ready, _ in selector.select(wait_s)):
                        ear.recv(4096)
                    self._exchange()
            finally:
                with self._lock:
                    self._bell = None
                    self._ended()

    def _exchange(self) -> None:
        with self._lock:
            client = self._client
            while not client.loop_read() and client.has_unread and len(self._news) < MAX_NEWS:
                pass
            if client.want_write():
                client.loop_write()
            if (now := time.monotonic()) > self._tended + POLL_S / 2:
                self._tended = now
                client.loop_misc()
        self._pass_on()

    def _pass_on(self) -> None:
        """An exception would end this thread and leave a connection that looks alive and hears nothing."""
        while self._news and not self._closing.is_set():
            try:
                self._news.popleft()()
            except Exception:
                log.exception("Failed to handle an event from %s.", self.broker)

    def _on_socket_open(self, _client: mqtt.Client, _data: object, sock: Any) -> None:
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Nagle adds 40 ms to a small message.

    def _on_connect(self, client: mqtt.Client, _data: object, _flags: object, code: ReasonCode, _more: object) -> None:
        if code.is_failure:
            what = "login" if code.value in _BAD_LOGIN else "connection"
            self._reason = Failure(f"it refused the {what} ({code})", is_refusal=True)
            self._changed(self._reason)
        else:
            self._reason = Failure("the connection was closed")
            self._subscribing, self._is_refused = 0, False
            self._subscribe(self._filters) if self._filters else self._changed(None)

    def _subscribe(self, filters: Sequence[str]) -> None:
        for start in range(0, len(filters), FILTERS_AT_ONCE):
            self._subscribing += 1
            self._client.subscribe([(topic, 0) for topic in filters[start : start + FILTERS_AT_ONCE]])

    def _on_subscribe(self, _c: mqtt.Client, _data: object, _mid: int, codes: list[ReasonCode], _more: object) -> None:
        self._subscribing -= 1
        self._is_refused |= any(code.is_failure for code in codes)
        if self._subscribing:
            return
        refused, self._is_refused = self._is_refused, False
        if refused:
            self._reason = Failure("its ACL denies a subscription", is_refusal=True)
        self._changed(self._reason if refused else None)

    def _on_unsubscribe(self, *_: object) -> None:
        self.alive_ms, self._probed_ms = self._probed_ms or self.alive_ms, None

    def _on_ack(self, _client: mqtt.Client, _data: object, mid: int, *_: object) -> None:
        if on_ack := self._awaited.pop(mid, None):
            self._news.append(on_ack)

    def _on_disconnect(self, *_: object) -> None:
        self._ended()

    def _ended(self) -> None:
        self._changed(self._reason)

    def _changed(self, failure: Failure | None) -> None:
        """None says that it is up."""
        if failure:
            self._awaited.clear()
            self._probed_ms = None
            self._unsent.clear()
            self._unsent_bytes = 0
        now = failure is None, failure or Failure()
        if now != (self.up, self.failure) and not self._closing.is_set():
            self.up, self.failure = now
            self._news.append(self._on_change)

    def _on_publish(self, _client: mqtt.Client, _data: object, message: mqtt.MQTTMessage) -> None:
        payload = self._client.payload_of(message)
        self._news.append(lambda: self._on_message(message.topic, payload, message.retain))

    def complaint(self) -> str:
        return f"Cannot reach the broker {self.broker}: {self.problem or 'no answer'}."


def _has_left(info: mqtt.MQTTMessageInfo) -> bool:
    try:
        return info.is_published()
    except (RuntimeError, ValueError):  # paho has given up on it.
        return True


def login_remedy(login: Credentials | None, failure: Failure) -> str:
    """For a broker that was reached and turned this client away, or was turned away by it."""
    if "://" in failure.words:
        return "Check the scheme and the port in `brokers`."
    if "not trusted" in failure.words:
        return f"Put the certificate of the broker's authority in the --credentials folder, as {AUTHORITY}."
    if login and login.login and "certificate" not in failure.words:
        return f"Check the files {USERNAME} and {PASSWORD} in the --credentials folder against the broker's users."
    if login and login.role:
        return "Check that these --credentials and the broker's files come from the same `edgenet broker init`."
    return f"Pass --credentials: a folder with {USERNAME} and {PASSWORD}, or with a certificate that the broker takes."


def connect(
    brokers: Sequence[BrokerAddress],
    filters: Sequence[str],
    on_message: OnMessage,
    credentials: Credentials | None = None,
) -> list[Connection]:
    connections = [Connection(broker, filters, on_message, lambda: None, None, credentials) for broker in brokers]
    start_all(connections)
    return connections


def try_all(connections: Sequence[Connection]) -> None:
    """Starts them, and waits until each has answered or failed once."""
    for connection in connections:
        connection.start()
    give_up = time.monotonic() + CONNECT_S
    while time.monotonic() < give_up and not all(one.up or one.problem for one in connections):
        time.sleep(0.01)


def start_all(connections: Sequence[Connection]) -> None:
    """For a command that cannot go on without a broker."""
    try_all(connections)
    if not any(connection.up for connection in connections):
        complaints = " ".join(connection.complaint() for connection in connections)
        for connection in connections:
            connection.close()
        if refused := next((one for one in connections if one.failure.is_refusal), None):
            raise EdgenetError(f"{complaints} {login_remedy(refused.credentials, refused.failure)}")
        command = f"edgenet broker run --port {connections[0].broker.port}"
        remedy = (
            "Start it"
            if connections[0].broker.tls or connections[0].broker.path
            else f"Start one there with `{command}`"
        )
        raise EdgenetError(f"{complaints} {remedy}, or correct `brokers` in the file.")


def require_reach(brokers: Sequence[BrokerAddress], node: str) -> None:
    for connection in connect(brokers, [], lambda *_: None, find_credentials(None, brokers, node)):
        connection.close()
