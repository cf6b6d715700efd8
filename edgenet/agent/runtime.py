"""One running node: feeds the core from its threads, under one lock, and carries out what the core answers."""

import logging
import math
import random
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from edgenet.agent.control.experiments import Experiments
from edgenet.agent.control.measuring import ECHO, Measuring
from edgenet.agent.control.own_scheduler import own_scheduler
from edgenet.agent.service import Service
from edgenet.agent.sinks.delivery import Outputs, Ticket
from edgenet.agent.vitals import read_vitals
from edgenet.agent.workers.inference import Inference, identity_of
from edgenet.bundle.inputs import MAX_INPUT_BYTES, TooLarge
from edgenet.bundle.manifest import Bundle
from edgenet.clock import now_ms
from edgenet.core import events as ev
from edgenet.core.handover import addressees
from edgenet.core.state_machine import Core
from edgenet.engine.sessions import RUNTIME_VERSION
from edgenet.errors import EdgenetError, InputError
from edgenet.topology.fleet import Topology
from edgenet.topology.load import with_policy
from edgenet.transport.client.network import network_of
from edgenet.transport.client.paho_client import Oversized
from edgenet.wire.envelopes import BrokerChanged, MessageArrived, NetworkEvent, Publish
from edgenet.wire.experiments import unpack_experiment
from edgenet.wire.messages import Confirmation, State, Vitals, pack
from edgenet.wire.results import Reason
from edgenet.wire.tensors import Malformed
from edgenet.wire.topics import FILES, OPERATOR

MAX_DRAIN_MS, DRAIN_GRACE_MS = 10_000.0, 300.0
# A model that has been replaced is unloaded once it has had no work for so long.
RETIRE_MS = 3000.0

log = logging.getLogger("edgenet")


