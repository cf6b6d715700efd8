"""The cost model that all planners share: a placement's latency, its load on nodes and links, and its memory."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from edgenet.errors import InputError, names
from edgenet.research.plan.profile import Profile
from edgenet.research.plan.routes import Floats, Routes

Objective = Literal["latency", "throughput"]
# A node's number for each block.
Placement = Sequence[int]
# A node, or one direction of a link.
Resource = tuple[int, ...]

# The least share of inputs for a block, so that a block which no measured input reached is still placed well.
LEAST_REACH = 1e-9


class Move(NamedTuple):
    """The transfer of a block's input from node `start` to node `end`."""

    block: int
    start: int
    end: int


class Costs:
    """The costs of placements. Times are means over inputs: a block's time is weighted by how often it is reached."""

    def __init__(self, profile: Profile) -> None:
        self.profile, self.routes, blocks = profile, Routes(profile), profile.blocks
        self.names, number = self.routes.names, self.routes.number
        self.source, self.sink = number[profile.source], number[profile.home]
        self.sizes = [profile.input_bytes, *(block.output_bytes for block in blocks[:-1])]
        self.answer_bytes = blocks[-1].output_bytes
        shares = itertools.accumulate((1.0 if one.reach is None else one.reach for one in blocks), min)
        self.reach: Floats = np.maximum(list(shares), LEAST_REACH)
        self.leaving: Floats = self.reach - np.append(self.reach[1:], 0)
        self.ms = self._table([block.ms for block in blocks], math.inf)
        self.pack_ms = self._table([block.pack_ms for block in blocks], 0)
        self.unpack_ms = self._table([block.unpack_ms for block in blocks], 0)
        self.memory_mb = np.array([block.memory_mb or 0.0 for block in blocks])
        self.limits_mb = np.array([profile.memory_mb.get(name, math.inf) for name in self.names])
        self.home_ms = self.routes.spread(self.routes.only(self.sink), self.answer_bytes)
        self.warnings = list(self._missing_times())
        self._rule_out_unreachable()
        self._rule_out_forbidden()
        # The latency that each block adds on each node, including the return of the answers that exit there.
        self.weights: Floats = self.reach[:, None] * self.ms + self.leaving[:, None] * np.nan_to_num(
            self.home_ms, posinf=0
        )
        self._blocks = np.arange(len(blocks))

    def _table(self, rows: Sequence[dict[str, float | None] | dict[str, float]], default: float) -> Floats:
        table = np.full((len(rows), len(self.names)), default, float)
        for row, times in zip(table, rows, strict=True):
            row[list(map(self.routes.number.__getitem__, times))] = np.array(list(times.values()), float)
        return np.where(np.isnan(table), default, table)

    # Impossible placements

    def _missing_times(self) -> Iterator[str]:
        self._require_places("has no time on any node. Measure it, or add it to the block's ms")
        blocks = self.profile.blocks
        for host in self.profile.hosts:
            gaps = np.flatnonzero(np.isinf(self.ms[:, self.routes.number[host]]))
            if missing := [blocks[index].name for index in gaps if host not in blocks[index].ms]:
                yield f"{host} has no time for {names(missing)}, so the plan avoids that. Add it, or null for never."

    def _rule_out_unreachable(self) -> None:
        source, sink, is_cut_off = self.profile.source, self.profile.home, np.isinf(self.home_ms)
        if is_cut_off[self.source]:
            raise InputError(f"The network is disconnected: no links lead from {source} to the sink, {sink}. Add one.")
        self.ms[:, is_cut_off] = math.inf
        if lost := [self.names[node] for node in np.flatnonzero(is_cut_off)]:
            text = f"no links lead from {source} to {names(lost)}"
            self._require_places(f"has times only on nodes that are disconnected: {text}. Add a link")
            self.warnings.append(f"The network is disconnected: {text}, so the plan does without.")

    def _rule_out_forbidden(self) -> None:
        profile = self.profile
        if not profile.share_inputs:
            last = max((place + 1 for place, block in enumerate(profile.blocks) if block.carries_input), default=0)
            self.ms[: last + 1, np.arange(len(self.names)) != self.source] = math.inf
            self._require_places(f"must run on {profile.source} to keep inputs local, but has no time there")
        if profile.memory_mb:
            if unknown := [block.name for block in profile.blocks if block.memory_mb is None]:
                raise InputError(f"Memory is limited, but there is no memory_mb for {names(unknown)}. Add it.")
            self.ms[self.memory_mb[:, None] > self.limits_mb] = math.inf
            self._require_places(f"needs more memory than any node that may run it has ({self.limits})")

    def _require_places(self, problem: str) -> None:
        if len(stranded := np.flatnonzero(np.isinf(self.ms).all(axis=1))):
            others = f" The same holds for {len(stranded) - 1} more." if len(stranded) > 1 else ""
            raise InputError(f"The block {self.profile.blocks[stranded[0]].name} {problem}.{others}")

    @property
    def limits(self) -> str:
        return names([f"{name} {mb:g} MB" for name, mb in self.profile.memory_mb.items()])

    @property
    def hosts(self) -> list[int]:
        """The nodes that may run some block."""
        return [int(node) for node in np.flatnonzero(np.isfinite(self.ms).any(axis=0))]

    # The costs of one placement

    def moves(self, placement: Placement) -> list[Move]:
        nodes = np.array([self.source, *placement])
        return [Move(int(at), int(nodes[at]), int(nodes[at + 1])) for at in np.flatnonzero(nodes[1:] != nodes[:-1])]

    def move_ms(self, move: Move) -> float:
        block, start, end = move
        codec_ms = self.pack_ms[block, start] + self.unpack_ms[block, end]
        return float(self.reach[block] * (self.routes.between(start, end, self.sizes[block]).ms + codec_ms))

    def latency_ms(self, placement: Placement) -> float:
        """Returns the mean latency, or infinity if a block cannot run on its node."""
        total_ms = float(self.weights[self._blocks, placement].sum())
        return total_ms + sum(map(self.move_ms, self.moves(placement))) if total_ms < math.inf else total_ms

    def move_loads(self, move: Move) -> dict[Resource, float]:
        block, start, end = move
        codecs: dict[Resource, float] = {(start,): self.pack_ms[block, start], (end,): self.unpack_ms[block, end]}
        loads = codecs | self._link_loads(start, end, self.sizes[block])
        return {resource: float(self.reach[block] * ms) for resource, ms in loads.items()}

    def answer_loads(self, node: int, share: float) -> dict[Resource, float]:
        return {link: share * ms for link, ms in self._link_loads(node, self.sink, self.answer_bytes).items()}

    def _link_loads(self, start: int, end: int, size: float) -> dict[Resource, float]:
        way = self.routes.between(start, end, size).nodes
        return {link: size * self.routes.ms_per_byte[link] for link in itertools.pairwise(way)}

    def loads_ms(self, placement: Placement) -> dict[Resource, float]:
        """Returns how long each node and link is busy for one input. The busiest limits a pipeline's throughput."""
        loads: Counter[Resource] = Counter()
        work_ms = np.bincount(placement, self.reach * self.ms[self._blocks, placement])
        loads.update({(int(node),): float(work_ms[node]) for node in np.unique(placement)})
        for node, share in enumerate(np.bincount(placement, self.leaving)):
            loads.update(self.answer_loads(node, float(share)) if share else {})
        for move in self.moves(placement):
            loads.update(self.move_loads(move))
        return dict(loads)

    def used_mb(self, placement: Placement) -> Floats:
        return np.bincount(placement, self.memory_mb, len(self.names)).astype(float)

    def fits(self, placement: Placement) -> bool:
        return not self.profile.memory_mb or bool((self.used_mb(placement) <= self.limits_mb + 1e-9).all())

    def score(self, placement: Placement, objective: Objective) -> float:
        """Returns the objective in milliseconds, where lower is better. Infinite if a constraint is broken."""
        if not self.fits(placement) or math.isinf(latency_ms := self.latency_ms(placement)):
            return math.inf
        return latency_ms if objective == "latency" else max(self.loads_ms(placement).values())

    def split(self, cut: int, server: int) -> list[int]:
        """Returns the placement with the first `cut` blocks on the source, and the rest on the server."""
        return [self.source] * cut + [server] * (len(self.sizes) - cut)

    def quickest_server(self) -> int:
        """Returns the node, other than the source, that can run the most blocks. The quickest node wins a tie."""
        if not (others := [node for node in self.hosts if node != self.source]):
            raise InputError(
                f"This needs a node that computes besides {self.profile.source}, but links, times and constraints "
                "let none run a block."
            )
        is_known = np.isfinite(self.ms)
        return min(others, key=lambda node: (-is_known[:, node].sum(), self.ms[is_known[:, node], node].sum()))
