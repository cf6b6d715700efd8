"""Which peers a node listens to and works with: all of a small fleet, and a bounded, changing few of a large one."""

import random
from collections.abc import Callable

from edgenet.fabric.topology.fleet import Topology

# Live holders of each stage. A ring uses only the first, and keeps one in reserve.
HOLDERS, RING_HOLDERS = 6, 2
# A silent node costs only a subscription, and is noticed at once when it returns.
MAX_SILENT = 256


class Following:
    def __init__(self, topology: Topology, node: str, chance: random.Random, now_ms: float) -> None:
        self.topology, self._is_ring = topology, topology.file.shape == "ring"
        self._order = topology.receivers(node)
        self._since_ms: dict[str, float] = {}
        # In order of preference.
        self.names = self._order
        if topology.is_large:
            if not self._is_ring:
                chance.shuffle(self._order)
            self.review(lambda _: False, None, now_ms, now_ms)

    def review(self, is_live: Callable[[str], bool], spare: str | None, since_ms: float, now_ms: float) -> bool:
        """Walks down the order until each stage has its holders. One not yet followed at `since_ms` counts as live.

        A `spare` peer goes to the end of the order, to make way for another. True if the names have changed.
        """
        if spare and not self._is_ring:
            self._to_the_end([spare])
        lacking = dict.fromkeys(range(self.topology.stage_count), RING_HOLDERS if self._is_ring else HOLDERS)
        names: list[str] = []
        silent: list[str] = []
        for name in self._order:
            if not lacking or len(silent) >= MAX_SILENT:
                break
            if wanted := lacking.keys() & self.topology.stages(name):
                names.append(name)
                if is_live(name) or self._since_ms.get(name, now_ms) >= since_ms:
                    lacking = {stage: left for stage, count in lacking.items() if (left := count - (stage in wanted))}
                else:
                    silent.append(name)
        if len(silent) >= MAX_SILENT:
            self._to_the_end(silent)
        self._since_ms = {name: self._since_ms.get(name, now_ms) for name in names}
        has_changed, self.names = names != self.names, names
        return has_changed

    def _to_the_end(self, names: list[str]) -> None:
        moved = set(names)
        self._order = [name for name in self._order if name not in moved] + names
