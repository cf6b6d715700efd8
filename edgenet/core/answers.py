"""Output tensors on their way home: cut into answers that any broker takes, and put together again."""

from collections.abc import Iterator

from msgspec.structs import replace

from edgenet.edge.writer import CHUNK_BYTES
from edgenet.wire.messages import Answer
from edgenet.wire.tensors import Malformed

MAX_OUTPUT_BYTES = 32 << 20
_MAX_PARTS = MAX_OUTPUT_BYTES // CHUNK_BYTES + 16


def in_parts(answer: Answer, data: bytes) -> Iterator[Answer]:
    starts = range(0, len(data), CHUNK_BYTES)
    for part, start in enumerate(starts):
        yield replace(answer, parts=len(starts), part=part, data=data[start : start + CHUNK_BYTES])


class AnswerParts:
    """A node sends one answer's parts in a row, so at most one for each peer is ever unfinished."""

    def __init__(self) -> None:
        self._unfinished: dict[str, tuple[Answer, list[bytes]]] = {}

    def add(self, sender: str, answer: Answer) -> bytes | None:
        """The whole data, once the last part is in. After a gap nothing comes, and the origin tries again."""
        if not answer.part < answer.parts <= _MAX_PARTS or len(answer.data) > CHUNK_BYTES:
            raise Malformed("an answer with no outputs, or too many")
        header = replace(answer, part=0, data=b"")
        if answer.part == 0:
            self._unfinished[sender] = (header, [])
        expected, parts = self._unfinished.get(sender, (None, []))
        if header != expected or answer.part != len(parts):
            return None
        parts.append(answer.data)
        return b"".join(self._unfinished.pop(sender)[1]) if len(parts) == answer.parts else None

    def forget(self, sender: str) -> None:
        self._unfinished.pop(sender, None)
