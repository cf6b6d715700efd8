"""Sets up the sinks that a node's topology asks for: durable results, a log, metrics and Home Assistant."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from edgenet.agent.loop import EventLoop
from edgenet.agent.sinks.durable import DurablePublisher
from edgenet.agent.sinks.home_assistant import HomeAssistant
from edgenet.agent.sinks.results_log import ResultsLog
from edgenet.agent.streams import Streams
from edgenet.topology.fleet import Topology
from edgenet.topology.listening import metrics_address
from edgenet.wire.messages import State
from edgenet.wire.results import Result

if TYPE_CHECKING:
    from edgenet.agent.sinks.metrics import Metrics

SPOOL = "spool.sqlite"


class Outputs:
    def __init__(self, loop: EventLoop, folder: Path, streams: Streams) -> None:
        """`folder` is where the node keeps its state."""
        self._loop, self._streams, own = loop, streams, loop.topology
        self._home: HomeAssistant | None = None
        self._metrics: Metrics | None = None
        if address := metrics_address(own.file.nodes[loop.node]):
            from edgenet.agent.sinks import metrics

            self._metrics = metrics.Metrics(own.name, loop.node, self._state, lambda: len(loop.peer_states()))
            self._metrics.listen(*address)
        self._durable: DurablePublisher | None = None
        if own.file.outputs.durable and own.brokers and loop.node in own.sources:
            self._durable = DurablePublisher(
                loop.node, folder / SPOOL, own.brokers, loop.network.login, loop.counts, loop.has_open_requests
            )

    def _state(self) -> State:
        return replace(self._loop.state(), streams=self._streams.states())

    def start(self) -> None:
        if self._durable:
            self._loop.delivery.durable = self._durable
            self._durable.start(self._loop.threads)

    def troubles(self) -> dict[str, str]:
        results_log, durable = self._loop.delivery.log, self._durable
        return {
            "results_log": results_log.check() if results_log else "",
            "results_store": durable.problem if durable else "",
        }

    def connect(self, own: Topology, results_log: ResultsLog | None) -> None:
        """In place of those of the topology before."""
        loop, keys, before, home = self._loop, own.file.outputs, self._home, None
        if keys.home_assistant and loop.node in own.sources:
            home = HomeAssistant(loop, own, self._streams)
            home.announce()
            loop.threads.spawn("home assistant", home.run, is_awaited=False)
        if before:
            before.stop()
            before.withdraw(home)
        self._home = home
        sinks: list[Callable[[Result], None] | None] = [self._metrics, home]
        loop.delivery.sinks = [sink for sink in sinks if sink]
        loop.delivery.replace_log(results_log)

    def announce(self) -> None:
        """To a broker that has just been reached."""
        if self._home:
            self._home.announce()

    def close(self) -> None:
        if self._home:
            self._home.stop()
        if metrics := self._metrics:
            self._metrics = None
            metrics.close()
