"""Brings a running node in line with the operator's orders and with its own file, one change at a time."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from edgenet.agent.control.consent import require_consent
from edgenet.agent.control.deployment import Deployment, Lineup
from edgenet.agent.control.store import Store
from edgenet.agent.control.transfer import Transfers, Unavailable
from edgenet.agent.loop import EventLoop
from edgenet.bundle.manifest import Bundle, open_bundle
from edgenet.clock import now_ms
from edgenet.errors import EdgenetError, InputError, refusing
from edgenet.fabric.core.peers.table import silence_ms
from edgenet.fabric.topology.load import TopologySource
from edgenet.fabric.topology.stream_models import Fitted, open_stream_models
from edgenet.fabric.wire.envelopes import BrokerChanged, NetworkEvent
from edgenet.fabric.wire.merging import includes, merged, overridden
from edgenet.fabric.wire.messages import Confirmation, State, unpack_json
from edgenet.fabric.wire.orders import DesiredState, Proposal, Pushed
from edgenet.fabric.wire.stored_orders import unpack_orders
from edgenet.fabric.wire.topics import OPERATOR, Topics

# An order wakes the thread at once. A SIGHUP, a retry and the end of a lease wait for the next tick.
TICK_S = 0.5
RETRY_MS = 5000.0
PROGRESS_MS = 250.0
# How long a new model may wait for its edges to open, and a broker take to hand over the orders that it holds.
LINK_MS, RETAINED_MS = 2000.0, 2000.0

log = logging.getLogger("edgenet")


@dataclass(frozen=True)
class Ready:
    standing: DesiredState
    lineup: Lineup


class Reconciler:
    def __init__(
        self, loop: EventLoop, deployment: Deployment, store: Store, source: TopologySource, standing: DesiredState
    ) -> None:
        """`standing` are the orders that the node was started under."""
        self._loop, self._deployment, self._store = loop, deployment, store
        self.source, self.standing = source, standing
        # Why the newest orders are not followed.
        self.problem = ""
        self._newest, self._retry_ms, self._merging = standing, 0.0, threading.Lock()
        with contextlib.suppress(InputError):  # Stored orders that it could not start under still stand.
            self._newest = merged(standing, store.standing())
        # The bundles of the last proposals that were not called off. Their operators may only be stalled.
        self._proposed: dict[str, set[str]] = {}
        self._proposal: Proposal | None = None
        self._lease_ms = self._progress_ms = -math.inf
        self._reply: Confirmation | None = None
        self._ready: Ready | None = None
        # For each broker that has not yet shown these orders, when it should have.
        self._unshown: dict[int, float] = {}
        self._wake, self._is_stopped = threading.Event(), False
        self._transfers = Transfers(loop.network.send_transfer, len(loop.topology.brokers), store.locate)

    def hear(self, event: NetworkEvent) -> None:
        """On the network's threads."""
        if isinstance(event, BrokerChanged):
            self._unshown[event.broker] = now_ms() + RETAINED_MS if event.connected else math.inf
        elif event.address.kind == "control":
            self._transfers.hear(event.address.node, event.payload, event.broker)
        elif event.address.kind == "proposal":
            self._on_proposal(unpack_json(event.payload, Proposal))
        elif event.address.kind == "standing" and event.payload:
            self._on_standing(unpack_orders(event.payload), event.broker)

    def _on_standing(self, heard: DesiredState, broker: int) -> None:
        with self._merging:
            if (newest := merged(self._newest, heard)) != self._newest:
                self._newest, self._retry_ms = newest, 0.0
                self._wake.set()
        # Another node or the operator may be about to publish the same, so there is no hurry.
        self._unshown[broker] = math.inf if includes(heard, newest) else now_ms() + RETAINED_MS / 4

    def _on_proposal(self, proposal: Proposal) -> None:
        refused = None
        if self._proposal and self._proposal.id != proposal.id and now_ms() < self._lease_ms:
            refused = "another operator's change is under way. Wait until that has ended, and try again."
        elif not proposal.lease_ms:
            self._proposed.pop(proposal.id, None)
        elif not includes(proposal.standing, self._newest):
            refused = "another operator has changed the orders meanwhile. Try again."
            if self.problem:
                refused += f" If that fails too, delete the orders that it cannot follow, in {self._store.folder}."
        elif includes(self.standing, proposal.standing) and proposal.standing.revision <= self.standing.revision:
            return  # A late copy.
        if refused:
            self._loop.confirm(Confirmation(id=proposal.id, phase="ready", refused=refused))
            return
        self._proposal, self._lease_ms, reply = proposal, now_ms() + proposal.lease_ms, self._reply
        self._loop.confirm(reply if reply and reply.id == proposal.id else Confirmation(id=proposal.id))
        self._wake.set()

    def stop(self) -> None:
        self._is_stopped = True
        self._wake.set()

    def run(self, chores: Callable[[], None]) -> None:
        while not self._is_stopped:
            self._wake.clear()
            chores()
            if self._newest != self.standing and now_ms() >= self._retry_ms:
                self._catch_up(self._newest)
            if (proposal := self._proposal) and now_ms() < self._lease_ms:
                if not (self._reply and self._reply.id == proposal.id):
                    self._answer(proposal)
            elif self._reply:
                self._let_go()
            self._remind_brokers()
            self._wake.wait(TICK_S)

    def reload(self, source: TopologySource, ready: Ready) -> None:
        """`ready` comes from `fit`, and its model has been prepared."""
        self._adopt(ready)
        self.source, self._retry_ms, self._ready = source, 0.0, None

    def _answer(self, proposal: Proposal) -> None:
        refused, self._ready = None, None
        try:
            self._store.save(proposal.standing, for_good=False)
            self._ready = self._prepare(proposal.standing, proposal)
            if proposal.lends and now_ms() < self._lease_ms:
                self._proposed = dict(list(self._proposed.items())[-1:]) | {
                    proposal.id: proposal.standing.models.digests
                }
        except EdgenetError as error:
            refused = str(error)[:2000]
            log.warning("%s: refused an operator's change: %s", self._loop.node, refused)
        self._reply = Confirmation(id=proposal.id, phase="ready", refused=refused)
        self._loop.confirm(self._reply)

    def _let_go(self) -> None:
        self._reply = self._ready = None
        self._deployment.dismiss_spares()
        self._prune()

    def _catch_up(self, standing: DesiredState) -> None:
        node, ready = self._loop.node, self._ready
        try:
            if not (ready and ready.standing == standing):
                ready = self._prepare(standing, None)
            self._store.save(standing)
        except EdgenetError as error:
            self._retry_ms = now_ms() + RETRY_MS if isinstance(error, Unavailable) else math.inf
            self._deployment.dismiss_spares()
            if self.problem != str(error):
                log.warning("%s: cannot follow the operator's orders, and goes on as it was: %s", node, error)
            self.problem, self._ready = str(error), None
            return
        self._adopt(ready)
        self.standing, self.problem, self._ready, self._lease_ms = standing, "", None, -math.inf
        self._loop.gossip()
        for change in standing.changes:
            self._proposed.pop(change.id, None)
        self._prune()
        log.info("%s: now runs %s.", node, describe(ready.lineup.fleet.bundle, standing))
        for text in overridden(standing):
            log.warning("%s: %s", node, text)

    def _prepare(self, standing: DesiredState, proposal: Proposal | None) -> Ready:
        with refusing():
            ready = self.fit(self.source, standing, proposal)
            self._deployment.prepare(ready.lineup)
        return ready

    def fit(self, source: TopologySource, standing: DesiredState, proposal: Proposal | None = None) -> Ready:
        """What the node would run under this file and these orders. It loads nothing."""
        pushed = standing.models.of(self._loop.node)
        bundle = self._deployment.current.bundle
        if pushed == self.standing.models.of(self._loop.node) and source is self.source:
            if pushed and not bundle.has_kind(self._deployment.wants_float):
                self._obtain(pushed, proposal)  # For its next start.
        else:
            bundle = self._obtain(pushed, proposal) if pushed else source.open_model()
        own = source.fitted(bundle.manifest, standing.settings, is_pushed=pushed is not None)
        if pushed:
            require_consent(own, self._loop.node, bundle)

        def given(name: str) -> Bundle | None:
            pushed, held = standing.models.named.get(name), self._deployment.lineup.named.get(name)
            if held and pushed == self.standing.models.named.get(name) and source is self.source:
                return held.bundle
            try:
                if not pushed:
                    return None
                require_consent(own, self._loop.node, copy := self._obtain(pushed, proposal))
                return copy
            except InputError as error:  # A file's bundle may be missing on a peer, but a pushed one may not.
                raise EdgenetError(str(error)) from None

        return Ready(standing, Lineup(Fitted(own, bundle), open_stream_models(own, self._loop.node, given)))

    def _obtain(self, pushed: Pushed, proposal: Proposal | None) -> Bundle:
        def progress(fetched_bytes: int) -> None:
            if self._is_stopped or (proposal and now_ms() > self._lease_ms):
                raise EdgenetError("the change was called off.")
            if proposal and now_ms() > self._progress_ms + PROGRESS_MS:
                self._progress_ms = now_ms()
                self._loop.confirm(Confirmation(id=proposal.id, fetched_bytes=fetched_bytes))

        is_float = self._deployment.wants_float
        if (bundle := self._store.bundle(pushed)) and (bundle.has_kind(is_float) or not (proposal and proposal.lends)):
            return bundle
        peers = self._loop.peer_states() if proposal else self._await_lender(pushed)
        lenders = sorted(peers, key=lambda name: not peers[name].runs(pushed.model))
        folder = self._store.place_of(pushed.digest)
        self._transfers.fetch(
            pushed, folder, [OPERATOR, *lenders] if proposal and proposal.lends else lenders, progress, is_float
        )
        if proposal:
            self._loop.confirm(Confirmation(id=proposal.id, fetched_bytes=pushed.size))
        return open_bundle(folder)

    def _await_lender(self, pushed: Pushed) -> dict[str, State]:
        """A broker hands over its orders before any peer has been heard."""
        give_up_ms = now_ms() + min(RETRY_MS, silence_ms(self._loop.topology.policy.gossip_ms))
        while True:
            peers = self._loop.peer_states()
            if now_ms() > give_up_ms or any(state.runs(pushed.model) for state in peers.values()):
                return peers
            time.sleep(0.1)

    def _adopt(self, ready: Ready) -> None:
        give_up_ms, new = now_ms() + LINK_MS, ready.lineup.by_id.keys() - self._deployment.lineup.by_id.keys()
        while now_ms() < give_up_ms and not all(map(self._loop.is_linked, new)) and not self._is_stopped:
            time.sleep(0.01)
        self._deployment.adopt(ready.lineup)

    def _prune(self) -> None:
        self._store.prune(self.standing.digests.union(self._newest.digests, *self._proposed.copy().values()))

    def _remind_brokers(self) -> None:
        """A broker that anyone may write to has often lost them in a restart. One with logins must keep them itself."""
        network = self._loop.network
        for broker in [broker for broker, due_ms in list(self._unshown.items()) if now_ms() > due_ms]:
            self._unshown[broker] = math.inf
            if self._newest.revision and not network.login:
                topic = Topics(self._loop.topology.name).of(OPERATOR, "standing")
                network.retain(topic, msgspec.json.encode(self._newest), broker)


def describe(bundle: Bundle, standing: DesiredState) -> str:
    settings = f", with the operator's {', '.join(standing.settings)}" if standing.settings else ""
    return f"model {bundle.model_id}{settings}"
