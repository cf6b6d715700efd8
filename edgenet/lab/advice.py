"""Names what held a fleet back, where adding boards would not help."""

from collections.abc import Iterator, Mapping

from edgenet.lab.summary import Tally
from edgenet.topology.fleet import Topology
from edgenet.wire.messages import State

BUSY = 0.7
# Of the stages run, those that stayed, or ended a request, only because of a link.
LINK_BOUND = 0.1


def advice(topology: Topology, states: Mapping[str, State], tally: Tally) -> Iterator[str]:
    policy, span_s = topology.policy, max(tally.arrival_s, default=0.0) - min(tally.arrival_s, default=0.0)
    if policy.scheduler == "local" or not span_s:
        return
    for node in (node for node in topology.sources if node in states and topology.receivers(node)):
        state = states[node]
        load = tally.offered[node] / span_s * state.stage_ms[0] / 1000
        if load > BUSY and not (policy.share_inputs and topology.plans):
            remedy = "policy.share_inputs = true" + ("" if topology.plans else ' and scheduler = "deadline"')
            yield (
                f"{node}'s first stage is the bottleneck: its inputs need {load:.0%} of its time for that alone, "
                f"and peers cannot take that over. Set {remedy}, or build the model with an earlier first exit."
            )
        elif state.counts.get("link_bound", 0) > LINK_BOUND * max(50, state.counts.get("stages_run", 0)):
            smaller = 'policy.codec = "auto"' if policy.codec != "auto" else "a model built with --bottleneck"
            shared = "" if policy.share_inputs else ", or policy.share_inputs = true"
            remedy = f"Use a faster one, or {smaller}{shared}."
            yield f"{node}'s link is the bottleneck: idle peers were too slow to reach. {remedy}"
