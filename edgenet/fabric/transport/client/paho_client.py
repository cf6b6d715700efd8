"""paho's client, with a buffer and a limit for what it takes in, and its failures in words.

paho has no option for either, so this leans on some of its private names. tests/fabric/test_limits.py holds them.
"""

import contextlib
import ssl
from typing import Any, NamedTuple

from paho.mqtt import client as mqtt
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode, MQTTProtocolVersion

# What is kept of a packet that is too large: enough for the longest topic.
_HEAD_BYTES = 1 << 17
_BUFFER_BYTES = 1 << 16


class Failure(NamedTuple):
    # The end of a sentence about the broker.
    words: str = ""
    # The broker was reached, and one end turned the other away.
    is_refusal: bool = False


UNKNOWN_CERTIFICATE = Failure(
    "it refused the login: the certificate is missing, revoked or from another authority", is_refusal=True
)
WRONG_SCHEME = Failure("it closed the connection: check mqtt:// against mqtts://", is_refusal=True)


class Oversized(bytes):
    """Stands for a payload that was thrown away as it arrived. It is empty."""

    size = 0


class Client(mqtt.Client):
    def __init__(
        self, client_id: str, max_bytes: int, version: MQTTProtocolVersion = mqtt.MQTTv311, websocket_url: str = ""
    ) -> None:
        super().__init__(CallbackAPIVersion.VERSION2, client_id, protocol=version)
        self.max_inflight_messages_set(0)
        self._max_bytes, self._websocket_url = max_bytes, websocket_url
        self._buffer, self._read = b"", 0

    @property
    def has_unread(self) -> bool:
        """Bytes that have left the socket, so that `select` does not show them."""
        return self._read < len(self._buffer)

    def reconnect(self) -> MQTTErrorCode:
        """paho would send its unacknowledged messages again, for ever if the broker hangs up on one of them."""
        self._buffer, self._read = b"", 0
        self._out_messages.clear()
        return super().reconnect()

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
        """paho asks for a packet's first bytes one at a time, and each system call lets another thread take the GIL."""
        if self._in_packet["remaining_length"] > self._max_bytes:
            del self._in_packet["packet"][_HEAD_BYTES:]
            bufsize = min(bufsize, _HEAD_BYTES)
        if self._read >= len(self._buffer):
            self._buffer, self._read = super()._sock_recv(max(bufsize, _BUFFER_BYTES)), 0
        start, self._read = self._read, self._read + bufsize
        return self._buffer[start : self._read]

    def payload_of(self, message: mqtt.MQTTMessage) -> bytes:
        """While paho hands the message over."""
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
