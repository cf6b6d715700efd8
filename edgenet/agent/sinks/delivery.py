"""Hands each result to whoever waits for it, to the `results` topic and to the node's other outputs."""

import queue
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from msgspec.structs import replace

from edgenet.core import events as ev
from edgenet.transport.client.network import Network
from edgenet.wire.envelopes import Publish
from edgenet.wire.results import Result, for_topic


@dataclass(slots=True)
class Ticket:
    """Who waits for an input. `on_result` runs on the delivery thread, the other two under the event loop's lock."""

    on_result: Callable[[Result], None] | None = None
    on_accept: Callable[[], None] | None = None
    truth: str | None = None
    arrival_s: float | None = None
    stream: str | None = None
    frame_time: str | None = None
    on_skip: Callable[[], None] | None = None


class Delivery:
    def __init__(self, network: Network, in_order: bool) -> None:
        self._network, self.in_order = network, in_order
        self.sinks: list[Callable[[Result], None]] = []
        self._orders: queue.SimpleQueue[ev.Deliver | None] = queue.SimpleQueue()
        self.put = self._orders.put

    def run(self) -> None:
        """A thread of its own, so that a user's slow callback holds up neither inference nor the network."""
        # Each stream's oldest request that is still open; and the later ones that have ended, if they are held back.
        oldest, ahead = Counter[str](), dict[tuple[str, int], ev.Deliver | None]()
        while order := self._orders.get():
            stream, is_held = order.stream, self.in_order
            ahead[stream, order.number] = order if is_held else None
            if not is_held:
                self.deliver(order)
            while (stream, oldest[stream]) in ahead:
                if held := ahead.pop((stream, oldest[stream])):
                    self.deliver(held)
                oldest[stream] += 1

    def stop(self) -> None:
        self._orders.put(None)

    def deliver(self, order: ev.Deliver) -> None:
        one = cast(Ticket, order.ticket)
        result = replace(
            order.result, truth=one.truth, arrival_s=one.arrival_s, stream=one.stream, frame_time=one.frame_time
        )
        # These come first, because the result's owner may change its arrays; but it need not wait for the socket.
        payload = for_topic(result) if self._network.connected else None
        for sink in self.sinks:
            sink(result)
        if one.on_result:
            one.on_result(result)
        if payload:
            self._network.publish(Publish("results", "", payload))
