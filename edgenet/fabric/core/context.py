"""The state that all of a node's models share. Every part of the core is given this context."""

import math
import random
from collections import Counter

from edgenet.fabric.core.events import Instruction
from edgenet.fabric.core.execution.queues import JobQueue
from edgenet.fabric.core.execution.workers import Workers
from edgenet.fabric.core.identity import Identity
from edgenet.fabric.core.peers.table import PeerTable
from edgenet.fabric.core.scheduling.costs import Costs
from edgenet.fabric.topology.fleet import Topology


class Context:
    def __init__(self, me: Identity, topology: Topology, chance: random.Random, now_ms: float) -> None:
        self.me, self.chance = me, chance
        # The instructions that the current event has produced so far.
        self.instructions: list[Instruction] = []
        self.emit = self.instructions.append
        self.counts: Counter[str] = Counter()
        self.sent_bytes = self.heard_bytes = 0
        self.inputs, self.outputs = JobQueue(), JobQueue()
        self.workers = Workers(me, self.emit)
        self.peers = PeerTable(topology, me.node, me.boot, chance, self.emit, now_ms)
        # The costs by model id.
        self.costs: dict[str, Costs] = {}

    def backlog_ms(self, origin: str | None = None) -> float:
        """Returns the whole backlog or, with `origin`, the wait of a new job from that origin. Origins take turns."""
        by_origin: dict[str, float] = {}
        for job in self.inputs:
            token = job.token
            by_origin[token.origin] = by_origin.get(token.origin, 0.0) + self.costs[token.model].queue_ms(job)
        turn_ms = math.inf
        if origin is not None and by_origin:
            first_ms = max(costs.work_ms[0] / costs.workers for costs in self.costs.values())
            turn_ms = by_origin.get(origin, 0.0) + first_ms
        return sum(min(ms, turn_ms) for ms in by_origin.values())
