"""The program in a worker process: it opens ONNX files and runs them for the agent that started it.

It must run on Python 3.6, the newest that a Jetson Nano's ONNX Runtime supports, so it imports nothing of edgenet.
The agent imports it too, so that a model is opened in one way and both ends share one format. A message is four bytes
of length, a JSON header of that length, and the bytes of the arrays that the header lists.
"""

import json
import os
import signal
import socket
import struct
import sys
import threading
from typing import Any, Dict, List, Mapping, Sequence, Tuple

import numpy as np
import onnxruntime as ort

Header = Dict[str, Any]
Arrays = Mapping[str, Any]

_LENGTH = struct.Struct("<I")
# The kernel may grant less. An activation that fits is written without waiting for the reader.
_BUFFER_BYTES = 4 << 20

ort.disable_telemetry_events()
ort.set_default_logger_severity(4)


def session_options(threads: int) -> Any:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.inter_op.allow_spinning", "0")
    return options


def open_session(path: str, providers: Sequence[Sequence[Any]], threads: int) -> Tuple[Any, Header]:
    """Each provider is a name and its options. Also returns what the session runs on, takes and gives."""
    session = ort.InferenceSession(path, session_options(threads), providers=[tuple(one) for one in providers])
    session.disable_fallback()
    inputs = {tensor.name: tensor.shape for tensor in session.get_inputs()}
    outputs = [tensor.name for tensor in session.get_outputs()]
    return session, {"provider": session.get_providers()[0], "inputs": inputs, "outputs": outputs}


class Channel:
    def __init__(self, end: socket.socket) -> None:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._socket, self._reader = end, end.makefile("rb")

    def send(self, header: Header, arrays: Arrays) -> None:
        listed = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
        parts = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays.values()]
        text = json.dumps([header, listed]).encode()
        self._socket.sendall(_LENGTH.pack(len(text)) + text)
        for part in parts:
            self._socket.sendall(part.data)

    def receive(self) -> Tuple[Header, Arrays]:
        """Raises EOFError if the other end has gone."""
        (length,) = _LENGTH.unpack(self._fill(bytearray(_LENGTH.size)))
        header, listed = json.loads(self._fill(bytearray(length)).decode())
        arrays = {name: np.empty(shape, dtype) for name, dtype, shape in listed}
        for array in arrays.values():
            self._fill(array.reshape(-1).view(np.uint8))
        return header, arrays

    def _fill(self, buffer: Any) -> Any:
        if self._reader.readinto(buffer) != len(buffer):
            raise EOFError
        return buffer

    def close(self) -> None:
        self._reader.close()
        self._socket.close()


def serve(channel: Channel) -> None:
    sessions: Dict[int, Tuple[Any, List[str]]] = {}
    while True:
        request, arrays = channel.receive()
        reply: Header = {}
        made: Arrays = {}
        try:
            if request["do"] == "run":
                session, outputs = sessions[request["session"]]
                made = dict(zip(outputs, session.run(outputs, arrays)))
            elif request["do"] == "open":
                session, reply = open_session(request["path"], request["providers"], request["threads"])
                sessions[request["session"]] = session, reply["outputs"]
            else:
                del sessions[request["session"]]
            session = None
        except Exception as error:  # ONNX Runtime's errors share no base class.
            reply = {"error": str(error) or type(error).__name__}
        channel.send(reply, made)


def _end_with_agent() -> None:
    """Standard input closes however the agent ends, and this sees it even while a model hangs."""
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    # A service manager signals every process of the service, but the agent needs this one until it has drained.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_agent, daemon=True).start()
    try:
        serve(Channel(socket.fromfd(int(sys.argv[1]), socket.AF_UNIX, socket.SOCK_STREAM)))
    except (EOFError, ConnectionError):
        os._exit(0)


if __name__ == "__main__":
    main()
