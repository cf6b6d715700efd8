"""Applies the settings of an operator's experiment, plays its feed, and then goes back to the node's own settings."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from edgenet.agent.control.leases import MAX_ENDED, Lease, OrderHandler
from edgenet.clock import now_ms
from edgenet.errors import EdgenetError
from edgenet.fabric.wire.experiments import Experiment, OwnFeed

log = logging.getLogger("edgenet")


class FeedPlayer(Protocol):
    def start(self, start_ms: float) -> None: ...

    def cancel(self) -> None: ...


class Experiments(OrderHandler[Experiment]):
    busy = "it is in another run. Wait until that has ended."

    def __init__(self, node: str, is_source: bool, retune: Callable[[Sequence[str]], None]) -> None:
        self._node, self._is_source, self._retune = node, is_source, retune
        # Set only by a program that allows an operator to play pictures from this node's disk.
        self.open_feed: Callable[[str, OwnFeed], FeedPlayer] | None = None
        self._feed: FeedPlayer | None = None
        self._is_running = self._is_playing = False
        # A run whose lease has lapsed must not start again, or its feed would play twice.
        self._released: deque[str] = deque(maxlen=MAX_ENDED)

    def follow(self, body: Experiment, lease: Lease) -> None:
        if not self._is_running:
            self._begin(body, lease.order.id)
        if body.is_playing and self._feed and not self._is_playing:
            self._is_playing = True
            self._feed.start(now_ms())

    def _begin(self, body: Experiment, run: str) -> None:
        if run in self._released:
            raise EdgenetError("it lost touch with this run, and went back to its own settings.")
        self._feed = None
        if body.feed and self._is_source and body.feed.node in (None, self._node):
            if self.open_feed is None:
                raise EdgenetError("it runs inside a program, which plays no feed from its disk. Leave out --on-node.")
            if body.is_playing:
                raise EdgenetError("it came online after the feed had started.")
            self._feed = self.open_feed(run, body.feed)
        self._retune(body.settings)
        self._is_running, self._is_playing = True, False
        log.info("%s: in an operator's run%s.", self._node, "".join(f", with {one!r}" for one in body.settings))

    def release(self, lease: Lease) -> None:
        if self._is_running:
            self._is_running = False
            self._released.append(lease.order.id)
            if self._feed:
                self._feed.cancel()
            self._retune([])
            log.info("%s: back to its own settings.", self._node)
