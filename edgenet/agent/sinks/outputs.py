"""Sets up the sinks that a node's topology asks for: durable results, a log, metrics and Home Assistant."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from edgenet.agent.loop import EventLoop
from edgenet.agent.readers import Streams
from edgenet.agent.sinks.announced import Announced
from edgenet.agent.sinks.durable.lanes import EVENTS
from edgenet.agent.sinks.durable.publisher import DurablePublisher
from edgenet.agent.sinks.home_assistant import HomeAssistant
from edgenet.agent.sinks.missed_events import MissedEvents
from edgenet.agent.sinks.outcomes import OutcomeWatch
from edgenet.agent.sinks.results_log import ResultsLog
from edgenet.clock import now_ms
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.topology.listening import metrics_address
from edgenet.fabric.wire.messages import State
from edgenet.fabric.wire.results import Result

if TYPE_CHECKING:
    from edgenet.agent.sinks.metrics import Metrics

# Home Assistant says when it is back, which ends the wait. So events can afford to wait longer for it than for others.
HOME_HOLD_MS = 30_000.0


class Outputs:
    def __init__(self, loop: EventLoop, folder: Path, streams: Streams) -> None:
        """`folder` is where the node keeps its state."""
        self._loop, self._streams, own = loop, streams, loop.topology
        self._home: HomeAssistant | None = None
        self._announced, self._missed, self._outcomes = Announced(folder), MissedEvents(), OutcomeWatch()
        self._metrics: Metrics | None = None
        if address := metrics_address(own.file.nodes[loop.node]):
            from edgenet.agent.sinks import metrics

            self._metrics = metrics.Metrics(own.name, loop.node, self._state, lambda: len(loop.peer_states()))
            self._metrics.listen(*address)
        self._durable: DurablePublisher | None = None
        if own.file.outputs.durable and own.brokers and loop.node in own.sources:
            self._durable = DurablePublisher(
                loop.node, folder, own.brokers, loop.network.login, loop.counts, loop.threads.fail
            )
            self._durable.on_event_sent = self._on_event_sent

    def _on_event_sent(self, topic: str, payload: bytes) -> None:
        if self._home:
            self._missed.sent(topic, payload, now_ms())

    def _state(self) -> State:
        return replace(self._loop.state(), streams=self._streams.states())

    def start(self) -> None:
        if self._durable:
            self._loop.delivery.durable = self._durable
            self._durable.start()

    def troubles(self) -> dict[str, str]:
        results_log, durable = self._loop.delivery.log, self._durable
        return {
            "results_log": results_log.problem() if results_log else "",
            "results_store": durable.check() if durable else "",
            **self._outcomes.troubles(self._streams.states(), self._loop.longest_deadline_ms(), now_ms()),
        }

    def connect(self, own: Topology, results_log: ResultsLog | None) -> None:
        """Replaces the sinks of the previous topology."""
        loop, keys, before, home = self._loop, own.file.outputs, self._home, None
        if keys.home_assistant and loop.node in own.sources:
            home = HomeAssistant(loop, own, self._streams, self._announced, self._missed)
            home.announce()
            home.start()
        if before:
            before.stop()
        if before and home:
            before.hand_over(home)
        self._home = home
        self._withdraw_entities()
        if self._durable:
            self._durable.keep_live_order(keys.in_order)
            self._durable.events_hold_ms = HOME_HOLD_MS if home else EVENTS.hold_ms
        sinks: list[Callable[[Result], None] | None] = [self._outcomes, self._metrics, home]
        loop.delivery.sinks = [sink for sink in sinks if sink]
        loop.delivery.replace_log(results_log)

    def announce(self) -> None:
        """Announces the entities to a broker that has just been reached."""
        self._missed.broker_reached(now_ms())
        if self._home:
            self._home.announce()
        self._withdraw_entities()

    def _withdraw_entities(self) -> None:
        home, network = self._home, self._loop.network
        self._announced.withdraw(
            lambda topic: bool(home and home.has_entity(topic)), lambda topic: network.retain(topic, b"")
        )

    def save(self) -> None:
        """Call it on a thread that may wait for the disk."""
        self._announced.save()

    def close(self) -> None:
        if self._home:
            self._home.stop()
        if metrics := self._metrics:
            self._metrics = None
            metrics.close()
