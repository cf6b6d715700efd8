"""A WebSocket that paho can use as its socket.

paho's own WebSocket loses a message that does not fit the socket's buffer at once, and masks each byte in Python.
"""

import contextlib
import socket
import ssl

from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.protocol import State
from websockets.typing import Subprotocol
from websockets.uri import parse_uri

# A broker may put a whole MQTT packet in one frame.
MAX_FRAME_BYTES = 64 << 20
PIECE_BYTES = 1 << 16

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class WebSocket:
    def __init__(self, sock: socket.socket, url: str) -> None:
        """Performs the WebSocket handshake within the socket's timeout. Raises OSError."""
        self._socket, self._unread, self._unsent = sock, bytearray(), bytearray()
        # How many of the caller's bytes are in the frame that is on its way.
        self._taken = 0
        self.close, self.fileno, self.setblocking = sock.close, sock.fileno, sock.setblocking
        self.setsockopt = sock.setsockopt
        self._protocol = protocol = ClientProtocol(
            parse_uri(url), subprotocols=[Subprotocol("mqtt")], max_size=MAX_FRAME_BYTES
        )
        protocol.send_request(protocol.connect())
        self._flush()
        with contextlib.suppress(ConnectionResetError):
            while protocol.state is State.CONNECTING and not protocol.handshake_exc and self._read():
                pass
        if protocol.state is not State.OPEN:
            why = str(protocol.handshake_exc or "closed")[:100]
            raise ConnectionError(f"it opened no WebSocket ({why}): check the port, the path, and ws:// against wss://")

    def _read(self) -> bool:
        """Reads once from the socket. Returns False if the connection has ended."""
        if not (data := self._socket.recv(PIECE_BYTES)):
            return False
        self._protocol.receive_data(data)
        for event in self._protocol.events_received():
            if isinstance(event, Frame) and event.opcode in (Opcode.BINARY, Opcode.CONT):
                self._unread += event.data
        with contextlib.suppress(*_WOULD_BLOCK):  # Send the pong, if a ping arrived.
            self._flush()
        return True

    def _flush(self) -> None:
        self._unsent += b"".join(self._protocol.data_to_send())
        while self._unsent:
            del self._unsent[: self._socket.send(self._unsent)]

    def recv(self, _size: int) -> bytes:
        """Returns all bytes that have arrived, whatever size was asked for."""
        while not self._unread and self._protocol.state is State.OPEN and self._read():
            pass
        data, self._unread = bytes(self._unread), bytearray()
        return data

    def send(self, data: bytes) -> int:
        """After a BlockingIOError, paho calls this method again with the same bytes."""
        if self._protocol.state is not State.OPEN:
            raise ConnectionAbortedError
        if not self._taken:
            self._protocol.send_binary(piece := bytes(data[:PIECE_BYTES]))
            self._taken = len(piece)
        self._flush()
        taken, self._taken = self._taken, 0
        return taken
