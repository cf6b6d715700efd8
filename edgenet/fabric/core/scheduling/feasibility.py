"""How long a model needs on an idle fleet. An unset deadline follows that time, and a set one is checked against it."""

from collections.abc import Sequence

from edgenet.fabric.core.context import Context
from edgenet.fabric.core.scheduling.estimates import SLACK
from edgenet.fabric.topology.fleet import LEAST_DEADLINE_MS, Topology

# A measured deadline lets an input wait behind one other input and still get its first answer. It also leaves room
# to run every stage, and to give the first answer here while the quicker peers are busy.
FIRST_ANSWERS, MARGIN = 2.5, 1.5


class Feasibility:
    def __init__(self, context: Context, model: str, topology: Topology, first_exit: int) -> None:
        self._context, self._model, self._topology, self._first_exit = context, model, topology, first_exit
        self._costs, self._held = context.costs[model], topology.stages(context.me.node)

    def first_answer_ms(self) -> float:
        return (1 + SLACK) * self._quickest_ms(self._first_exit, self._costs.stage_ms)

    def measured_deadline_ms(self) -> float:
        stage_ms = self._costs.stage_ms
        first_ms = self._quickest_ms(self._first_exit, stage_ms) + self._travel_ms()
        whole_ms = self._quickest_ms(self._topology.stage_count - 1, stage_ms)
        here_ms = self._costs.decoding.usual_ms + sum(stage_ms[: self._first_exit + 1])
        return max(LEAST_DEADLINE_MS, FIRST_ANSWERS * first_ms, MARGIN * whole_ms, MARGIN * here_ms)

    def too_slow(self, life_ms: float) -> str:
        """Returns a warning if no input could meet the user's deadline. This node's warm-up times are used."""
        topology = self._topology
        if not topology.policy.deadline_ms or self._context.me.node not in topology.sources:
            return ""
        needs_ms = self._quickest_ms(self._first_exit, self._costs.warm_ms)
        if (1 + SLACK) * needs_ms <= life_ms:
            return ""
        return (
            f"The model needs {needs_ms:.0f} ms for its first answer, and the deadline is {topology.deadline_ms:g} ms. "
            "Inputs will be dropped. Raise policy.deadline_ms, or leave it out."
        )

    def _quickest_ms(self, last: int, own_ms: Sequence[float]) -> float:
        """The time to the end of stage `last`, if each stage runs on the quickest node that holds it."""
        is_shared = self._topology.policy.share_inputs
        total_ms = 0.0 if is_shared else self._costs.decoding.usual_ms
        for stage in range(last + 1):
            routes = self._context.peers.hops(self._model, stage) if stage or is_shared else []
            times = [ms for route in routes for ms in route.state.stage_ms[stage : stage + 1]]
            total_ms += min([*times, own_ms[stage]] if stage in self._held else times, default=0.0)
        return total_ms

    def _travel_ms(self) -> float:
        """The time on the link, if this node lacks a stage that the first answer needs."""
        if (stage := next((one for one in range(self._first_exit + 1) if one not in self._held), None)) is None:
            return 0.0
        size = min((cost.size for cost in self._costs.codecs[stage].values()), default=0.0)
        peers = [route.peer for route in self._context.peers.hops(self._model, stage)]
        return min((2 * peer.latency_ms + size * peer.ms_per_byte for peer in peers), default=0.0)
