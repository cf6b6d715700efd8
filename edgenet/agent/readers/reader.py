"""What all kinds of stream share: handing frames to the node, counting them, and coming back after a loss."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from datetime import datetime, timezone
from typing import Protocol

from edgenet.agent.runner import Ticket, fault_of
from edgenet.clock import now_ms
from edgenet.errors import EdgenetError
from edgenet.fabric.topology.schema import Stream
from edgenet.fabric.wire.messages import ENDED, StreamState
from edgenet.fabric.wire.results import Reason, Result
from edgenet.streams.actions import Frame
from edgenet.streams.thinning import Thinning

RETRY_S = 1.0
STARTING = "no frame has come yet"

log = logging.getLogger("edgenet")


class Lost(Exception):
    """Its text ends a sentence about the stream, and holds no URL."""


class Taker(Protocol):
    """Where a stream's frames go: to the stream's runner, or to a graph's camera actor."""

    @property
    def default_fps(self) -> float | None:
        """The `max_fps` of a live stream that sets none."""

    def take(self, frame: Frame) -> None: ...
    def take_in_turn(self, frame: Frame) -> None: ...


class Host(Protocol):
    """The node that the stream is on."""

    node: str
    is_draining: bool

    @property
    def stands_by(self) -> bool: ...


class Reader:
    # True for a kind of stream that gives separate pictures, each of which counts, and not a video's frames.
    gives_stills = False

    def __init__(self, name: str, keys: Stream, url: str, host: Host, taker: Taker) -> None:
        self._name, self._keys, self._url, self._host, self._taker = name, keys, url, host, taker
        self._is_live = not self.gives_stills if keys.live is None else keys.live
        self._stopped, self._thinning = threading.Event(), Thinning(keys.max_fps)
        self._problem = STARTING
        self._counts: Counter[str] = Counter()
        self._counting = threading.Lock()

    def read(self) -> None:
        """Until the stream is stopped or has ended for good. Raises Lost if it is worth another try."""
        raise NotImplementedError

    def run(self) -> None:
        while not self._stopped.is_set():
            try:
                self.read()
                break
            except Lost as loss:
                self._report(str(loss))
                self._stopped.wait(RETRY_S)
        if not self._stopped.is_set():
            self._problem = ENDED
            log.info("%s: the stream %s has ended.", self._host.node, self._name)

    def retry_now(self) -> None:
        """The node's file was reloaded. A reader that is holding back its next try makes it now."""

    def stop(self) -> None:
        self._stopped.set()

    def state(self) -> StreamState:
        with self._counting:
            return StreamState(problem=self._problem, **self._counts)

    def _count(self, what: str, amount: int = 1) -> None:
        with self._counting:
            self._counts[what] += amount

    def _report(self, problem: str) -> None:
        """An empty one says that it is up."""
        before, self._problem = self._problem, problem
        if problem == before or self._stopped.is_set():
            return
        if not problem:
            log.info("%s: the stream %s is up.", self._host.node, self._name)
            return
        self._count("losses", not before)
        log.warning("%s: the stream %s is down: %s. Trying again.", self._host.node, self._name, problem)

    def _hand_over(
        self,
        name: str,
        data: object,
        at_ms: float,
        clock_ms: float | None = None,
        fault: EdgenetError | None = None,
        on_end: Callable[[bool], None] | None = None,
    ) -> None:
        """`max_fps` goes by `clock_ms`, if the frames have a time of their own. For a file or folder, this may block.

        `on_end` hears whether the frame was dealt with, which it was not if the node dropped it, stopped or stood by.
        """
        host, end = self._host, on_end or (lambda _: None)

        def on_skip() -> None:
            # Only a node that is stopping skips a file's frame. The rest would be skipped as fast as it can be read.
            if not (self._is_live or on_end or host.stands_by):
                self.stop()
            self._count("skipped")
            end(not (host.is_draining or host.stands_by or self._stopped.is_set()))

        def on_result(result: Result) -> None:
            if result.reason == Reason.STOPPED:
                self.stop()
            end(result.status != "dropped")

        self._count("frames")
        if self._is_live and not self._keys.max_fps:
            self._thinning.max_fps = self._taker.default_fps
        camera, clock_ms = self._camera_of(name), at_ms if clock_ms is None else clock_ms
        if self._thinning.is_too_soon(camera, clock_ms):
            self._count("thinned")
            end(True)
        elif host.stands_by or self._stopped.is_set():
            on_skip()
        else:
            moment = datetime.fromtimestamp(time.time() - (now_ms() - at_ms) / 1000, timezone.utc)
            # A broker cannot be kept waiting, so a topic's pictures wait in the node.
            waits = not (self._is_live or self._keys.topic)
            frame = Frame(
                name=name,
                data=data,
                scheduled_ms=None if waits else at_ms,
                ticket=Ticket(on_result if on_end or not self._is_live else None, on_skip=on_skip),
                fault=fault_of(data, fault),
                is_live=self._is_live,
                has_deadline=self._is_live,
                camera=camera,
                clock_ms=clock_ms,
                time=moment.isoformat(timespec="milliseconds"),
            )
            (self._taker.take_in_turn if waits else self._taker.take)(frame)

    def _camera_of(self, name: str) -> str:
        """Which of the stream's cameras gave the input of that name. Empty if the stream has only one."""
        return ""
