"""What all kinds of stream share: handing frames to the node, counting them, and coming back after a loss."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from edgenet.agent.scenes.scene import Scene
from edgenet.agent.sinks.delivery import Ticket
from edgenet.agent.threads import Threads
from edgenet.clock import now_ms
from edgenet.errors import EdgenetError
from edgenet.fabric.topology.schema import Stream, model_name
from edgenet.fabric.wire.messages import ENDED, StreamState
from edgenet.fabric.wire.results import Reason, Result

RETRY_S = 1.0
STARTING = "no frame has come yet"

log = logging.getLogger("edgenet")


class Lost(Exception):
    """Its text ends a sentence about the stream, and holds no URL."""


class Consumer(Protocol):
    """What a stream's frames go to: a node's event loop, or a graph's camera actor."""

    node: str
    threads: Threads
    is_draining: bool

    @property
    def stands_by(self) -> bool: ...

    def take(
        self,
        name: str,
        data: object,
        ticket: Ticket,
        scheduled_ms: float | None,
        fault: EdgenetError | None = None,
        is_live: bool = False,
    ) -> None: ...


C = TypeVar("C", bound=Consumer)


class Reader(Generic[C]):
    # True for a kind of stream that gives separate pictures, each of which counts, and not a video's frames.
    gives_stills = False

    def __init__(self, name: str, keys: Stream, url: str, loop: C, state_folder: Path) -> None:
        self._name, self._keys, self._url, self._loop = name, keys, url, loop
        self._state_folder = state_folder
        self._is_live = not self.gives_stills if keys.live is None else keys.live
        self.has_stills = self.gives_stills and not self._is_live
        self._stopped = threading.Event()
        self._problem = STARTING
        self._counts: Counter[str] = Counter()
        self._counting = threading.Lock()
        # By camera.
        self._due_ms: dict[str, float] = {}
        self.scene: Scene | None = None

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
            log.info("%s: the stream %s has ended.", self._loop.node, self._name)

    def retry_now(self) -> None:
        """The node's file was reloaded. A reader that is holding back its next try makes it now."""

    def stop(self) -> None:
        self._stopped.set()
        if self.scene:
            self.scene.close()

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
            log.info("%s: the stream %s is up.", self._loop.node, self._name)
            return
        self._count("losses", not before)
        log.warning("%s: the stream %s is down: %s. Trying again.", self._loop.node, self._name, problem)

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
        taken, end = threading.Event(), on_end or (lambda _: None)

        def on_skip() -> None:
            self._count("skipped")
            end(not (self._loop.is_draining or self._loop.stands_by or self._stopped.is_set()))

        def on_refusal() -> None:
            if not on_end:  # Or the rest of a file would be skipped, as fast as it can be read.
                self._stopped.set()
            on_skip()
            taken.set()

        def on_result(result: Result) -> None:
            if result.reason == Reason.STOPPED:
                self.stop()
            end(result.status != "dropped")
            taken.set()

        self._count("frames")
        camera, clock_ms = self._camera_of(name), at_ms if clock_ms is None else clock_ms
        if self._is_too_soon(camera, clock_ms):
            self._count("thinned")
            end(True)
            return
        moment = datetime.fromtimestamp(time.time() - (now_ms() - at_ms) / 1000, timezone.utc)
        ticket = Ticket(stream=self._name, frame_time=moment.isoformat(timespec="milliseconds"))
        # Unless the stream is live, only a node that is stopping skips a frame.
        ticket.on_skip = on_skip if self._is_live else on_refusal
        ticket.camera, ticket.model, ticket.has_deadline = camera, model_name(self._keys.model), self._is_live
        if on_end or not self._is_live:
            ticket.on_accept, ticket.on_result = taken.set, on_result
        if self._loop.stands_by or self._stopped.is_set():
            on_skip()
            return
        if self.scene:
            self.scene.attach(ticket, data, clock_ms)
        if self._is_live:
            self._loop.take(name, data, ticket, at_ms, fault, is_live=True)
        elif self._keys.topic:  # A broker cannot be kept waiting, so the pictures wait in the node.
            self._loop.take(name, data, ticket, at_ms, fault)
        else:
            self._loop.take(name, data, ticket, None, fault)
            taken.wait()

    def _camera_of(self, name: str) -> str:
        """Of the input of that name."""
        return self._name

    def _is_too_soon(self, camera: str, clock_ms: float) -> bool:
        """Frames jitter, so one may be a little early, and the next is then due that much later."""
        if not self._keys.max_fps:
            return False
        gap_ms, due_ms = 1000 / self._keys.max_fps, self._due_ms.get(camera, -math.inf)
        if due_ms - 2 * gap_ms < clock_ms < due_ms - gap_ms / 4:
            return True
        self._due_ms[camera] = (due_ms if abs(clock_ms - due_ms) < gap_ms else clock_ms) + gap_ms
        return False
