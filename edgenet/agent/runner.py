"""Drives a node's stream programs: their runs go to the core, and their results to the node's delivery.

A program works on whichever thread brings it a frame or an answer, so an answer costs no change of threads. Only a
stream with a scene or a gate has more to do than a worker or the network can wait for. All such streams share two
threads for that work.
"""

import logging
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol, cast

from msgspec.structs import replace

from edgenet.agent.sinks.delivery import Delivery
from edgenet.agent.sinks.scene_outputs import SceneOutputs
from edgenet.agent.threads import SerialThread, Threads
from edgenet.bundle.arrays import held_bytes
from edgenet.bundle.inputs import MAX_INPUT_BYTES, TooLarge
from edgenet.clock import now_ms
from edgenet.errors import EdgenetError, InputError
from edgenet.fabric.core import events as ev
from edgenet.fabric.core.identity import Outlook
from edgenet.fabric.wire.results import Reason, Result
from edgenet.inline import reason_of
from edgenet.streams.actions import Action, Announcement, Answered, Drawing, Frame, Skipped, Taken
from edgenet.streams.program import StreamProgram
from edgenet.streams.scene import draw
from edgenet.streams.tickets import LookRun

# A giver that can wait gets so many inputs ahead of the node. It is woken when only the second figure are left.
AHEAD, REFILL_AT = 4, 1
# A larger input takes the whole of that lead.
LARGE_BYTES = 16 << 20
# A live frame is skipped if the work on earlier ones takes longer than this. Its reader would fall behind.
# A gate gets the second time, as it catches up on all the frames that waited for a look.
LIVE_WAIT_S, GATED_WAIT_S = 0.02, 0.1
# How long a closing node waits for results that other threads have in hand.
LAST_RESULTS_S = 10.0

log = logging.getLogger("edgenet")


@dataclass(slots=True)
class Ticket:
    """Who waits for a frame. None of the calls may block."""

    on_result: Callable[[Result], None] | None = None
    # Called with the time, when a frame that waited has been taken.
    on_accept: Callable[[float], None] | None = None
    on_skip: Callable[[], None] | None = None
    truth: str | None = None
    arrival_s: float | None = None
    # What the frame takes of its giver's lead.
    places: int = 0


def fault_of(data: object, error: EdgenetError | None) -> tuple[Reason, str] | None:
    """For `Frame.fault`. `error` is what went wrong while the input was read."""
    if isinstance(data, bytes) and len(data) > MAX_INPUT_BYTES:
        error = TooLarge(len(data))
    return (reason_of(error), str(error)) if error else None


class Core(Protocol):
    """The node's core, behind its lock."""

    node: str

    def handle(self, event: ev.Event) -> None: ...
    def outlook(self, model: str) -> Outlook: ...


class Runners:
    """What a node's runners share."""

    def __init__(self, core: Core, delivery: Delivery, threads: Threads) -> None:
        self.node, self.handle, self.outlook, self.delivery = core.node, core.handle, core.outlook, delivery
        self.tracking, self.pictures = SerialThread("tracking", threads.fail), SerialThread("pictures", threads.fail)
        self.in_order = False
        self.all: weakref.WeakSet[Runner] = weakref.WeakSet()

    def finish(self) -> None:
        """Returns once the results that the core has given are delivered. The core must have stopped."""
        give_up = time.monotonic() + LAST_RESULTS_S
        while any(one.is_busy for one in list(self.all)) and time.monotonic() < give_up:
            time.sleep(0.001)
        self.tracking.wait(LAST_RESULTS_S)
        self.pictures.wait(LAST_RESULTS_S)


