"""A bounded FIFO that passes each firing's batch of tokens on without copying it."""

import itertools
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgenet.research.dataflow.wiring import Channel


class Fifo:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._batches: deque[Sequence[Any]] = deque([[channel.initial] * channel.delay] if channel.delay else [])
        # How much of the first batch has been read already.
        self._read = 0
        self.count = channel.delay
        # `room` counts places neither filled nor reserved by a running firing. `least_room` is its lowest so far.
        self.room = self.least_room = channel.capacity - channel.delay

    def reserve(self, count: int) -> None:
        self.room -= count
        self.least_room = min(self.least_room, self.room)

    def push(self, batch: Sequence[Any]) -> None:
        if len(batch):
            self._batches.append(batch)
            self.count += len(batch)

    def peek(self) -> Any:
        return self._batches[0][self._read]

    def first(self, count: int) -> list[Any]:
        """Returns the first `count` tokens without removing them."""
        head = self._batches[0][self._read : self._read + count]
        later = itertools.chain.from_iterable(itertools.islice(self._batches, 1, None))
        return [*head, *itertools.islice(later, count - len(head))]

    def pop(self, count: int) -> Any:
        self.count -= count
        self.room += count
        if count and not self._read and len(self._batches[0]) == count:
            return self._batches.popleft()
        # The read does not match one written batch. In a graph, that happens only on an edge with a delay.
        pieces = []
        while count:
            pieces.append(self._batches[0][self._read : self._read + count])
            count -= len(pieces[-1])
            self._read += len(pieces[-1])
            if self._read == len(self._batches[0]):
                self._batches.popleft()
                self._read = 0
        if pieces and all(isinstance(piece, np.ndarray) for piece in pieces):
            return np.concatenate(pieces)
        return [token for piece in pieces for token in piece]
