"""Finds the pictures in Motion JPEG by their own markers, for cameras whose boundaries FFmpeg does not accept."""

import re
from collections.abc import Iterable, Iterator

from edgenet.bundle.inputs import MAX_INPUT_BYTES

# A stream with more bytes than this between two pictures is not Motion JPEG.
MAX_GAP_BYTES = 64 << 10

_START = b"\xff\xd8"
_MARKER = re.compile(rb"\xff\xd8(?=\xff)|\xff\xd9")
# A start marker that follows an HTTP header begins a new picture, and not a thumbnail inside another picture.
_AFTER_HEADER = (b"\r\n\r\n", b"\n\n")


def pictures_in(pieces: Iterable[bytes]) -> Iterator[bytes | None]:
    """Yields each picture as soon as it is complete, and None after each piece. Skips a picture that was cut short."""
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