class Runner:
    def __init__(self, program: StreamProgram, shared: Runners, outputs: SceneOutputs | None = None) -> None:
        """`outputs` is for a program that has a scene."""
        self._program, self._shared, self.outputs = program, shared, outputs
        program.on_reply = self._hear_later if outputs else self._hear_soon
        # Held while the program works and its results get their places, which keeps those in order.
        self._lock = threading.Lock()
        self._has_room, self._door, self._ahead = threading.Condition(self._lock), threading.Lock(), 0
        shared.all.add(self)

    @property
    def is_busy(self) -> bool:
        return self._program.open_frames > 0 or self._lock.locked()

    @property
    def default_fps(self) -> float | None:
        return self._program.default_fps

    def take(self, frame: Frame) -> None:
        if frame.is_live and self.outputs:
            if not self._lock.acquire(timeout=GATED_WAIT_S if self._program.has_gate else LIVE_WAIT_S):
                self._carry_out(Skipped(frame))
                return
            self._lock.release()
        self._program.in_order = self._shared.in_order
        outlook = self._shared.outlook(self._program.model) if self._program.has_gate else None
        try:
            self._step(self._program.take, frame, outlook)
        except BaseException:  # After Ctrl-C in a user's program, the core may never hear of the frame.
            self._step(self._program.abandon, frame, now_ms())
            raise

    def take_in_turn(self, frame: Frame) -> None:
        """As `take`, but it blocks while enough of the givers' frames wait for the node."""
        ticket, frame.giver_waits = cast(Ticket, frame.ticket), True
        places = AHEAD if held_bytes(frame.data) > LARGE_BYTES else 1
        try:
            # Givers queue at the door, or one that has just been answered would pass those that wait.
            with self._door, self._lock:
                self._has_room.wait_for(lambda: self._ahead + places <= AHEAD)
                ticket.places, self._ahead = places, self._ahead + places
            self.take(frame)
        except BaseException:
            with self._lock:
                self._free_places(ticket)
            raise

    def _free_places(self, ticket: Ticket) -> None:
        if ticket.places:
            ticket.places, self._ahead = 0, self._ahead - ticket.places
            if self._ahead <= REFILL_AT:
                self._has_room.notify_all()

    def _hear(self, reply: ev.Reply) -> None:
        self._step(self._program.hear, reply, now_ms())

    def _hear_soon(self, reply: ev.Reply) -> None:
        (self._hear_later if isinstance(reply.ticket, LookRun) else self._hear)(reply)

    def _hear_later(self, reply: ev.Reply) -> None:
        if isinstance(reply, ev.Interim) and not self._lock.locked():  # A worker is idle until this has been answered.
            self._hear(reply)
        else:
            self._shared.tracking.put(partial(self._hear, reply))

    def sweep(self, is_up: bool) -> None:
        if self.outputs:
            self._shared.tracking.put(lambda: self._step(self._program.sweep, is_up, now_ms()))

    def repeat(self) -> None:
        """Gives the counts and the last snapshot again, for a subscriber that has just started."""
        if self.outputs and self._program.scene:
            self._program.scene.repeat_counts()
            self.outputs.repeat_snapshot()

    def close(self) -> None:
        """Ends the stream's open events."""
        self._step(self._program.close, "stopped", now_ms())
        if self.outputs:
            self._shared.pictures.put(self.outputs.close)

    def _step(self, call: Callable[..., list[Action]], *arguments: object) -> None:
        later: list[ev.InputArrived | ev.Tell] = []
        with self._lock:
            for action in (actions := call(*arguments)):
                if isinstance(action, ev.InputArrived | ev.Tell):
                    later.append(action)
                else:
                    self._carry_out(action)
        # A sink's error stops the node, the core may reply at once, and a log may block. So these hold no lock.
        if len(later) < len(actions):
            self._shared.delivery.flush()
        for action in later:
            if isinstance(action, ev.Tell):
                log.log(logging.WARNING if action.warning else logging.INFO, "%s: %s", self._shared.node, action.text)
            else:
                self._shared.handle(action)

    def _carry_out(self, action: Taken | Answered | Skipped | Announcement | Drawing) -> None:
        if isinstance(action, Announcement):
            self._shared.pictures.put(partial(cast(SceneOutputs, self.outputs).announce, action))
            return
        if isinstance(action, Drawing):
            self._shared.pictures.put(partial(self._draw, action))
            return
        ticket = cast(Ticket | None, action.frame.ticket) or Ticket()
        self._free_places(ticket)
        if isinstance(action, Answered):
            latency_ms = round(action.result.latency_ms + now_ms() - action.ended_ms, 3)
            result = replace(action.result, latency_ms=latency_ms, truth=ticket.truth, arrival_s=ticket.arrival_s)
            self._shared.delivery.put(result, action.frame.is_live, ticket.on_result)
        elif isinstance(action, Taken) and ticket.on_accept:
            ticket.on_accept(action.at_ms)
        elif isinstance(action, Skipped) and ticket.on_skip:
            ticket.on_skip()

    def _draw(self, drawing: Drawing) -> None:
        try:
            data = draw(drawing, drawing.picture)
            cast(SceneOutputs, self.outputs).show(drawing, data)
        except InputError:
            data = None
        self._step(self._program.drawn, drawing, data, now_ms())
