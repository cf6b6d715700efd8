"""The event loop: any thread hands the core an event, under one lock, and carries out the instructions that it gets."""

import logging
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from edgenet import memory
from edgenet.agent.sinks.delivery import Delivery, Ticket
from edgenet.agent.threads import Threads
from edgenet.agent.vitals import read_vitals
from edgenet.agent.workers.pool import WorkerPool
from edgenet.bundle.inputs import MAX_INPUT_BYTES, TooLarge
from edgenet.clock import now_ms
from edgenet.errors import EdgenetError
from edgenet.fabric.core import events as ev
from edgenet.fabric.core.identity import Identity
from edgenet.fabric.core.state_machine import Core
from edgenet.fabric.edge.emulated import Emulation
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.transport.client.network import Network
from edgenet.fabric.wire.envelopes import Publish
from edgenet.fabric.wire.messages import Confirmation, State, pack
from edgenet.fabric.wire.results import Reason
from edgenet.fabric.wire.topics import OPERATOR
from edgenet.io_loop import Timers
from edgenet.model.engine.process import ProcessGroup

MAX_DRAIN_MS, DRAIN_GRACE_MS = 10_000.0, 300.0
TRIM_MS = 20_000.0

log = logging.getLogger("edgenet")


class EventLoop:
    def __init__(
        self,
        me: Identity,
        first: ev.ModelAdded,
        network: Network,
        processes: ProcessGroup,
        emulation: Emulation,
        counts: Counter[str],
        chance: random.Random,
        gossip_fields: Callable[[], dict[str, object]],
    ) -> None:
        """`gossip_fields` gives those of `State` that the core does not know."""
        self.node, self.network, self._gossip_fields = me.node, network, gossip_fields
        self.lock = threading.RLock()
        # What the threads count, for gossip.
        self.counts = counts
        self._core = Core(me, first, chance, now_ms())
        self.threads = Threads(me.node, partial(self.handle, ev.Stopping()))
        self.workers = WorkerPool(me, self.threads, processes, emulation, self.handle)
        self.delivery = Delivery(network, first.topology.file.outputs.in_order, self.threads.fail)
        self._is_lagging = False
        self.timer = Timers(self.threads.fail)
        self.is_draining, self.stopping = False, threading.Event()

    def handle(self, event: ev.Event) -> None:
        """An error leaves the core in an unknown state, so it stops the node, whichever thread brought the event."""
        try:
            self._handle(event)
        except Exception as error:
            self.threads.fail(error)
            raise

    def _handle(self, event: ev.Event) -> None:
        late: list[ev.Deliver | ev.Tell] = []
        # Instructions are carried out under the lock too, or two threads could publish an edge's chunks out of order.
        with self.lock:
            at_ms, orders = now_ms(), []
            if self._is_lagging != self.delivery.is_lagging(at_ms):
                self._is_lagging = not self._is_lagging
                orders = self._core.handle(ev.DeliveryLagged(self._is_lagging), at_ms)
            for order in orders + self._core.handle(event, at_ms):
                match order:
                    case ev.Execute():
                        self.workers.execute(order)
                    case Publish():
                        self.network.publish(order)
                    case ev.Deliver() if self.stopping.is_set():  # The delivery thread has ended.
                        late.append(order)
                    case ev.Deliver():
                        self.delivery.put(order)
                    case ev.Accept(Ticket(on_accept=on_accept)) if on_accept:
                        on_accept()
                    case ev.Skip(Ticket(on_skip=on_skip)) if on_skip:
                        on_skip()
                    case ev.SetTimer(due_ms):
                        self.timer.add(due_ms, partial(self.handle, ev.TimerFired()), key="core")
                    case ev.Follow(names):
                        self.network.follow(sorted(names))
                    case ev.KillWorker():
                        self.workers.kill(order)
                    case ev.Unload(model):
                        self.workers.unload(model)
                    case ev.Tell():  # A log may block.
                        late.append(order)
        for order in late:
            if isinstance(order, ev.Tell):
                log.log(logging.WARNING if order.warning else logging.INFO, "%s: %s", self.node, order.text)
            else:
                self.delivery.deliver(order)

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
        camera, ticket.is_live = ticket.camera or ticket.stream or "", is_live
        self.handle(
            ev.InputArrived(ticket, name, data, scheduled_ms, known, camera, is_live, ticket.model, ticket.has_deadline)
        )

    def gossip(self) -> None:
        counts = dict(self.network.counts) | dict(self.counts)
        self.handle(ev.GossipDue(read_vitals(self.workers.pids), counts, self._gossip_fields()))

    def _keep_gossiping(self) -> None:
        self.timer.add(now_ms() + self.topology.policy.gossip_ms, self._keep_gossiping)
        self.gossip()

    def _keep_trimming(self) -> None:
        """Frames are made and freed on many threads, and each thread's heap would keep more of them for ever."""
        self.timer.add(now_ms() + TRIM_MS, self._keep_trimming)
        memory.trim()

    def confirm(self, reply: Confirmation) -> None:
        self.network.publish(Publish("control", OPERATOR, pack(reply)))

    # Readings

    @property
    def topology(self) -> Topology:
        """The one in force, with an operator's settings."""
        return self._core.models.current.topology

    @property
    def stands_by(self) -> bool:
        return self._core.exchange.duplicate_name.stands_by

    def longest_deadline_ms(self) -> float:
        with self.lock:
            return max(model.dispatcher.deadline_ms for model in self._core.models)

    def state(self) -> State:
        with self.lock:
            return self._core.state(now_ms())

    def peer_states(self) -> dict[str, State]:
        with self.lock:
            return {peer.name: peer.state for peer in self._core.peers}

    def missing_peers(self) -> list[str]:
        with self.lock:
            return self._core.peers.missing(self._core.models.current.id)

    def reaches_every_stage(self) -> bool:
        """Whether each stage is held here, or by a peer that is online."""
        with self.lock:
            model, peers = self._core.models.current, self._core.peers
            held = set(model.stages).union(*(model.topology.stages(peer.name) for peer in peers))
            return len(held) == model.stage_count and (len(model.stages) == len(held) or not peers.unlinked(model.id))

    def wait_for_peers(self, timeout_s: float) -> list[str]:
        """Returns the ones that are still missing."""
        give_up = time.monotonic() + (timeout_s if self.topology.brokers else 0)
        while (missing := self.missing_peers()) and time.monotonic() < give_up and not self.stopping.wait(0.02):
            pass
        return missing

    def is_linked(self, model: str) -> bool:
        """Whether that model has an open edge to each peer that is known to run it."""
        with self.lock:
            return not (self._core.models.get(model) and self._core.peers.unlinked(model))

    # Starting and stopping

    def start(self) -> None:
        self.threads.spawn("delivery", self.delivery.run)
        self.workers.start()
        self._keep_gossiping()
        self._keep_trimming()
        self.timer.start()
        self.network.start()

    def drain(self) -> None:
        """Takes no more inputs, asks its peers to send no more, and returns when its work is done or time is up."""
        self.is_draining = True
        self.handle(ev.Draining())
        give_up_ms, idle_since_ms = now_ms() + MAX_DRAIN_MS, now_ms()
        # Tokens that were sent before the peers heard of it are still to come.
        while now_ms() < min(give_up_ms, idle_since_ms + DRAIN_GRACE_MS * self.network.connected + 1):
            time.sleep(0.01)
            with self.lock:
                is_idle = self._core.is_idle
            idle_since_ms = idle_since_ms if is_idle or self.threads.failure else now_ms()

    def close(self) -> None:
        """Ends each open request as `stopped`, signs off, and waits for the threads."""
        self.handle(ev.Stopping())
        with self.lock:
            if self.stopping.is_set():
                return
            self.stopping.set()
            self.delivery.stop()
        self.timer.stop()
        self.workers.stop()
        self.threads.join("delivery")  # The last results go out before the connections close.
        # The name of one that stands by is its twin's, and must not be marked offline.
        self.network.close(sign_off=not self.stands_by)
        self.threads.join()
        self.workers.free()
