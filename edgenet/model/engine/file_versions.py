"""Reads the versions that an ONNX file declares. A board has no onnx package, so this module reads the protobuf."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# Protobuf's tags for a model's `ir_version` and `opset_import`, and for an opset's `domain` and `version`.
_IR_VERSION, _OPSET, _DOMAIN, _VERSION = 0x08, 0x42, 0x0A, 0x10
# An opset's entry is short. A longer field, such as the graph, is skipped.
_MAX_FIELD_BYTES = 256


def versions_in(path: Path) -> dict[str, int]:
    """Returns each opset's version by its domain, and the IR version as "format"."""
    versions = {}
    with path.open("rb") as file:
        for tag, number, content in _fields(file):
            if tag == _IR_VERSION:
                versions["format"] = number
            elif tag == _OPSET:
                entry = list(_fields(io.BytesIO(content)))
                domain = b"".join(text for key, _, text in entry if key == _DOMAIN).decode(errors="replace")
                versions[domain or "ai.onnx"] = sum(value for key, value, _ in entry if key == _VERSION)
    return versions


def _fields(file: BinaryIO) -> Iterator[tuple[int, int, bytes]]:
    """Yields each field's tag, number and bytes. Stops at a damaged field, which ONNX Runtime then reports."""
    # A tag's last three bits are 0 before a number, and 2 before a length and that many bytes.
    while (tag := _varint(file)) and tag & 7 in (0, 2):
        number = _varint(file)
        if tag & 7 == 0:
            yield tag, number, b""
        elif number <= _MAX_FIELD_BYTES:
            yield tag, 0, file.read(number)
        else:
            file.seek(number, io.SEEK_CUR)


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = int.from_bytes(file.read(1), "little")
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value
