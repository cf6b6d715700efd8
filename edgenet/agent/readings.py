"""A read-only view of a node's core, which any thread may use."""

import threading
import time

from edgenet.clock import now_ms
from edgenet.fabric.core.identity import Outlook
from edgenet.fabric.core.state_machine import Core
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.wire.messages import State


class Readings:
    def __init__(self, node: str, core: Core) -> None:
        self.node, self._core = node, core
        self.lock = threading.RLock()
        self.is_draining, self.stopping = False, threading.Event()

    @property
    def topology(self) -> Topology:
        """The topology in force, including an operator's settings."""
        return self._core.models.current.topology

    @property
    def stands_by(self) -> bool:
        return self._core.exchange.duplicate_name.stands_by

    def longest_deadline_ms(self) -> float:
        with self.lock:
            return max(model.dispatcher.deadline_ms for model in self._core.models)

    def outlook(self, model: str) -> Outlook:
        with self.lock:
            return self._core.outlook(model, now_ms())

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
        """Waits for the peers to come online. Returns the peers that are still missing."""
        give_up = time.monotonic() + (timeout_s if self.topology.brokers else 0)
        while (missing := self.missing_peers()) and time.monotonic() < give_up and not self.stopping.wait(0.02):
            pass
        return missing

    def is_linked(self, model: str) -> bool:
        """Whether that model has an open edge to each peer that is known to run it."""
        with self.lock:
            return not (self._core.models.get(model) and self._core.peers.unlinked(model))
