"""Keeps one order of each kind in force while its operator repeats it (a lease), and replies to every copy."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from edgenet.agent.control.thread import ControlThread
from edgenet.clock import now_ms
from edgenet.errors import EdgenetError, refusing
from edgenet.fabric.wire.measuring import Measured
from edgenet.fabric.wire.order_envelope import Order, Reply

MAX_ENDED, MAX_REFUSAL_CHARACTERS = 64, 2000

Body = TypeVar("Body")


@dataclass
class Lease:
    order: Order
    # The broker that delivered the order's first copy.
    broker: int
    reply: Reply
    send: Callable[[Reply], None]
    until_ms: float = 0.0

    @property
    def is_alive(self) -> bool:
        return now_ms() < self.until_ms

    def report(self, **changes: object) -> None:
        self.reply = replace(self.reply, **changes)
        self.send(self.reply)


class OrderHandler(Generic[Body]):
    """Carries out one kind of order. `follow` and `release` run on the control thread."""

    # The refusal that a second operator gets.
    busy: str

    def objection(self, body: Body) -> str | None:
        """Returns a reason to refuse this copy of an order. It runs on the network's thread, and must not block."""
        return None

    def follow(self, body: Body, lease: Lease) -> Measured | None:
        """Runs for a new order, and again if its body changes. An error becomes the node's refusal."""
        raise NotImplementedError

    def release(self, lease: Lease) -> None:
        """Runs when the operator has ended the order, or has stopped repeating it."""


class LeaseHolder:
    def __init__(self, handler: OrderHandler[Any], thread: ControlThread, send: Callable[[Reply], None]) -> None:
        self._handler, self._thread, self._send, self._lock = handler, thread, send, threading.Lock()
        # The control thread runs `_update` until the handler follows the wanted lease.
        self._wanted: Lease | None = None
        self._followed: Lease | None = None
        self._followed_body: object = None
        # A late copy from a second broker must not start an ended order again.
        self._ended: deque[str] = deque(maxlen=MAX_ENDED)

    def hear(self, order: Order, broker: int) -> None:
        """Handles one copy of an order. Raises EdgenetError to refuse the order."""
        with self._lock:
            lease = self._wanted
            if not order.lease_ms:
                self._ended.append(order.id)
                if not (self._followed and self._followed.order.id == order.id):
                    self._send(Reply(id=order.id, phase="ended"))
                if not (lease and lease.order.id == order.id):
                    return
            elif order.id in self._ended:
                return
            else:
                if lease and lease.order.id != order.id:
                    if lease.is_alive and not self._handler.objection(lease.order.body):
                        raise EdgenetError(self._handler.busy)
                    lease = None
                if objection := self._handler.objection(order.body):
                    raise EdgenetError(objection)
                lease = self._wanted = lease or Lease(order, broker, Reply(id=order.id), self._send)
                self._send(lease.reply)
            lease.order, lease.until_ms = order, now_ms() + order.lease_ms
            self._thread.run_at(lease.until_ms, self._update)
            if lease is not self._followed or order.body != self._followed_body:
                self._thread.run_soon(self._update)

    def _update(self) -> None:
        with self._lock:
            lease = self._wanted = self._wanted if self._wanted and self._wanted.is_alive else None
        if (before := self._followed) is not lease:
            if before:
                self._handler.release(before)
            self._followed, self._followed_body = lease, None
            if before and not before.order.lease_ms:
                before.report(phase="ended")
        if lease and (body := lease.order.body) != self._followed_body:
            self._followed_body = body
            try:
                with refusing():
                    measured = self._handler.follow(body, lease)
                lease.report(phase="done", measured=measured)
            except EdgenetError as error:
                lease.report(phase="done", refused=str(error)[:MAX_REFUSAL_CHARACTERS])
