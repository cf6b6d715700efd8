"""Watches the gossip under this node's own name, to detect a broker that withholds it, or a twin.

A twin is another agent that runs under the same name.
"""

import math
from collections import Counter
from collections.abc import Callable

from edgenet.fabric.core.events import Instruction, Tell
from edgenet.fabric.core.peers.table import silence_ms
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.wire.messages import State

# The agent that has run ELDER_MS longer keeps the name. If neither has, the boot ids decide after TIE_MS.
ELDER_MS, TIE_MS = 1000.0, 2000.0
ECHO_SILENCES = 3


class DuplicateName:
    def __init__(
        self, topology: Topology, boot: str, counts: Counter[str], emit: Callable[[Instruction], None], now_ms: float
    ) -> None:
        self._topology, self._boot, self._counts, self._emit = topology, boot, counts, emit
        self.started_ms = now_ms
        # While true, this node keeps off the network and leaves the name to its twin.
        self.stands_by = False
        self._twin_since_ms, self._twin_until_ms = math.inf, -math.inf
        self._idle_twin_ms = -math.inf
        self._unechoed_ms: dict[int, float] = {}

    def hear_idle_twin(self, now_ms: float) -> None:
        self._idle_twin_ms = now_ms

    def has_twin(self, now_ms: float) -> bool:
        is_idle_there = now_ms - self._idle_twin_ms < silence_ms(self._topology.policy.gossip_ms)
        return is_idle_there or self._twin_since_ms < math.inf

    def broker_changed(self, broker: int, connected: bool, now_ms: float) -> None:
        self._unechoed_ms[broker] = now_ms if connected else math.inf

    def hear(self, state: State, broker: int, now_ms: float) -> None:
        self._unechoed_ms.pop(broker, None)
        if state.boot == self._boot:
            return
        if self._twin_since_ms == math.inf:
            self._twin_since_ms = now_ms
            self._counts["same_name"] += 1
            self._emit(Tell("Another agent has the same name. Give each board a node of its own.", warning=True))
        self._twin_until_ms = now_ms + silence_ms(state.gossip_ms)
        is_younger = now_ms - self.started_ms + ELDER_MS < state.uptime_ms
        loses_tie = now_ms - self._twin_since_ms > TIE_MS and self._boot > state.boot
        if not self.stands_by and (is_younger or loses_tie):
            self.stands_by = True
            self._emit(Tell("Standing by until the other agent with the same name has gone.", warning=True))

    def sweep(self, now_ms: float) -> None:
        if self._twin_since_ms < math.inf and now_ms > self._twin_until_ms:
            if self.stands_by:
                self._emit(Tell("The other agent with this name has gone. Taking over."))
            self.stands_by, self._twin_since_ms = False, math.inf
        for broker, since_ms in list(self._unechoed_ms.items()):
            if now_ms - since_ms > ECHO_SILENCES * silence_ms(self._topology.policy.gossip_ms):
                del self._unechoed_ms[broker]
                self._counts["denied_by_broker"] += 1
                text = f"The broker {self._topology.brokers[broker]} does not pass on this node's gossip"
                self._emit(Tell(f"{text}: its ACL denies it. Check the credentials, and the ACL.", warning=True))
