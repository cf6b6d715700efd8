"""One running node, on a board, in a program or in `edgenet run`: puts its parts together, starts and stops them."""

import contextlib
import dataclasses
import logging
import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from msgspec.structs import replace

from edgenet.agent.control.bootstrap import starting_point
from edgenet.agent.control.consent import OrderGate
from edgenet.agent.control.deployment import Deployment, Lineup
from edgenet.agent.control.experiments import Experiments
from edgenet.agent.control.measuring import ECHO, Measuring
from edgenet.agent.control.own_scheduler import own_scheduler
from edgenet.agent.control.reconciler import Reconciler, describe
from edgenet.agent.control.reload import FileReload
from edgenet.agent.control.router import OrderRouter
from edgenet.agent.control.store import Store
from edgenet.agent.control.thread import ControlThread
from edgenet.agent.loop import EventLoop
from edgenet.agent.readers import Streams, plan_streams
from edgenet.agent.sinks.delivery import Ticket
from edgenet.agent.sinks.outputs import Outputs
from edgenet.agent.sinks.results_log import open_results_log
from edgenet.agent.workers.engines import ModelEngines, workers_and_decoders
from edgenet.bundle.inputs import TooLarge
from edgenet.bundle.manifest import Bundle
from edgenet.clock import now_ms
from edgenet.errors import EdgenetError
from edgenet.fabric.core.events import ModelAdded
from edgenet.fabric.core.identity import Identity, chance_of
from edgenet.fabric.edge.emulated import Emulation
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.topology.load import read_topology
from edgenet.fabric.topology.stream_models import Fitted, unshared_work
from edgenet.fabric.transport.client.network import network_of
from edgenet.fabric.transport.client.paho_client import Oversized
from edgenet.fabric.wire.envelopes import BrokerChanged, MessageArrived, NetworkEvent, Publish
from edgenet.fabric.wire.experiments import Experiment
from edgenet.fabric.wire.measuring import Measure
from edgenet.fabric.wire.merging import overridden
from edgenet.fabric.wire.orders import Proposal
from edgenet.model.engine.process import ProcessGroup
from edgenet.model.engine.runtimes import clash, default_threads

MAX_TROUBLE_CHARACTERS = 1200
CHORES_MS = 500.0

log = logging.getLogger("edgenet")


