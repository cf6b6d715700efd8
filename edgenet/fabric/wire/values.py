"""A dataflow token as bytes: MessagePack's own types, and NumPy arrays as tensors."""

from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from edgenet.fabric.wire import messages, tensors
from edgenet.fabric.wire.messages import Count, Name
from edgenet.fabric.wire.tensors import DTYPES, Malformed, WireTensor

_TENSOR = 1


class Numbered(Struct, frozen=True, omit_defaults=True):
    index: Count
    value: Any
    # In a graph with several cuts: the device that started this iteration, and the id of that device's run.
    device: Name = ""
    boot: Name = ""


def _encode_array(value: object) -> object:
    if isinstance(value, np.ndarray) and value.dtype.name in DTYPES and value.ndim <= 8:
        return msgspec.msgpack.Ext(_TENSOR, messages.pack(tensors.encode({"": value}, "raw")[0]))
    if isinstance(value, np.generic) and value.dtype.name in DTYPES:
        return value.item()
    kind = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
    raise ValueError(f"{kind} cannot cross an interface edge. Send numbers, text, bytes, real arrays, lists and dicts")


def _decode_array(code: int, data: memoryview) -> object:
    if code != _TENSOR:
        raise Malformed(f"unknown extension {code}")
    return tensors.decode([messages.unpack(bytes(data), WireTensor)])[""]


pack = msgspec.msgpack.Encoder(enc_hook=_encode_array).encode
_decoder = msgspec.msgpack.Decoder(Numbered, ext_hook=_decode_array)


def unpack(message: bytes) -> Numbered:
    try:
        return _decoder.decode(message)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, TypeError, KeyError) as error:
        raise Malformed(str(error)) from None