class Runtime:
    def __init__(
        self,
        topology: Topology,
        bundle: Bundle,
        node: str,
        seed: int | None = None,
        threads: int | None = None,
        credentials: Path | None = None,
    ) -> None:
        """Loads and warms the stages. Nothing touches the network until `start`."""
        topology.require_node(node)
        self.topology, self.node = topology, node
        self._boot, self._cores_each = secrets.token_hex(4), threads
        self._chance, for_link = (random.Random(None if seed is None else f"{seed}/{node}/{use}") for use in range(2))
        self._lock, self._tuning = threading.Lock(), threading.RLock()
        self._current = self._load(topology, bundle, None)
        self._services = {bundle.model_id: self._current}
        self.warnings = [f"{node}: {text}" for text in self._current.inference.warnings]
        self.network = network_of(topology, node, self._from_network, credentials, for_link)
        self.outputs = Outputs(self.network, topology.file.outputs.in_order)
        self.experiments = Experiments(node, node in topology.sources, self._retune, self.confirm)
        self._measuring = Measuring(node, self.network, lambda: self._current)
        self._run_settings: Sequence[str] = ()
        # Set by whoever looks after the node: what hears of brokers, orders and files, and what adds to its gossip.
        self.on_order: Callable[[NetworkEvent], None] = lambda _: None
        self.gossip_fields: Callable[[], dict[str, object]] = dict
        self._threads: list[threading.Thread] = []
        self._stopping = threading.Event()
        # Set if one of the threads has died, after which the node takes no more work.
        self.failure: EdgenetError | None = None

    @property
    def bundle(self) -> Bundle:
        return self._current.bundle

    @property
    def inference(self) -> Inference:
        return self._current.inference

    @property
    def stands_by(self) -> bool:
        return self._current.core.exchange.duplicate_name.stands_by

    def start(self) -> None:
        self.spawn("outputs", self.outputs.run)
        self._serve(self._current)
        self.gossip()
        self.spawn("gossip", self._keep_gossiping)
        self.spawn("control", self.experiments.run)
        self.network.start()

    def spawn(self, name: str, job: Callable[[], None], is_awaited: bool = True) -> threading.Thread:
        """If the job fails, the node stops. `close` waits for it, unless it may be stuck outside the node."""
        thread = threading.Thread(target=self._watch, args=(job,), name=name, daemon=True)
        thread.start()
        if is_awaited:
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return thread

    def drain(self) -> None:
        """Takes no more inputs, asks its peers to send no more, and returns when its work is done or time is up."""
        self._handle(ev.Draining())
        give_up_ms, idle_since_ms = now_ms() + MAX_DRAIN_MS, now_ms()
        # Tokens that were sent before the peers heard of it are still to come.
        while now_ms() < min(give_up_ms, idle_since_ms + DRAIN_GRACE_MS * self.network.connected + 1):
            time.sleep(0.01)
            with self._lock:
                is_idle = all(service.core.is_idle for service in self._services.values())
            idle_since_ms = idle_since_ms if is_idle or self.failure else now_ms()

    def close(self) -> None:
        """Ends each open request as `stopped`, signs off, and waits for the threads."""
        self._handle(ev.Stopping())
        with self._lock:
            if self._stopping.is_set():
                return
            self._stopping.set()
            self.outputs.stop()
            for service in self._services.values():
                service.stop()
        self.experiments.stop()
        others = [thread for thread in self._threads if thread is not threading.current_thread()]
        for thread in others:
            if thread.name == "outputs":  # The last results go out before the connections close.
                thread.join()
        # The name of one that stands by is its twin's, and must not be marked offline.
        self.network.close(sign_off=not self.stands_by)
        for thread in others:
            thread.join()

    # Inputs and readings

    def take(
        self,
        name: str,
        data: object,
        ticket: Ticket,
        scheduled_ms: float | None,
        fault: EdgenetError | None = None,
        is_live: bool = False,
    ) -> None:
        """An input with no scheduled time, or a live frame, waits for a place, and `on_accept` says when it has one."""
        if isinstance(data, bytes) and len(data) > MAX_INPUT_BYTES:
            fault = TooLarge(len(data))
        known = (Reason.TOO_LARGE if isinstance(fault, TooLarge) else Reason.BAD_INPUT, str(fault)) if fault else None
        self._handle(ev.InputArrived(ticket, name, data, scheduled_ms, known, ticket.stream if is_live else None))

    def state(self) -> State:
        with self._lock:
            return self._current.core.state(now_ms())

    def peer_states(self) -> dict[str, State]:
        with self._lock:
            return {peer.name: peer.state for peer in self._current.core.exchange.peers}

    def missing_peers(self) -> list[str]:
        with self._lock:
            return self._current.core.exchange.peers.missing()

    def wait_for_peers(self, timeout_s: float) -> list[str]:
        """Returns the ones that are still missing."""
        give_up = time.monotonic() + (timeout_s if self.topology.brokers else 0)
        while (missing := self.missing_peers()) and time.monotonic() < give_up and not self._stopping.wait(0.02):
            pass
        return missing

    # Changing the policy and the model

    def prepare(self, own: Topology, bundle: Bundle) -> None:
        """Has the model serve peers as a spare, until it is adopted or dismissed. Raises if it cannot be run."""
        own_scheduler(own)
        with self._lock:
            if (service := self._services.get(bundle.model_id)) and not service.is_draining:
                service.dismissed_ms = math.inf
                return
        fresh = self._load(own, bundle, self._current)
        if service:
            self._unload(service)
        with self._lock:
            if self._stopping.is_set():
                raise EdgenetError("it is stopping.")
            self._services[bundle.model_id] = fresh
            # Before it says anything, or peers would take it for this node's only model.
            self._gossip(read_vitals())
        self._serve(fresh)

    def is_linked(self, model: str) -> bool:
        """Whether that model has an open edge to each peer that is known to serve it."""
        with self._lock:
            new, old = (service.core.exchange.peers for service in (self._services[model], self._current))
            serving = {one.name for one in (*old, *new) if model in (one.state.model, *one.state.models)}
            return serving & new.receivers <= {one.name for one in new if new.uses(one) and one.writer.open}

    def adopt(self, own: Topology, bundle: Bundle) -> None:
        """From now on, inputs go to this prepared model. Those under way finish on the one that they started on."""
        with self._tuning:
            service = self._services[bundle.model_id]
            service.own, service.bundle = own, bundle
            try:
                self._tune(service, with_policy(own, bundle.manifest, self._run_settings))
            except InputError:
                self._tune(service, own)
            with self._lock:
                self._current = service
        self.dismiss_spares()
        self.gossip()

    def dismiss_spares(self) -> None:
        with self._lock:
            for service in self._services.values():
                if service is not self._current and service.dismissed_ms == math.inf:
                    service.dismissed_ms = service.busy_ms = now_ms()

    def retire_spares(self) -> None:
        """Peers that stay on a dismissed model would keep it busy for ever, so in the end they are asked to stop."""
        for service in [one for one in self._services.values() if one.dismissed_ms < math.inf]:
            with self._lock:
                is_done = now_ms() > service.busy_ms + RETIRE_MS and service.core.is_idle
            if is_done:
                self._unload(service)
            elif now_ms() > service.dismissed_ms + 1000 * service.own.policy.give_up_s and not service.is_draining:
                service.is_draining = True
                self._handle(ev.Draining(), service)

    def _load(self, own: Topology, bundle: Bundle, elder: Service | None) -> Service:
        inference = Inference(own, bundle, self.node, self._cores_each)
        for text in inference.warnings:
            log.warning("%s: %s", self.node, text)
        me = identity_of(own, bundle, self.node, self._boot, inference.timings)
        engine = inference.engine
        me = replace(me, provider=engine.provider, precision=engine.precision, onnxruntime=RUNTIME_VERSION)
        core = Core(own, me, self._chance, now_ms(), own_scheduler(own), elder.core if elder else None)
        return Service(own, bundle, inference, core)

    def _serve(self, service: Service) -> None:
        self.spawn("inference", partial(service.inference.run, partial(self._handle, only=service)))
        self.spawn("adaptation", service.timer.run)

    def _unload(self, service: Service) -> None:
        self._handle(ev.Stopping(), service)
        with self._lock:
            del self._services[service.bundle.model_id]
        service.stop()
        self.gossip()

    def _retune(self, settings: Sequence[str]) -> None:
        with self._tuning:
            self._tune(self._current, with_policy(self._current.own, self.bundle.manifest, settings))
            self._run_settings = settings

    def _tune(self, service: Service, topology: Topology) -> None:
        outputs = topology.file.outputs
        change = ev.PolicyChanged(topology, service.inference.costs_of(topology.codecs), own_scheduler(topology))
        service.inference.engine.top_k, self.outputs.in_order = outputs.top_k, outputs.in_order
        self.topology = topology
        self._handle(change, service)

    # Events

    def confirm(self, reply: Confirmation) -> None:
        self.network.publish(Publish("control", OPERATOR, pack(reply)))

    def _from_network(self, event: NetworkEvent) -> None:
        if isinstance(event, BrokerChanged):
            self._handle(event)
            self.on_order(event)
            return
        sender, kind, name = event.address
        is_order = sender == OPERATOR or (kind == "control" and name.endswith(FILES))
        if kind == "edge" and (sender, name) == (self.node, self.node + ECHO):
            self._measuring.echoed(event.payload)
        elif not is_order and kind not in ("input", "offer"):
            self._handle(event)
        elif self.stands_by:
            return
        elif is_order:
            try:
                if kind == "experiment":
                    self.experiments.hear(unpack_experiment(event.payload))
                elif kind == "measure":
                    self._measuring.hear(event.payload, event.broker)
                else:
                    self.on_order(event)
            except Malformed:
                self.network.counts["malformed_order"] += 1
        elif sender == self.node:
            fault = None if self.node in self.topology.sources else EdgenetError(f"{self.node} is not a source")
            if isinstance(event.payload, Oversized):
                fault = TooLarge(event.payload.size)
            if kind == "input":
                self.take(name, event.payload, Ticket(), now_ms(), fault)
            else:
                accepted = partial(self.network.publish, Publish("accepted", "", name.encode(), event.broker))
                self.take(name, event.payload, Ticket(on_accept=accepted), None, fault)

    def _concerned(self, event: ev.Event) -> list[Service]:
        if len(self._services) == 1 or isinstance(event, ev.InputArrived):
            return [self._current]
        if isinstance(event, MessageArrived):
            cores = {model: service.core for model, service in self._services.items()}
            return [self._services[model] for model in addressees(event, cores, self.bundle.model_id)]
        return list(self._services.values())

    def _handle(self, event: ev.Event, only: Service | None = None) -> None:
        late = []
        # Instructions are carried out under the lock too, or two threads could publish an edge's chunks out of order.
        with self._lock:
            for service in [only] if only else self._concerned(event):
                late += self._feed(service, event)
        for order in late:
            self.outputs.deliver(order)

    def _feed(self, service: Service, event: ev.Event) -> list[ev.Deliver]:
        """Returns the results that come too late for the outputs thread."""
        late, at_ms = [], now_ms()
        for order in service.core.handle(event, at_ms):
            match order:
                case ev.RunStage() | ev.PackTensors():
                    service.inference.order(order)
                    service.busy_ms = at_ms
                case Publish():
                    self.network.publish(order)
                case ev.Follow(names):
                    service.follows = names
                    self.network.follow(sorted({name for one in self._services.values() for name in one.follows}))
                case ev.SetTimer(due_ms):
                    service.timer.add(due_ms, partial(self._handle, ev.TimerFired(), service), replace=True)
                case ev.Accept(Ticket(on_accept=on_accept)) if on_accept:
                    on_accept()
                case ev.Skip(Ticket(on_skip=on_skip)) if on_skip:
                    on_skip()
                case ev.Deliver() if self._stopping.is_set():
                    late.append(order)
                case ev.Deliver():
                    self.outputs.put(order)
                case ev.Tell(text, warning) if service is self._current:
                    log.log(logging.WARNING if warning else logging.INFO, "%s: %s", self.node, text)
        return late

    def gossip(self) -> None:
        vitals = read_vitals()
        with self._lock:
            self._gossip(vitals)

    def _gossip(self, vitals: Vitals) -> None:
        fields = self.gossip_fields() | {"models": tuple(self._services) if len(self._services) > 1 else ()}
        for service in self._services.values():
            own = fields | {"spare": service is not self._current}
            self._feed(service, ev.GossipDue(vitals, dict(self.network.counts), own))

    def _keep_gossiping(self) -> None:
        while not self._stopping.wait(self.topology.policy.gossip_ms / 1000):
            self.gossip()

    def _watch(self, job: Callable[[], None]) -> None:
        try:
            job()
        except (Exception, SystemExit) as error:
            name = threading.current_thread().name
            log.exception("%s: the %s thread failed.", self.node, name)
            self.failure = EdgenetError(f"{self.node} stopped: its {name} thread failed with {error!r}.")
            self._handle(ev.Stopping())
