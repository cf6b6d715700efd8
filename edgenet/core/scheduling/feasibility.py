"""Notices when no input could be answered by its deadline, however idle the fleet."""

from edgenet.core.context import Context
from edgenet.core.models import Model
from edgenet.core.scheduling.estimates import SLACK


def too_slow(context: Context, model: Model) -> str:
    """Says so for a source. It goes by each stage's quickest holder, and by this node's own times at warm-up."""
    topology, last = model.topology, model.task.first_exit
    if not topology.deadline_ms or context.me.node not in topology.sources:
        return ""
    needs_ms = 0.0 if topology.policy.share_inputs else model.costs.decoding.usual_ms
    for stage in range(last + 1):
        routes = context.peers.hops(model.id, stage) if stage or topology.policy.share_inputs else []
        times = [ms for route in routes for ms in route.state.stage_ms[stage : stage + 1]]
        needs_ms += min([*times, model.loaded.stage_ms[stage]] if stage in model.stages else times, default=0.0)
    if (1 + SLACK) * needs_ms <= model.life_ms:
        return ""
    text = f"The model needs {needs_ms:.0f} ms for its first answer, and the deadline is {topology.deadline_ms:g} ms."
    return f"{text} Inputs will be dropped. Raise policy.deadline_ms, or set it to 0."
