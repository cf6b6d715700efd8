"""Chooses what a node starts with: its stored orders and their model, or else the model in its topology file.

A node that has no bundle reads the operator's orders from the broker, and fetches their bundle from a peer.
"""

import contextlib
import logging
import queue
import random
from pathlib import Path

from msgspec.structs import replace

from edgenet.agent.control.consent import OrderGate, require_consent
from edgenet.agent.control.deployment import Lineup
from edgenet.agent.control.store import Store
from edgenet.agent.control.transfer import Transfers
from edgenet.agent.workers.engines import processor_of
from edgenet.bundle.manifest import MANIFEST, Bundle, open_bundle
from edgenet.clock import now_ms
from edgenet.errors import InputError
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.topology.load import TopologySource
from edgenet.fabric.topology.stream_models import Fitted, open_stream_models
from edgenet.fabric.transport.client.network import network_of
from edgenet.fabric.wire.envelopes import MessageArrived, NetworkEvent
from edgenet.fabric.wire.merging import merged
from edgenet.fabric.wire.messages import unpack_state
from edgenet.fabric.wire.orders import DesiredState
from edgenet.fabric.wire.stored_orders import unpack_orders
from edgenet.fabric.wire.tensors import Malformed
from edgenet.fabric.wire.topics import FILES, OPERATOR

ORDERS_MS = 3000.0
MAX_LENDERS = 16

log = logging.getLogger("edgenet")


def starting_point(source: TopologySource, node: str, store: Store, login: Path | None) -> tuple[Lineup, DesiredState]:
    """Returns the models and orders to start with. If the stored ones are unusable, the file alone is used."""
    fleet = source.without_model()
    try:
        standing = store.standing()
    except InputError as error:
        log.warning("%s: %s Going on without the orders in it.", node, error)
        standing = DesiredState()
    pushed = standing.models.of(node)
    bundle = pushed and store.bundle(pushed)
    if not bundle and fleet.brokers and not (source.model_folder / MANIFEST).exists():
        if not (fetched := _fetch_pushed_model(fleet, node, store, standing, login)):
            raise InputError(
                f"{source.model_folder} is not a bundle's folder, and the brokers know of no pushed model. "
                "Correct `model`, copy the bundle there, or run `edgenet model push` while a node is online."
            )
        standing, pushed = fetched, fetched.models.of(node)
        bundle = pushed and open_bundle(store.place_of(pushed.digest))
    try:
        if pushed and not bundle:
            raise InputError(f"its copy of model {pushed.model} is missing or damaged.")
        return _lineup(source, node, bundle or source.open_model(), standing, store)
    except InputError as error:
        if not standing.revision or not (source.model_folder / MANIFEST).exists():
            raise
        start = _lineup(source, node, source.open_model(), DesiredState(), store)
        log.warning("%s: starting from its file alone: %s", node, error)
        return start


def _lineup(
    source: TopologySource, node: str, bundle: Bundle, standing: DesiredState, store: Store
) -> tuple[Lineup, DesiredState]:
    """Returns the models, and the orders without any stream model that is not stored. The node fetches those later."""
    is_pushed, named = standing.models.of(node) is not None, dict(standing.models.named)
    own = source.fitted(bundle.manifest, standing.settings, is_pushed)
    if is_pushed:
        require_consent(own, node, bundle)

    def stored(name: str) -> Bundle | None:
        if not (copy := store.bundle(named[name]) if name in named else None):
            named.pop(name, None)
            return None
        require_consent(own, node, copy)
        return copy

    lineup = Lineup(Fitted(own, bundle), open_stream_models(own, node, stored))
    return lineup, replace(standing, models=replace(standing.models, named=named))


def _fetch_pushed_model(
    topology: Topology, node: str, store: Store, standing: DesiredState, credentials: Path | None
) -> DesiredState | None:
    """Fetches the pushed bundle into the store, and returns the orders. Returns None if no model has been pushed."""
    news: queue.SimpleQueue[DesiredState] = queue.SimpleQueue()
    models: dict[str, str] = {}

    def hear(event: NetworkEvent) -> None:
        if isinstance(event, MessageArrived) and gate.admits(event.broker):
            sender, kind, rest = event.address
            with contextlib.suppress(Malformed):
                if kind == "control" and rest.endswith(FILES):
                    transfers.hear(sender, event.payload, event.broker)
                elif (sender, kind) == (OPERATOR, "standing"):
                    news.put(unpack_orders(event.payload))
                elif kind == "state" and sender in topology.file.nodes and sender != node:
                    models[sender] = unpack_state(event.payload).model

    network = network_of(topology, node, hear, credentials)
    gate = OrderGate(topology, node, network.login)
    transfers = Transfers(network.send_transfer, len(topology.brokers), lambda _: None)
    if topology.is_large:
        network.follow(random.sample(topology.nodes, MAX_LENDERS))
    network.start()
    try:
        give_up_ms = now_ms() + ORDERS_MS + 2 * topology.policy.gossip_ms
        while now_ms() < give_up_ms and not ((pushed := standing.models.of(node)) and pushed.model in models.values()):
            with contextlib.suppress(queue.Empty):
                standing = merged(standing, news.get(timeout=0.05))
        if not (pushed := standing.models.of(node)):
            return None
        if not store.bundle(pushed):
            log.info("%s: fetching model %s, %.1f MB.", node, pushed.model, pushed.size / 1e6)
            lenders = sorted(models.copy(), key=lambda name: models[name] != pushed.model)[:MAX_LENDERS]
            transfers.fetch(
                pushed, store.place_of(pushed.digest), lenders, lambda _: None, processor_of(topology, node).wants_float
            )
        store.save(standing)
        return standing
    finally:
        network.close()