class Node:
    def __init__(
        self,
        lineup: Lineup,
        name: str,
        *,
        seed: int | None = None,
        cores: int | None = None,
        credentials: Path | None = None,
    ) -> None:
        """Loads and warms the stages, on so many `cores` or all. Nothing touches the broker until `start`."""
        topology, bundle = lineup.fleet.topology, lineup.fleet.bundle
        topology.require_node(name)
        self.name, self._clash, cores = name, clash(), cores or default_threads()
        counts, processes, self._store = Counter[str](), ProcessGroup(), Store(topology.name, name)
        with contextlib.ExitStack() as on_failure:
            # The checks that can fail at once come before the model, whose loading may take minutes.
            rng, emulation_rng, user_rng = (chance_of(seed, name, use) for use in range(3))
            self._planned, scheduler = plan_streams(topology, name), own_scheduler(topology, user_rng)
            if results_log := open_results_log(topology, name, counts):
                on_failure.callback(results_log.close)
            on_failure.callback(processes.close)
            model = ModelEngines(topology, bundle, name, cores, processes, is_online=False)
            unshared = unshared_work(topology, lineup.named, name) if name in topology.sources else ""
            self.warnings = [f"{name}: {text}" for text in (*model.warnings, unshared) if text]
            for text in self.warnings:
                log.warning("%s", text)
            self.emulation = emulation = Emulation(topology.emulation(name), emulation_rng)
            network = network_of(topology, name, self._from_network, credentials, emulation)
            me = Identity(name, secrets.token_hex(4), *workers_and_decoders(topology, name, cores))
            first = ModelAdded(model.loaded, topology, scheduler)
            self.loop = loop = EventLoop(me, first, network, processes, emulation, counts, rng, self._gossip_fields)
            self._deployment = deployment = Deployment(loop, loop.workers.models, loop.delivery, model, cores)
            if lineup.named:
                deployment.prepare(lineup, is_online=False)
                deployment.adopt(lineup)
            self._streams = Streams(loop, self._store.folder)
            deployment.on_switch = self._streams.on_switch
            self._outputs = Outputs(loop, self._store.folder, self._streams)
            self._outputs.connect(topology, results_log)
            on_failure.pop_all()
        self._control = ControlThread(loop.threads, loop.timer)
        self.experiments = Experiments(name, name in topology.sources, deployment.retune)
        self._measuring = Measuring(name, network, lambda: deployment.current)
        self._orders = OrderRouter(name, OrderGate(topology, name, network.login), network, self._control)
        self._orders.add(Experiment, self.experiments)
        self._orders.add(Measure, self._measuring)
        # Only a node that has a topology file can reload.
        self._reload: FileReload | None = None
        self._hangups: SimpleQueue[None] | None = None

    @classmethod
    def from_file(
        cls,
        topology: str,
        settings: Sequence[str],
        name: str | None,
        credentials: Path | None = None,
        vet: Callable[[Topology, Bundle], None] = lambda *_: None,
        hangups: SimpleQueue[None] | None = None,
    ) -> "Node":
        """`vet` may refuse the start before the model is loaded. An item in `hangups` has the file read again."""
        read = partial(read_topology, topology, settings)
        source = read()
        fleet = source.without_model()
        if name is None and not fleet.sources:  # The check below reports that mistake along with any others.
            source.fitted(source.open_model().manifest)
        name = name or fleet.only_source()
        fleet.require_node(name)
        store = Store(fleet.name, name)
        lineup, standing = starting_point(source, name, store, credentials)
        own, bundle = lineup.fleet.topology, lineup.fleet.bundle
        if standing.revision:
            log.info("%s: follows the standing orders: %s.", name, describe(bundle, standing))
        vet(own, bundle)
        node = cls(lineup, name, credentials=credentials)
        loop, deployment = node.loop, node._deployment
        reconciler = Reconciler(loop, loop.network, node._control, deployment, store, source, standing)
        node._orders.reconciler, node._hangups = reconciler, hangups
        node._orders.add(Proposal, reconciler)
        node._reload = FileReload(read, loop, loop.counts, deployment, reconciler, node._streams, node._outputs)
        return node

    @classmethod
    def stand_in(cls, topology: Topology, bundle: Bundle, name: str, cores: int, seed: int | None = None) -> "Node":
        """Makes a node for a local experiment, which leaves the real board's cameras, log and sensors alone."""
        file = topology.file
        keys = replace(file.nodes[name], streams={}, results_log=None, metrics_listen=None)
        file = replace(
            file, nodes=file.nodes | {name: keys}, outputs=replace(file.outputs, home_assistant=False, durable=False)
        )
        return cls(Lineup(Fitted(dataclasses.replace(topology, file=file), bundle)), name, seed=seed, cores=cores)

    @property
    def bundle(self) -> Bundle:
        return self._deployment.current.bundle

    @property
    def stream_models(self) -> Mapping[str, Fitted]:
        return self._deployment.lineup.named

    @property
    def failure(self) -> EdgenetError | None:
        """Set if one of the node's threads has died, after which the node takes no more work."""
        return self.loop.threads.failure

    def start(self) -> None:
        self._outputs.start()
        self._streams.follow(self._planned)
        self.loop.start()
        if self._orders.reconciler:
            self._orders.reconciler.catch_up_soon()
            self._look_for_chores()

    def _look_for_chores(self) -> None:
        """The timer looks for a SIGHUP, because a signal handler must not take the lock that adding a job needs."""
        self.loop.timer.add(now_ms() + CHORES_MS, self._look_for_chores)
        while self._reload and self._hangups and not self._hangups.empty():
            self._hangups.get()
            self._control.run_soon(self._reload.run)
            self._control.run_soon(self._outputs.save)
        if self.loop.topology.file.outputs.home_assistant:
            self._control.run_soon(self._outputs.save)

    def close(self) -> None:
        self._control.stop()
        self._streams.stop()
        self._outputs.close()
        self.loop.close()
        self._streams.join()

    # What comes from the brokers

    def _from_network(self, event: NetworkEvent) -> None:
        try:
            self._route(event)
        except Exception as error:  # A node that goes on after this would look well, and hear only a part.
            self.loop.threads.fail(error)

    def _route(self, event: NetworkEvent) -> None:
        if isinstance(event, BrokerChanged):
            self._orders.on_broker(event)
            self.loop.handle(event)
            if event.connected:
                self._outputs.announce()
            if event.connected and self._reload:
                self._control.run_soon(self._outputs.save)
            return
        sender, kind, rest = event.address
        if kind == "edge" and (sender, rest) == (self.name, self.name + ECHO):
            self._measuring.echoed(event.payload)
        elif self._orders.takes(event):
            if not self.loop.stands_by:
                self._orders.hear(event)
        elif kind not in ("input", "offer"):
            self.loop.handle(event)
        elif sender == self.name and not self.loop.stands_by:
            self._on_input(event)

    def _on_input(self, message: MessageArrived) -> None:
        loop, (_, kind, name), data = self.loop, message.address, message.payload
        fault = None if self.name in loop.topology.sources else EdgenetError(f"{self.name} is not a source")
        if isinstance(data, Oversized):
            fault = TooLarge(data.size)
        if kind == "input":
            loop.take(name, data, Ticket(), now_ms(), fault)
        else:
            accepted = partial(loop.network.publish, Publish("accepted", "", name.encode(), message.broker))
            ticket = Ticket(on_accept=accepted, has_deadline=loop.topology.policy.deadline_ms is not None)
            loop.take(name, data, ticket, None, fault)

    # What the node says of itself

    def _gossip_fields(self) -> dict[str, object]:
        fields: dict[str, object] = {"streams": self._streams.states()}
        troubles = {
            "runtime_clash": self._clash,
            "cpu_fall_back": self._deployment.fall_back,
            "snapshot_folder": self._streams.snapshot_problem(),
            **self._outputs.troubles(),
        }
        troubles["peers_unused"] = self._unused_peers(is_overloaded=bool(troubles["inputs_unanswered"]))
        if (reconciler := self._orders.reconciler) and self._reload:
            standing, digest = reconciler.standing, self._reload.fleet.digest
            fields |= {"revision": standing.revision, "orders": standing.fingerprint, "topology": digest}
            troubles["change_overridden"] = " ".join(overridden(standing))
            troubles |= {"orders_not_followed": reconciler.problem, "file_refused": self._reload.problem}
        return fields | {"troubles": {kind: text[:MAX_TROUBLE_CHARACTERS] for kind, text in troubles.items() if text}}

    def _unused_peers(self, is_overloaded: bool) -> str:
        """Peers that are sources have work of their own, so not helping is a fault only while help is needed."""
        lineup = self._deployment.lineup
        topology = lineup.fleet.topology
        if self.name not in topology.sources or not (is_overloaded or len(topology.sources) < len(topology.nodes)):
            return ""
        return unshared_work(topology, lineup.named, self.name)
