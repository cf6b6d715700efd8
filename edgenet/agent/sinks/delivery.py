"""Hands each result to the `results` topic, to the node's other sinks, and to whoever waits for it."""

from collections.abc import Callable
from functools import partial

from edgenet.agent.serial_calls import SerialCalls
from edgenet.agent.sinks.durable.lanes import ANSWERS, EVENTS, LIVE, Lane
from edgenet.agent.sinks.durable.publisher import DurablePublisher
from edgenet.agent.sinks.results_log import LINE_WAIT_MS, ResultsLog
from edgenet.fabric.transport.client.network import Network
from edgenet.fabric.wire.envelopes import Publish
from edgenet.fabric.wire.events import Event
from edgenet.fabric.wire.results import Result, for_topic, to_json
from edgenet.io_loop import OnError, guarded

OnResult = Callable[[Result], None]
# How long closing waits for another thread that is delivering.
CLOSE_S = 5.0


class Delivery:
    """Runs on its callers' threads, so no sink may block. A sink that uses a disk must use a `DiskWriter`."""

    def __init__(self, network: Network, on_error: OnError) -> None:
        self._network, self.on_error, self._topic = network, on_error, network.topic_of("results")
        self.sinks: list[OnResult] = []
        self.log: ResultsLog | None = None
        self.durable: DurablePublisher | None = None
        self._calls = SerialCalls(on_error)
        self.flush = self._calls.run

    def put(self, result: Result, is_live: bool, on_result: OnResult | None) -> None:
        """Queues the result, which fixes its order. The caller must then call `flush` while holding no lock."""
        self._calls.put(partial(self._deliver, result, LIVE if is_live else ANSWERS, on_result))

    def replace_log(self, log: ResultsLog | None) -> None:
        before, self.log = self.log, log
        if before:
            self.flush(CLOSE_S)  # A result may be on its way to the old log.
            before.close(timeout_s=LINE_WAIT_MS / 1000)

    def close(self) -> None:
        self.flush(CLOSE_S)
        durable, self.durable = self.durable, None
        if durable:
            durable.close()
            self.flush(CLOSE_S)  # Delivers the results that closing has just made safe.
        if self.log:
            self.log.close()

    def _deliver(self, result: Result, lane: Lane, on_result: OnResult | None) -> None:
        durable = self.durable
        if durable and (self.log or (result.stream and on_result)):
            # Publish first. The log and a folder's record must not hold a result that a kill could keep from the topic.
            durable.publish(lane, self._topic, for_topic(result), partial(self._on_safe, result, on_result))
            return
        # Encode first, because the receiver may change the result's arrays. Publish last, so the receiver need not
        # wait.
        payload = for_topic(result) if durable or self._network.connected else None
        self._give(result, on_result)
        if durable and payload:
            durable.publish(lane, self._topic, payload)
        elif payload:
            self._network.publish(Publish("results", "", payload))

    def _on_safe(self, result: Result, on_result: OnResult | None) -> None:
        self._calls.put(partial(self._give, result, on_result))
        self.flush()

    def publish_event(self, event: Event) -> None:
        """Any thread may call this. If a kill leaves a durable event open, the next process publishes its end."""
        if not (durable := self.durable):
            self._network.publish(Publish("events", "", to_json(event)))
            return
        topic = self._network.topic_of("events")
        end = None if event.kind == "end" else (topic, to_json(event.followed(kind="end", reason="stopped")))
        durable.publish(EVENTS, topic, to_json(event), will=(event.id, end))

    def publish_snapshot(self, snapshot: Publish) -> None:
        """Any thread may call this."""
        if durable := self.durable:
            durable.publish(EVENTS, self._network.topic_of(snapshot.kind, snapshot.to), snapshot.payload)
        else:
            self._network.publish(snapshot)

    def _give(self, result: Result, on_result: OnResult | None) -> None:
        """Gives the result to the sinks and to `on_result`. A sink's error stops the node, but `on_result` runs."""
        hand_over = on_result and partial(guarded, partial(on_result, result), self.on_error)
        try:
            for sink in self.sinks:
                sink(result)
            if log := self.log:
                log.write(result, hand_over)
                return
        except Exception as error:
            self.on_error(error)
        if hand_over:
            hand_over()
