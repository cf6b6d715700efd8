"""One running node: feeds the core from its threads, under one lock, and carries out what the core answers."""

import logging
import queue
import random
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

import msgspec

from edgenet.agent.alarms import Alarms, now_ms
from edgenet.agent.experiments import Experiments
from edgenet.agent.inference import Inference, identity_of
from edgenet.agent.network import Network
from edgenet.agent.schedulers import own_scheduler
from edgenet.agent.vitals import read_vitals
from edgenet.bundle.inputs import MAX_INPUT_BYTES, TooLarge
from edgenet.bundle.manifest import Bundle
from edgenet.core import events as ev
from edgenet.core.node import Core
from edgenet.errors import EdgenetError
from edgenet.topology.fleet import Topology
from edgenet.transport.client import Oversized
from edgenet.wire.experiments import unpack_experiment
from edgenet.wire.messages import Confirmation, State, pack
from edgenet.wire.results import Reason, Result, for_topic
from edgenet.wire.tensors import Malformed
from edgenet.wire.topics import OPERATOR

MAX_DRAIN_MS, DRAIN_GRACE_MS = 10_000.0, 300.0

log = logging.getLogger("edgenet")


@dataclass(slots=True)
class Ticket:
    """Who waits for an input. `on_accept` runs under the core's lock; `on_result` runs on the outputs thread."""

    on_result: Callable[[Result], None] | None = None
    on_accept: Callable[[], None] | None = None
    truth: str | None = None
    arrival_s: float | None = None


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
        self._inference = Inference(topology, bundle, node, threads)
        engine = self._inference.engine
        self.warnings = [f"{node}: {text}" for text in self._inference.warnings]
        for text in self.warnings:
            log.warning("%s", text)
        me = identity_of(topology, bundle, node, secrets.token_hex(4), self._inference.timings)
        me = replace(me, provider=engine.provider, precision=engine.precision)
        for_core, for_link = (random.Random(None if seed is None else f"{seed}/{node}/{use}") for use in range(2))
        self._core = Core(topology, me, for_core, now_ms(), own_scheduler(topology))
        self._lock = threading.Lock()
        self.network = Network(topology, node, self._from_network, for_link, credentials)
        self.experiments = Experiments(topology, bundle.manifest, node, self._retune, self._confirm)
        self._timer = Alarms()
        self._results: queue.SimpleQueue[ev.Deliver | None] = queue.SimpleQueue()
        self._threads: dict[str, threading.Thread] = {}
        self._stopping = threading.Event()
        # Set if one of the threads has died, after which the node takes no more work.
        self.failure: EdgenetError | None = None

    def start(self) -> None:
        jobs: dict[str, Callable[[], None]] = {
            "inference": partial(self._inference.run, self._handle),
            "adaptation": self._timer.run,
            "gossip": self._gossip,
            "control": self.experiments.run,
            "link": self.network.delays.run,
            "outputs": self._hand_out,
        }
        for name, job in jobs.items():
            thread = threading.Thread(target=self._watch, args=(job,), name=name, daemon=True)
            thread.start()
            self._threads[name] = thread
        self.network.start()

    def drain(self) -> None:
        """Takes no more inputs, asks its peers to send no more, and returns when its work is done or time is up."""
        self._handle(ev.Draining())
        give_up_ms, idle_since_ms = now_ms() + MAX_DRAIN_MS, now_ms()
        # Tokens that were sent before the peers heard of it are still to come.
        while now_ms() < min(give_up_ms, idle_since_ms + DRAIN_GRACE_MS * self.network.connected + 1):
            time.sleep(0.01)
            with self._lock:
                idle_since_ms = idle_since_ms if self._core.is_idle or self.failure else now_ms()

    def close(self) -> None:
        """Ends each open request as `stopped`, signs off, and waits for the threads."""
        self._handle(ev.Stopping())
        with self._lock:
            if self._stopping.is_set():
                return
            self._stopping.set()
            self._results.put(None)
        self._inference.stop()
        self.experiments.stop()
        self._timer.stop()
        self._join("outputs")  # The last results go out before the connections close.
        # The name of one that stands by is its twin's, and must not be marked offline.
        self.network.close(sign_off=not self._core.exchange.mirror.stands_by)
        self._join(*self._threads)

    def _join(self, *names: str) -> None:
        for name in names:
            if (thread := self._threads.get(name)) and thread is not threading.current_thread():
                thread.join()

    def take(
        self, name: str, data: object, ticket: Ticket, scheduled_ms: float | None, fault: EdgenetError | None = None
    ) -> None:
        """An input with no scheduled time waits for a place, and `on_accept` says when it has one."""
        if isinstance(data, bytes) and len(data) > MAX_INPUT_BYTES:
            fault = TooLarge(len(data))
        known = (Reason.TOO_LARGE if isinstance(fault, TooLarge) else Reason.BAD_INPUT, str(fault)) if fault else None
        self._handle(ev.InputArrived(ticket, name, data, scheduled_ms, known))

    def state(self) -> State:
        with self._lock:
            return self._core.state(now_ms())

    def peer_states(self) -> dict[str, State]:
        with self._lock:
            return {peer.name: peer.state for peer in self._core.exchange.peers}

    def missing_peers(self) -> list[str]:
        with self._lock:
            return self._core.exchange.peers.missing()

    def wait_for_peers(self, timeout_s: float) -> list[str]:
        """Returns the ones that are still missing."""
        give_up = time.monotonic() + (timeout_s if self.topology.brokers else 0)
        while (missing := self.missing_peers()) and time.monotonic() < give_up and not self._stopping.wait(0.02):
            pass
        return missing

    def _from_network(self, event: ev.MessageArrived | ev.BrokerChanged) -> None:
        if isinstance(event, ev.BrokerChanged) or event.address.kind not in ("input", "offer", "experiment"):
            self._handle(event)
        elif self._core.exchange.mirror.stands_by:
            return
        elif event.address.node == OPERATOR:
            try:
                self.experiments.hear(unpack_experiment(event.payload))
            except Malformed:
                self.network.counts["malformed_order"] += 1
        elif event.address.node == self.node:
            _, kind, name = event.address
            fault = None if self.node in self.topology.sources else EdgenetError(f"{self.node} is not a source")
            if isinstance(event.payload, Oversized):
                fault = TooLarge(event.payload.size)
            if kind == "input":
                self.take(name, event.payload, Ticket(), now_ms(), fault)
            else:
                accepted = partial(self.network.publish, ev.Publish("accepted", "", name.encode(), event.broker))
                self.take(name, event.payload, Ticket(on_accept=accepted), None, fault)

    def _retune(self, topology: Topology) -> None:
        change = ev.PolicyChanged(topology, self._inference.costs_of(topology.codecs), own_scheduler(topology))
        self.topology = topology
        self._handle(change)

    def _confirm(self, reply: Confirmation) -> None:
        self.network.publish(ev.Publish("control", OPERATOR, pack(reply)))

    def _handle(self, event: ev.Event) -> None:
        late = []
        # Instructions are carried out under the lock too, or two threads could publish an edge's chunks out of order.
        with self._lock:
            for order in self._core.handle(event, now_ms()):
                match order:
                    case ev.RunStage() | ev.PackTensors():
                        self._inference.order(order)
                    case ev.Publish():
                        self.network.publish(order)
                    case ev.Follow(names):
                        self.network.follow(names)
                    case ev.SetTimer(at_ms):
                        self._timer.add(at_ms, partial(self._handle, ev.TimerFired()), replace=True)
                    case ev.Accept(Ticket(on_accept=on_accept)) if on_accept:
                        on_accept()
                    case ev.Deliver() if self._stopping.is_set():
                        late.append(order)
                    case ev.Deliver():
                        self._results.put(order)
                    case ev.Tell(text, warning):
                        log.log(logging.WARNING if warning else logging.INFO, "%s: %s", self.node, text)
        for order in late:
            self._deliver(order)

    def _gossip(self) -> None:
        while True:
            self._handle(ev.GossipDue(read_vitals(), dict(self.network.counts)))
            if self._stopping.wait(self.topology.policy.gossip_ms / 1000):
                return

    def _hand_out(self) -> None:
        """A thread of its own, so that a user's slow callback holds up neither inference nor the network."""
        while order := self._results.get():
            self._deliver(order)

    def _deliver(self, order: ev.Deliver) -> None:
        ticket = cast(Ticket, order.ticket)
        result = msgspec.structs.replace(order.result, truth=ticket.truth, arrival_s=ticket.arrival_s)
        # Encoded first, because the result's owner may change its arrays; but the owner need not wait for the socket.
        payload = for_topic(result) if self.network.connected else None
        if ticket.on_result:
            ticket.on_result(result)
        if payload:
            self.network.publish(ev.Publish("results", "", payload))

    def _watch(self, job: Callable[[], None]) -> None:
        try:
            job()
        except (Exception, SystemExit) as error:
            name = threading.current_thread().name
            log.exception("%s: the %s thread failed.", self.node, name)
            self.failure = EdgenetError(f"{self.node} stopped: its {name} thread failed with {error!r}.")
            self._handle(ev.Stopping())
