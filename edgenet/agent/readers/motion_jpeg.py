"""Finds the pictures in Motion JPEG by their own markers, for cameras whose boundaries FFmpeg does not accept."""

import re
from collections.abc import Iterable, Iterator

from edgenet.bundle.inputs import MAX_INPUT_BYTES

# A stream with more than this between two pictures is something else.
MAX_GAP_BYTES = 64 << 10

_START = b"\xff\xd8"
_MARKER = re.compile(rb"\xff\xd8(?=\xff)|\xff\xd9")
# The start of a picture that follows a header, and so is no thumbnail inside another.
_AFTER_HEADER = (b"\r\n\r\n", b"\n\n")


def pictures_in(pieces: Iterable[bytes]) -> Iterator[bytes | None]:
    """Each as soon as its last byte has come, and None after each piece. A picture that was cut short is left out."""
    held, searched, start, depth = bytearray(), 0, 0, 0
    for piece in pieces:
        held += piece
        while marker := _MARKER.search(held, searched):
            searched = marker.end()
            if marker[0] == _START:
                is_new = not depth or held.endswith(_AFTER_HEADER, 0, marker.start())
                start, depth = (marker.start(), 1) if is_new else (start, depth + 1)
            elif depth and not (depth := depth - 1):
                yield bytes(held[start:searched])
                del held[:searched]
                searched = 0
        yield None
        searched = max(searched, len(held) - 2)
        if len(held) > (MAX_INPUT_BYTES if depth else MAX_GAP_BYTES):
            return
