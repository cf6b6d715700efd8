"""One running node, on a board, in a program or in `edgenet run`: puts its parts together, starts and stops them."""

import contextlib
import dataclasses
import logging
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from edgenet.agent.control.bootstrap import starting_point
from edgenet.agent.control.consent import OrderGate
from edgenet.agent.control.deployment import Deployment, Lineup
from edgenet.agent.control.experiments import Experiments
from edgenet.agent.control.measuring import ECHO, Measuring
from edgenet.agent.control.own_scheduler import own_scheduler
from edgenet.agent.control.reconciler import Reconciler, describe
from edgenet.agent.control.reload import FileReload
from edgenet.agent.control.store import Store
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
from edgenet.fabric.wire.experiments import unpack_experiment
from edgenet.fabric.wire.measuring import Measure, Measured
from edgenet.fabric.wire.merging import overridden
from edgenet.fabric.wire.messages import Confirmation, pack, unpack_json
from edgenet.fabric.wire.orders import Proposal
from edgenet.fabric.wire.tensors import Malformed
from edgenet.fabric.wire.topics import FILES, OPERATOR
from edgenet.model.engine.process import ProcessGroup
from edgenet.model.engine.runtimes import clash, default_threads

MAX_TROUBLE_CHARACTERS = 1200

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
            # These can be refused at once, and loading may take minutes.
            chance, for_emulation, for_user = (chance_of(seed, name, use) for use in range(3))
            self._planned, scheduler = plan_streams(topology, name), own_scheduler(topology, for_user)
            if results_log := open_results_log(topology, name, counts):
                on_failure.callback(results_log.close)
            on_failure.callback(processes.close)
            model = ModelEngines(topology, bundle, name, cores, processes, is_online=False)
            unshared = unshared_work(topology, lineup.named, name) if name in topology.sources else ""
            self.warnings = [f"{name}: {text}" for text in (*model.warnings, unshared) if text]
            for text in self.warnings:
                log.warning("%s", text)
            self.emulation = emulation = Emulation(topology.emulation(name), for_emulation)
            network = network_of(topology, name, self._from_network, credentials, emulation)
            me = Identity(name, secrets.token_hex(4), *workers_and_decoders(topology, name, cores))
            first = ModelAdded(model.loaded, topology, scheduler)
            self.loop = loop = EventLoop(me, first, network, processes, emulation, counts, chance, self._gossip_fields)
            self._deployment = deployment = Deployment(loop, model, cores)
            if lineup.named:
                deployment.prepare(lineup, is_online=False)
                deployment.adopt(lineup)
            self._streams = Streams(loop, self._store.folder)
            deployment.on_switch = self._streams.on_switch
            self._outputs = Outputs(loop, self._store.folder, self._streams)
            self._outputs.connect(topology, results_log)
            on_failure.pop_all()
        self._gate = OrderGate(topology, name, network.login)
        self.experiments = Experiments(name, name in topology.sources, deployment.retune, loop.confirm)
        self._measuring = Measuring(name, network, lambda: deployment.current)
        # Only a node that has a file follows an operator's lasting orders, and reloads.
        self._reconciler: Reconciler | None = None
        self._reload: FileReload | None = None

    @classmethod
    def from_file(
        cls,
        topology: str,
        settings: Sequence[str],
        name: str | None,
        credentials: Path | None = None,
        vet: Callable[[Topology, Bundle], None] = lambda *_: None,
        reload: threading.Event | None = None,
    ) -> "Node":
        """`vet` may refuse the start before the model is loaded. Setting `reload` has the file read again."""
        read = partial(read_topology, topology, settings)
        source = read()
        fleet = source.without_model()
        if name is None and not fleet.sources:  # That is a mistake, which this reports with any others.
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
        node._reconciler = Reconciler(node.loop, node._deployment, store, source, standing)
        parts = node.loop, node._deployment, node._reconciler, node._streams, node._outputs
        node._reload = FileReload(read, reload or threading.Event(), *parts)
        return node

    @classmethod
    def stand_in(cls, topology: Topology, bundle: Bundle, name: str, cores: int, seed: int | None = None) -> "Node":
        """For an experiment on this machine, which must leave the real board's cameras, log and sensors alone."""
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
        """Set if one of its threads has died, after which the node takes no more work."""
        return self.loop.threads.failure

    def start(self) -> None:
        self._outputs.start()
        self._streams.follow(self._planned)
        self.loop.threads.spawn("experiments", self.experiments.run)
        self.loop.start()
        if self._reconciler and self._reload:
            orders = partial(self._reconciler.run, partial(self._do_chores, self._reload))
            self.loop.threads.spawn("orders", orders, is_awaited=False)

    def _do_chores(self, reload: FileReload) -> None:
        reload.reload_if_asked()
        self._outputs.save()

    def close(self) -> None:
        if self._reconciler:
            self._reconciler.stop()
        self._streams.stop()
        self.experiments.stop()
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
            self._gate.forget(event.broker)
            self.loop.handle(event)
            if self._reconciler:
                self._reconciler.hear(event)
            if event.connected:
                self._outputs.announce()
            return
        sender, kind, rest = event.address
        is_order = sender == OPERATOR or (kind == "control" and rest.endswith(FILES))
        if kind == "edge" and (sender, rest) == (self.name, self.name + ECHO):
            self._measuring.echoed(event.payload)
        elif not is_order and kind not in ("input", "offer"):
            self.loop.handle(event)
        elif self.loop.stands_by:
            return
        elif is_order:
            self._on_order(event)
        elif sender == self.name:
            self._on_input(event)

    def _on_order(self, message: MessageArrived) -> None:
        try:
            if not self._gate.admits(message.broker):
                self._refuse(message)
            elif message.address.kind == "experiment":
                self.experiments.hear(unpack_experiment(message.payload))
            elif message.address.kind == "measure":
                self._measuring.hear(message.payload, message.broker)
            elif self._reconciler:
                self._reconciler.hear(message)
        except Malformed:
            self.loop.network.counts["malformed_order"] += 1

    def _refuse(self, order: MessageArrived) -> None:
        kind = order.address.kind
        if not (order.payload and (why := self._gate.refusal(order.broker))):
            return
        if kind == "experiment":
            experiment = unpack_experiment(order.payload)
            self.loop.confirm(Confirmation(id=experiment.id, phase=experiment.phase, refused=why))
        elif kind == "proposal":
            self.loop.confirm(Confirmation(id=unpack_json(order.payload, Proposal).id, phase="ready", refused=why))
        elif kind == "measure" and (measure := unpack_json(order.payload, Measure)).node == self.name:
            self.loop.network.publish(Publish("control", OPERATOR, pack(Measured(id=measure.id, refused=why))))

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

    # What it says of itself

    def _gossip_fields(self) -> dict[str, object]:
        fields: dict[str, object] = {"streams": self._streams.states()}
        troubles = {
            "runtime_clash": self._clash,
            "cpu_fall_back": self._deployment.fall_back,
            "snapshot_folder": self._streams.snapshot_problem(),
            **self._outputs.troubles(),
        }
        troubles["peers_unused"] = self._unused_peers(is_overloaded=bool(troubles["inputs_unanswered"]))
        if self._reconciler and self._reload:
            standing = self._reconciler.standing
            fields |= {"revision": standing.revision, "orders": standing.fingerprint, "topology": self._reload.digest}
            troubles["change_overridden"] = " ".join(overridden(standing))
            troubles |= {"orders_not_followed": self._reconciler.problem, "file_refused": self._reload.problem}
        return fields | {"troubles": {kind: text[:MAX_TROUBLE_CHARACTERS] for kind, text in troubles.items() if text}}

    def _unused_peers(self, is_overloaded: bool) -> str:
        """Peers that are sources have work of their own, so not helping is a fault only while help is needed."""
        lineup = self._deployment.lineup
        topology = lineup.fleet.topology
        if self.name not in topology.sources or not (is_overloaded or len(topology.sources) < len(topology.nodes)):
            return ""
        return unshared_work(topology, lineup.named, self.name)
