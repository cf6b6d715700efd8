"""A node as it is left running on a board: its runtime, with stored orders, streams, outputs and metrics around it."""

import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from edgenet.agent.control.bootstrap import fetch_pushed_model
from edgenet.agent.control.reconciler import Reconciler, describe
from edgenet.agent.control.store import Store
from edgenet.agent.runtime import Runtime
from edgenet.agent.sinks.home_assistant import HomeAssistant
from edgenet.agent.sinks.results_log import ResultsLog
from edgenet.agent.streams import Streams
from edgenet.bundle.manifest import MANIFEST, Bundle, open_bundle
from edgenet.engine.sessions import clash
from edgenet.errors import EdgenetError, InputError, refusing
from edgenet.files import expanded
from edgenet.topology.fleet import Topology
from edgenet.topology.listening import metrics_address
from edgenet.topology.load import TopologySource, read_topology
from edgenet.wire.envelopes import BrokerChanged, NetworkEvent
from edgenet.wire.messages import State
from edgenet.wire.orders import DesiredState
from edgenet.wire.results import Result

if TYPE_CHECKING:
    from edgenet.agent.sinks.metrics import Metrics

MAX_TROUBLE_CHARACTERS = 400

log = logging.getLogger("edgenet")


class Station:
    def __init__(
        self,
        topology: str,
        settings: Sequence[str],
        node: str | None,
        credentials: Path | None = None,
        vet: Callable[[Topology, Bundle], None] = lambda *_: None,
        reload: threading.Event | None = None,
    ) -> None:
        """`vet` may refuse the start before the model is loaded. Setting `reload` has the file read again."""
        self._name, self._settings = topology, settings
        source = read_topology(topology, settings)
        fleet = source.without_model()
        if node is None and not fleet.sources:  # That is a mistake, which this reports with any others.
            source.fitted(source.open_model().manifest)
        self._node = node = node or fleet.only_source()
        fleet.require_node(node)
        self._troubles = {"runtime_clash": clash()}
        store = Store(fleet.name, node)
        own, bundle, standing = self._boot(source, store, credentials)
        if standing.revision:
            log.info("%s: follows the standing orders: %s.", node, describe(bundle, standing))
        vet(own, bundle)
        self._digest, self._log = fleet.digest, self._log_of(own)
        self._home: HomeAssistant | None = None
        self._streams = Streams(node)
        self._planned = self._streams.plan(own)
        self.runtime = runtime = Runtime(own, bundle, node, credentials=credentials)
        self.reconciler = Reconciler(runtime, store, source, standing)
        runtime.on_order, runtime.gossip_fields = self._hear, self._gossip_fields
        self._reload = reload or threading.Event()
        self._metrics = self._serve_metrics(own)
        self._connect_outputs(own)

    def _boot(self, source: TopologySource, store: Store, login: Path | None) -> tuple[Topology, Bundle, DesiredState]:
        """Whatever is wrong with what is stored, the node still starts if its file allows."""
        node, fleet = self._node, source.without_model()
        try:
            standing = store.standing()
        except InputError as error:
            log.warning("%s: %s Going on without the orders in it.", node, error)
            standing = DesiredState()
        pushed = standing.models.of(node)
        bundle = pushed and store.bundle(pushed)
        if not bundle and fleet.brokers and not (source.model_folder / MANIFEST).exists():
            if not (fetched := fetch_pushed_model(fleet, node, store, standing, login)):
                raise InputError(
                    f"{source.model_folder} is not a bundle's folder, and the brokers know of no pushed model. "
                    "Correct `model`, copy the bundle there, or run `edgenet model push` while a node is online."
                )
            standing, pushed = fetched, fetched.models.of(node)
            bundle = pushed and open_bundle(store.place_of(pushed.digest))
        try:
            if pushed and not bundle:
                raise InputError(f"its copy of model {pushed.model} is missing or damaged.")
            bundle = bundle or source.open_model()
            return source.fitted(bundle.manifest, standing.settings), bundle, standing
        except InputError as error:
            if not standing.revision or not (source.model_folder / MANIFEST).exists():
                raise
            bundle = source.open_model()
            own = source.fitted(bundle.manifest)
            log.warning("%s: starting from its file alone: %s", node, error)
            return own, bundle, DesiredState()

    def start(self) -> None:
        self._streams.follow(self._planned, self.runtime)
        self.runtime.start()
        self.runtime.spawn("orders", lambda: self.reconciler.run(self._reload_if_asked), is_awaited=False)

    def close(self) -> None:
        self.reconciler.stop()
        self._streams.stop()
        if self._home:
            self._home.stop()
        self.runtime.close()
        if metrics := self._metrics:
            self._metrics = None
            metrics.close()

    def _hear(self, event: NetworkEvent) -> None:
        self.reconciler.hear(event)
        if isinstance(event, BrokerChanged) and event.connected and self._home:
            self._home.announce()

    def _gossip_fields(self) -> dict[str, object]:
        troubles = self._troubles | {
            "cpu_fall_back": " ".join(self.runtime.inference.engine.warnings),
            "orders_not_followed": self.reconciler.problem,
            "results_log": self._log.problem if self._log else "",
        }
        return {
            "revision": self.reconciler.standing.revision,
            "topology": self._digest,
            "troubles": {kind: text[:MAX_TROUBLE_CHARACTERS] for kind, text in troubles.items() if text},
            "streams": self._streams.states(),
        }

    def _reload_if_asked(self) -> None:
        if self._reload.is_set():
            self._reload.clear()
            try:
                self._read_again()
                self._troubles["file_refused"] = ""
                log.info("%s: reloaded %s.", self._node, self._name)
            except EdgenetError as error:
                self._troubles["file_refused"] = str(error)
                log.warning("%s: goes on as it was, because its file is refused:\n%s", self._node, error)
            self.runtime.gossip()

    def _read_again(self) -> None:
        """The standing orders stay on top of the new file."""
        with refusing():
            source = read_topology(self._name, self._settings)
            before, after = self.reconciler.source.without_model(), source.without_model()
            after.require_node(self._node)
            fixed = [_fixed(one, self._node) for one in (before, after)]
            if changed := [what for what in fixed[0] if fixed[0][what] != fixed[1][what]]:
                raise InputError(f"{self._name}: a change of {' and '.join(changed)} needs a restart.")
            ready = self.reconciler.fit(source, self.reconciler.standing)
            planned, results_log = self._streams.plan(after), self._log_of(after)
            self.runtime.prepare(ready.own, ready.bundle)
        self.reconciler.reload(source, ready)
        self._digest, self._log = after.digest, results_log
        self._connect_outputs(ready.own)
        self._streams.follow(planned, self.runtime)

    def _log_of(self, own: Topology) -> ResultsLog | None:
        name = own.file.nodes[self._node].results_log
        return ResultsLog(self._node, own.folder / expanded(name)) if name else None

    def _serve_metrics(self, own: Topology) -> "Metrics | None":
        if not (address := metrics_address(own.file.nodes[self._node])):
            return None
        from edgenet.agent.sinks.metrics import Metrics

        def state() -> State:
            return replace(self.runtime.state(), streams=self._streams.states())

        metrics = Metrics(own.name, self._node, state, lambda: len(self.runtime.peer_states()))
        metrics.listen(*address)
        return metrics

    def _connect_outputs(self, own: Topology) -> None:
        outputs, before, home = own.file.outputs, self._home, None
        if outputs.home_assistant and self._node in own.sources:
            streams = own.file.nodes[self._node].streams
            home = HomeAssistant(self.runtime.network, own.name, self._node, outputs.discovery_prefix, streams)
            home.announce()
            self.runtime.spawn("home assistant", home.run, is_awaited=False)
        if before:
            before.stop()
            before.withdraw(home)
        self._home = home
        sinks: list[Callable[[Result], None] | None] = [self._log, self._metrics, home]
        self.runtime.outputs.sinks = [sink for sink in sinks if sink]


def _fixed(topology: Topology, node: str) -> dict[str, object]:
    """What a node cannot change while it runs."""
    own = replace(topology.file.nodes[node], role="worker", stages=[], streams={}, results_log=None)
    return {
        "the fleet's name or brokers": (topology.name, topology.brokers),
        "the shape, the nodes, their roles or their stages": topology.layout,
        f"{node}'s processor, buffer, metrics or emulation": (own, topology.emulation(node)),
    }
