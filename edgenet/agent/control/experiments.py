"""Follows an operator's experiments, one at a time, and goes back to the node's own settings after each."""

import contextlib
import logging
import queue
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from edgenet.clock import now_ms
from edgenet.errors import EdgenetError, InputError
from edgenet.fabric.wire.experiments import Experiment, OwnFeed
from edgenet.fabric.wire.messages import Confirmation

MAX_ORDERS = 64

log = logging.getLogger("edgenet")


class Playing(Protocol):
    def start(self, start_ms: float) -> None: ...

    def cancel(self) -> None: ...


@dataclass
class _Running:
    id: str
    until_ms: float
    feed: Playing | None
    is_playing: bool = False


class Experiments:
    def __init__(
        self,
        node: str,
        is_source: bool,
        retune: Callable[[Sequence[str]], None],
        confirm: Callable[[Confirmation], None],
    ) -> None:
        self._node, self._is_source, self._retune, self._confirm = node, is_source, retune, confirm
        # Set where the program allows an operator to have pictures read from its disk.
        self.open_feed: Callable[[str, OwnFeed], Playing] | None = None
        self._orders: queue.SimpleQueue[Experiment | None] = queue.SimpleQueue()
        self._running: _Running | None = None
        # A late copy from a second broker must not start one again, nor play its feed twice.
        self._ended: deque[str] = deque(maxlen=MAX_ORDERS)

    def hear(self, order: Experiment) -> None:
        if self._orders.qsize() < MAX_ORDERS:
            self._orders.put(order)

    def stop(self) -> None:
        self._orders.put(None)

    def run(self) -> None:
        while True:
            left_s = max(0.0, self._running.until_ms - now_ms()) / 1000 if self._running else None
            with contextlib.suppress(queue.Empty):
                if (order := self._orders.get(timeout=left_s)) is None:
                    return
                try:
                    self._follow(order)
                    self._confirm(Confirmation(id=order.id, phase=order.phase))
                except EdgenetError as error:
                    self._confirm(Confirmation(id=order.id, phase=order.phase, refused=str(error)[:2000]))
            if self._running and now_ms() >= self._running.until_ms:
                self._end(self._running)

    def _follow(self, order: Experiment) -> None:
        running = self._running
        if order.phase == "end":
            self._ended.append(order.id)
            if running and running.id == order.id:
                self._end(running)
            return
        if running and running.id != order.id:
            raise EdgenetError("it is in another run. Wait until that has ended.")
        if order.id in self._ended:
            raise EdgenetError("it lost touch with this run, and went back to its own settings.")
        running = self._running = running or self._begin(order)
        running.until_ms = now_ms() + order.lease_ms
        if order.phase == "play" and running.feed and not running.is_playing:
            running.is_playing = True
            running.feed.start(now_ms())

    def _begin(self, order: Experiment) -> _Running:
        feed = None
        if order.feed and self._is_source and order.feed.node in (None, self._node):
            if self.open_feed is None:
                raise InputError("it runs inside a program, which plays no feed from its disk. Leave out --on-node.")
            if order.phase != "prepare":
                raise EdgenetError("it came online after the feed had started.")
            feed = self.open_feed(order.id, order.feed)
        self._retune(order.settings)
        log.info("%s: in an operator's run%s.", self._node, "".join(f", with {one!r}" for one in order.settings))
        return _Running(order.id, 0.0, feed)

    def _end(self, running: _Running) -> None:
        self._running = None
        self._ended.append(running.id)
        if running.feed:
            running.feed.cancel()
        self._retune([])
        log.info("%s: back to its own settings.", self._node)
