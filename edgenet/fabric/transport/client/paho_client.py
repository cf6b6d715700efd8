"""paho's client, with buffered reads, a size limit on incoming packets, faster publishing and readable failures.

paho has no options for these, so this module uses paho's private names. tests/fabric/test_limits.py covers them.
"""

import contextlib
import ssl
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from paho.mqtt import client as mqtt
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode, MQTTProtocolVersion

# What is kept of a packet that is too large: enough for the longest topic.
_HEAD_BYTES = 1 << 17
_BUFFER_BYTES = 1 << 16
# About the memory that a queued packet takes besides its bytes.
_BYTES_PER_PACKET = 2048


class Failure(NamedTuple):
    # The end of a sentence about the broker.
    words: str = ""
    # True if the broker was reached, and either the broker or the client refused the other.
    is_refusal: bool = False


UNKNOWN_CERTIFICATE = Failure(
    "it refused the login: the certificate is missing, revoked or from another authority", is_refusal=True
)
WRONG_SCHEME = Failure("it closed the connection: check mqtt:// against mqtts://", is_refusal=True)


class Oversized(bytes):
    """An empty stand-in for a payload that was too large, and was discarded as it arrived."""

    size = 0


class Client(mqtt.Client):
    def __init__(
        self, client_id: str, max_bytes: int, version: MQTTProtocolVersion = mqtt.MQTTv311, websocket_url: str = ""
    ) -> None:
        super().__init__(CallbackAPIVersion.VERSION2, client_id, protocol=version)
        self._max_bytes, self._websocket_url = max_bytes, websocket_url
        self._buffer, self._read, self._unsent_bytes = b"", 0, 0
        # When a byte last came from the broker, and when the last ping was queued.
        self._heard_s = self._pinged_s = 0.0
        # Gets the id of each message that the broker has acknowledged.
        self.on_ack: Callable[[int], None] = lambda _: None

    @property
    def has_unread(self) -> bool:
        """Whether the read buffer holds bytes. `select` does not report these, as they have left the socket."""
        return self._read < len(self._buffer)

    @property
    def backlog_bytes(self) -> int:
        """The memory of the packets that the socket has not taken yet."""
        return self._unsent_bytes + _BYTES_PER_PACKET * len(self._out_packet)

    def hang_up(self) -> None:
        """Closes the socket without a DISCONNECT packet, and discards the buffered data of both directions."""
        self._sock_close()
        self._out_packet.clear()
        self._buffer, self._read, self._unsent_bytes = b"", 0, 0

    def keep_alive(self) -> None:
        """Pings the broker, and hangs up on a broker that has sent nothing for twice the keepalive.

        This replaces paho's `loop_misc`, which at times hangs up because a ping's answer waits behind a long download.
        """
        now_s = time.monotonic()
        if not (self.socket() and self.is_connected()):
            return
        if now_s - self._heard_s > 2 * self.keepalive:
            self.hang_up()
        elif now_s - self._pinged_s > self.keepalive / 2:
            self._pinged_s = now_s
            self._send_pingreq()

    def send(self, topic: str, payload: bytes, qos: int = 0, retain: bool = False, properties: bytes = b"") -> int:
        """Returns the message's id, or 0 if the connection has failed.

        `publish` takes several times as long, mostly to make locks and reason codes. It would also send an
        unacknowledged message again after each reconnection, for ever if the broker hangs up on that message.
        """
        name, mid = topic.encode(), self._mid_generate()
        self._raise_for_invalid_topic(name)
        head = len(name).to_bytes(2, "big") + name + (mid.to_bytes(2, "big") if qos else b"") + properties
        start = self._pack_remaining_length(bytearray([mqtt.PUBLISH | qos << 1 | retain]), len(head) + len(payload))
        packet = b"".join((start, head, payload))
        self._unsent_bytes += len(packet)
        # Queue the packet as QoS 1, because paho then does no bookkeeping after writing it.
        return 0 if self._packet_queue(mqtt.PUBLISH, packet, mid, 1) else mid

    def _sock_send(self, buf: bytes | bytearray) -> int:
        count = super()._sock_send(buf)
        self._unsent_bytes = max(0, self._unsent_bytes - count)
        return count

    def _handle_pubackcomp(self, cmd: str) -> MQTTErrorCode:
        self.on_ack(int.from_bytes(self._in_packet["packet"][:2], "big"))
        return MQTTErrorCode.MQTT_ERR_SUCCESS

    def _create_socket(self) -> Any:
        sock: Any = super()._create_socket()
        if not self._websocket_url:
            return sock
        from edgenet.fabric.transport.client.websocket import WebSocket  # Its library takes a while to load.

        with contextlib.ExitStack() as on_failure:
            on_failure.callback(sock.close)
            sock.settimeout(self.connect_timeout)
            upgraded = WebSocket(sock, self._websocket_url)
            on_failure.pop_all()
        return upgraded

    def _sock_recv(self, bufsize: int) -> bytes:
        """Buffers reads. paho reads a header byte by byte, and each system call lets another thread take the GIL."""
        if self._in_packet["remaining_length"] > self._max_bytes:
            del self._in_packet["packet"][_HEAD_BYTES:]
            bufsize = min(bufsize, _HEAD_BYTES)
        if self._read >= len(self._buffer):
            self._buffer, self._read = super()._sock_recv(max(bufsize, _BUFFER_BYTES)), 0
            self._heard_s = time.monotonic()
        start, self._read = self._read, self._read + bufsize
        return self._buffer[start : self._read]

    def payload_of(self, message: mqtt.MQTTMessage) -> bytes:
        """Returns the payload, or `Oversized` if the packet is too large. Valid only during paho's `on_message`."""
        if self._in_packet["remaining_length"] <= self._max_bytes:
            return bytes(message.payload)
        stand_in = Oversized()
        stand_in.size = self._in_packet["remaining_length"]
        return stand_in


def failure_of(error: OSError) -> Failure:
    if isinstance(error, ssl.SSLCertVerificationError):
        return Failure(f"its certificate is not trusted ({error.verify_message.rstrip('.')})", is_refusal=True)
    if isinstance(error, ssl.SSLError):
        reason = (getattr(error, "reason", None) or "closed").lower().replace("_", " ")
        if "alert" in reason:
            return UNKNOWN_CERTIFICATE
        return Failure(f"TLS failed ({reason}): check mqtt:// against mqtts://, and the certificate", is_refusal=True)
    return Failure(str(error.strerror or error or "no answer"))
