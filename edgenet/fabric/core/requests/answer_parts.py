"""Output tensors on their way home: cut into answers that any broker takes, and put together again."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from edgenet.fabric.edge.writer import CHUNK_BYTES
from edgenet.fabric.wire.messages import Answer
from edgenet.fabric.wire.tensors import Malformed

MAX_OUTPUT_BYTES = 32 << 20
# All half-received answers together may come to so many of the largest. The oldest gives way.
MAX_UNFINISHED = 4
_MAX_PARTS = MAX_OUTPUT_BYTES // CHUNK_BYTES + 16


def in_parts(answer: Answer, data: bytes) -> Iterator[Answer]:
    starts = range(0, len(data), CHUNK_BYTES)
    for part, start in enumerate(starts):
        yield replace(answer, parts=len(starts), part=part, data=data[start : start + CHUNK_BYTES])


class AnswerParts:
    """A node sends one answer's parts in a row, so at most one is ever unfinished for each peer and broker."""

    def __init__(self, counts: Counter[str]) -> None:
        self._unfinished: dict[tuple[str, int], tuple[Answer, list[bytes]]] = {}
        self._counts = counts

    def add(self, sender: str, broker: int, answer: Answer) -> bytes | None:
        """The whole data, once the last part is in. After a gap nothing comes, and the origin tries again."""
        if not answer.part < answer.parts <= _MAX_PARTS or len(answer.data) > CHUNK_BYTES:
            raise Malformed("an answer with no outputs, or too many")
        if answer.parts == 1:
            return answer.data
        header, key = replace(answer, part=0, data=b""), (sender, broker)
        if answer.part == 0:
            self._unfinished.pop(key, None)
            self._unfinished[key] = (header, [])
            while sum(one.parts for one, _ in self._unfinished.values()) > MAX_UNFINISHED * _MAX_PARTS:
                del self._unfinished[next(iter(self._unfinished))]
                self._counts["unfinished_answer"] += 1
        expected, parts = self._unfinished.get(key, (None, []))
        if header != expected or answer.part != len(parts):
            return None
        parts.append(answer.data)
        return b"".join(self._unfinished.pop(key)[1]) if len(parts) == answer.parts else None
