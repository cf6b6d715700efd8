"""Hands each result to the `results` topic, to the node's other sinks, and to whoever waits for it."""

import math
import queue
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

from msgspec.structs import replace

from edgenet.agent.sinks.durable.lanes import ANSWERS, EVENTS, LIVE
from edgenet.agent.sinks.durable.publisher import DurablePublisher
from edgenet.agent.sinks.results_log import LINE_WAIT_MS, ResultsLog
from edgenet.clock import now_ms
from edgenet.fabric.core import events as ev
from edgenet.fabric.transport.client.network import Network
from edgenet.fabric.wire.envelopes import Publish
from edgenet.fabric.wire.events import Event
from edgenet.fabric.wire.results import Result, for_topic, to_json
from edgenet.io_loop import guarded

# While a result has waited longer than this to be delivered, the node takes no inputs that can wait.
MAX_LAG_MS = 100.0


@dataclass(slots=True)
class Ticket:
    """Who waits for an input. No callback may block. `on_accept` and `on_skip` run under the event loop's lock."""

    on_result: Callable[[Result], None] | None = None
    on_accept: Callable[[], None] | None = None
    truth: str | None = None
    arrival_s: float | None = None
    stream: str | None = None
    frame_time: str | None = None
    on_skip: Callable[[], None] | None = None
    # Tells the cameras of one stream apart, so that each has its own turn and order.
    camera: str = ""
    # A stream's own model, by its name.
    model: str = ""
    # It may add to the result before anyone else gets it, on the delivery thread; and may need them in order.
    review: Callable[[Result], Result] | None = None
    in_order: bool = False
    is_live: bool = False
    has_deadline: bool = True


class Delivery:
    """No sink may block: one that uses a disk does so through a `DiskWriter`."""

    def __init__(self, network: Network, in_order: bool, on_error: Callable[[BaseException], None]) -> None:
        self._network, self.in_order, self._on_error = network, in_order, on_error
        # When the request ended whose result is being delivered.
        self._in_hand_ms = math.inf
        self.sinks: list[Callable[[Result], None]] = []
        self.log: ResultsLog | None = None
        self.durable: DurablePublisher | None = None
        self._orders: queue.SimpleQueue[ev.Deliver | Callable[[], None] | None] = queue.SimpleQueue()
        self.put = self._orders.put
        # Each stream's oldest request that is still open; and the later ones that have ended, if they are held back.
        self._oldest: Counter[str] = Counter()
        self._ahead: dict[tuple[str, int], ev.Deliver | None] = {}

    def is_lagging(self, at_ms: float) -> bool:
        return at_ms - self._in_hand_ms > MAX_LAG_MS

    def run(self) -> None:
        """A thread of its own, so that tracking a crowd holds up neither inference nor the network."""
        try:
            self._work()
        finally:
            durable, self.durable = self.durable, None
            if durable:
                durable.close()
        if durable:
            self.stop()
            self._work()  # The results that it has just made safe.
        if self.log:
            self.log.close()

    def stop(self) -> None:
        self._orders.put(None)

    def replace_log(self, log: ResultsLog | None) -> None:
        """Between two results, so that none goes to a log that has been closed."""

        def change() -> None:
            before, self.log = self.log, log
            if before:
                before.close(timeout_s=LINE_WAIT_MS / 1000)

        self._orders.put(change)

    def _work(self) -> None:
        while order := self._orders.get():
            if isinstance(order, ev.Deliver):
                self._in_hand_ms = order.ended_ms
                self._in_turn(order)
            else:
                order()
            if self._orders.empty():
                self._in_hand_ms = math.inf

    def _in_turn(self, order: ev.Deliver) -> None:
        stream, is_held = order.stream, self.in_order or cast(Ticket, order.ticket).in_order
        self._ahead[stream, order.number] = order if is_held else None
        if not is_held:
            self.deliver(order)
        while (stream, self._oldest[stream]) in self._ahead:
            if held := self._ahead.pop((stream, self._oldest[stream])):
                self.deliver(held)
            self._oldest[stream] += 1

    def deliver(self, order: ev.Deliver) -> None:
        one = cast(Ticket, order.ticket)
        result = replace(
            order.result, truth=one.truth, arrival_s=one.arrival_s, stream=one.stream, frame_time=one.frame_time
        )
        if one.review:
            # It holds the frame, and a durable result holds its ticket for as long as a broker is away.
            review, one.review = one.review, None
            try:
                result = review(result)
            except Exception as error:
                self._on_error(error)
        result = replace(result, latency_ms=round(result.latency_ms + now_ms() - order.ended_ms, 3))
        durable, topic, lane = self.durable, self._network.topic_of("results"), LIVE if one.is_live else ANSWERS
        if durable and (self.log or (one.stream and one.on_result)):
            # The log and a folder's record must hold no result that a kill could still keep from the topic.
            durable.publish(lane, topic, for_topic(result), partial(self._orders.put, partial(self._give, one, result)))
            return
        # This comes first, because the result's owner may change its arrays; but it need not wait for the socket.
        payload = for_topic(result) if durable or self._network.connected else None
        self._give(one, result)
        if durable and payload:
            durable.publish(lane, topic, payload)
        elif payload:
            self._network.publish(Publish("results", "", payload))

    def publish_event(self, event: Event) -> None:
        """From any thread. If the process is killed while the event is open, the next one publishes its end."""
        if not (durable := self.durable):
            self._network.publish(Publish("events", "", to_json(event)))
            return
        topic = self._network.topic_of("events")
        end = None if event.kind == "end" else (topic, to_json(event.followed(kind="end", reason="stopped")))
        durable.publish(EVENTS, topic, to_json(event), will=(event.id, end))

    def publish_snapshot(self, snapshot: Publish) -> None:
        """From any thread."""
        if durable := self.durable:
            durable.publish(EVENTS, self._network.topic_of(snapshot.kind, snapshot.to), snapshot.payload)
        else:
            self._network.publish(snapshot)

    def _give(self, ticket: Ticket, result: Result) -> None:
        """After an error the node stops, but this thread goes on, so that each open input still gets its result."""
        on_result = ticket.on_result and partial(guarded, partial(ticket.on_result, result), self._on_error)
        try:
            for sink in self.sinks:
                sink(result)
            if log := self.log:
                log.write(result, on_result)
                return
        except Exception as error:
            self._on_error(error)
        if on_result:
            on_result()
