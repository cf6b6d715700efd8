"""Extracts the picture from an MQTT message: raw bytes, base64 or a data URI, possibly in a field of a JSON object."""

import base64
import binascii
import json
import re
from collections.abc import Iterator
from typing import Any

from edgenet.errors import InputError, names

# Text under 32 characters is a word such as `online`, not a picture.
_BASE64 = re.compile(rb"(?:data:[^,]{0,200};base64,)?([\w+/\s-]{32,})=*")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SHOWN_DEPTH = 4


def picture_in(payload: bytes, field: str) -> bytes:
    """`field` is empty, or a dotted path of keys and list indices. Raises InputError."""
    if not field and not payload[:64].lstrip(b" \t\r\n\xef\xbb\xbf").startswith(b"{"):
        return _decoded(payload) or payload
    try:
        message = json.loads(payload)
    except (ValueError, RecursionError):
        raise InputError("the message is not valid JSON") from None
    value = _at(message, field) if field else None
    if isinstance(value, str) and (picture := _decoded(value.encode())):
        return picture
    problem = f"the message has no base64 in its field {field[:100]}" if field else "the message is JSON"
    found = names(name[:100] for name in _long_texts(message, "", _SHOWN_DEPTH)) or "none"
    raise InputError(f"{problem}. Set the stream's `field` to the one with the picture. Those with long text: {found}")


def _decoded(text: bytes) -> bytes | None:
    if not (found := _BASE64.fullmatch(text.strip(b' \r\n"'))):
        return None
    try:
        return base64.b64decode(found[1].translate(_URL_SAFE) + b"==")
    except binascii.Error:
        return None


def _at(value: Any, field: str) -> Any:
    """Returns the value at a dotted path, or None. A key may itself contain dots."""
    while not (isinstance(value, dict) and field in value):
        key, dot, field = field.partition(".")
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, dict) and key in value:
            value = value[key]
        else:
            return None
        if not dot:
            return value
    return value[field]


def _long_texts(value: Any, prefix: str, depth: int) -> Iterator[str]:
    for key, inner in (
        value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    ):
        if isinstance(inner, str) and len(inner) > 64:
            yield f"{prefix}{key}"
        elif depth:
            yield from _long_texts(inner, f"{prefix}{key}.", depth - 1)
