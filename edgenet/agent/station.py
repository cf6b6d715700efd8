"""A node as it is left running on a board: its runtime, with stored orders, streams, outputs and metrics around it."""

import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from edgenet.agent.home_assistant import HomeAssistant
from edgenet.agent.newcomer import fetch_pushed_model
from edgenet.agent.results_log import ResultsLog
from edgenet.agent.runtime import Runtime
from edgenet.agent.steward import Steward, describe
from edgenet.agent.store import Store
from edgenet.agent.streams import Streams
from edgenet.bundle.manifest import MANIFEST, Bundle, open_bundle
from edgenet.core import events as ev
from edgenet.engine.sessions import clash
from edgenet.errors import EdgenetError, InputError, refusing
from edgenet.files import expanded
from edgenet.topology.fleet import Topology
from edgenet.topology.listening import metrics_address
from edgenet.topology.load import Written, read_topology
from edgenet.wire.messages import State
from edgenet.wire.orders import Standing
from edgenet.wire.results import Result

if TYPE_CHECKING:
    from edgenet.agent.metrics import Metrics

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
        written = read_topology(topology, settings)
        fleet = written.without_model()
        if node is None and not fleet.sources:  # That is a mistake, which this reports with any others.
            written.fitted(written.open_model().manifest)
        self._node = node = node or fleet.only_source()
        fleet.require_node(node)
        self._troubles = {"runtime_clash": clash()}
        store = Store(fleet.name, node)
        own, bundle, standing = self._boot(written, store, credentials)
        if standing.revision:
            log.info("%s: follows the standing orders: %s.", node, describe(bundle, standing))
        vet(own, bundle)
        self._digest, self._log = fleet.digest, self._log_of(own)
        self._home: HomeAssistant | None = None
        self._streams = Streams(node)
        self._planned = self._streams.plan(own)
        self.runtime = runtime = Runtime(own, bundle, node, credentials=credentials)
        self.steward = Steward(runtime, store, written, standing)
        runtime.on_order, runtime.gossip_fields = self._hear, self._gossip_fields
        self._reload = reload or threading.Event()
        self._metrics = self._serve_metrics(own)
        self._connect_outputs(own)

    def _boot(self, written: Written, store: Store, login: Path | None) -> tuple[Topology, Bundle, Standing]:
        """Whatever is wrong with what is stored, the node still starts if its file allows."""
        node, fleet = self._node, written.without_model()
        try:
            standing = store.standing()
        except InputError as error:
            log.warning("%s: %s Going on without the orders in it.", node, error)
            standing = Standing()
        pushed = standing.models.of(node)
        bundle = pushed and store.bundle(pushed)
        if not bundle and fleet.brokers and not (written.model_folder / MANIFEST).exists():
            if not (fetched := fetch_pushed_model(fleet, node, store, standing, login)):
                raise InputError(
                    f"{written.model_folder} is not a bundle's folder, and the brokers know of no pushed model. "
                    "Correct `model`, copy the bundle there, or run `edgenet model push` while a node is online."
                )
            standing, pushed = fetched, fetched.models.of(node)
            bundle = pushed and open_bundle(store.place_of(pushed.digest))
        try:
            if pushed and not bundle:
                raise InputError(f"its copy of model {pushed.model} is missing or damaged.")
            bundle = bundle or written.open_model()
            return written.fitted(bundle.manifest, standing.settings), bundle, standing
        except InputError as error:
            if not standing.revision or not (written.model_folder / MANIFEST).exists():
                raise
            bundle = written.open_model()
            own = written.fitted(bundle.manifest)
            log.warning("%s: starting from its file alone: %s", node, error)
            return own, bundle, Standing()

    def start(self) -> None:
        self._streams.follow(self._planned, self.runtime)
        self.runtime.start()
        self.runtime.spawn("orders", lambda: self.steward.run(self._reload_if_asked), is_awaited=False)

    def close(self) -> None:
        self.steward.stop()
        self._streams.stop()
        if self._home:
            self._home.stop()
        self.runtime.close()
        if metrics := self._metrics:
            self._metrics = None
            metrics.close()

    def _hear(self, event: ev.MessageArrived | ev.BrokerChanged) -> None:
        self.steward.hear(event)
        if isinstance(event, ev.BrokerChanged) and event.connected and self._home:
            self._home.announce()

    def _gossip_fields(self) -> dict[str, object]:
        troubles = self._troubles | {
            "cpu_fall_back": " ".join(self.runtime.inference.engine.warnings),
            "orders_not_followed": self.steward.problem,
            "results_log": self._log.problem if self._log else "",
        }
        return {
            "revision": self.steward.standing.revision,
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
            written = read_topology(self._name, self._settings)
            before, after = self.steward.written.without_model(), written.without_model()
            after.require_node(self._node)
            fixed = [_fixed(one, self._node) for one in (before, after)]
            if changed := [what for what in fixed[0] if fixed[0][what] != fixed[1][what]]:
                raise InputError(f"{self._name}: a change of {' and '.join(changed)} needs a restart.")
            ready = self.steward.fit(written, self.steward.standing)
            planned, results_log = self._streams.plan(after), self._log_of(after)
            self.runtime.prepare(ready.own, ready.bundle)
        self.steward.reload(written, ready)
        self._digest, self._log = after.digest, results_log
        self._connect_outputs(ready.own)
        self._streams.follow(planned, self.runtime)

    def _log_of(self, own: Topology) -> ResultsLog | None:
        name = own.file.nodes[self._node].results_log
        return ResultsLog(self._node, own.folder / expanded(name)) if name else None

    def _serve_metrics(self, own: Topology) -> "Metrics | None":
        if not (address := metrics_address(own.file.nodes[self._node])):
            return None
        from edgenet.agent.metrics import Metrics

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
