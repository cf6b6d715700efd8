"""Path and cuts together. For latency, the best way to finish a block on a node does not depend on what came before."""

import numpy as np

from edgenet.errors import needing
from edgenet.research.plan.costs import Costs, Objective, Placement


def exact(costs: Costs, objective: Objective) -> tuple[Placement, str]:
    """With a sentence that says so if it is not proven to be the best."""
    placement, doubt = quickest(costs), ""
    if objective == "latency" and costs.fits(placement):
        return placement, doubt
    # Memory and load do depend on what came before, which makes the problem NP-hard.
    with needing("plan"):
        from edgenet.research.plan.search.programme import quickest_that_fits, steadiest
    if not costs.fits(placement):
        placement, doubt = quickest_that_fits(costs)
    return (placement, doubt) if objective == "latency" else steadiest(costs, placement)


def quickest(costs: Costs) -> list[int]:
    """Dynamic programming over blocks, with a shortest-path search between each two. It leaves memory limits out."""
    routes, done_ms, steps = costs.routes, costs.routes.only(costs.source), []
    for block, (size, reach) in enumerate(zip(costs.sizes, costs.reach, strict=True)):
        ready_ms = done_ms + reach * costs.pack_ms[block]
        arrival_ms = routes.spread(ready_ms, size, reach)
        moved_ms = arrival_ms + reach * costs.unpack_ms[block]
        steps.append((ready_ms, arrival_ms, moved_ms < done_ms))
        done_ms = np.minimum(done_ms, moved_ms) + costs.weights[block]
    placement = [int(done_ms.argmin())]
    for block in range(len(steps) - 1, 0, -1):
        (ready_ms, arrival_ms, has_moved), node = steps[block], placement[-1]
        if has_moved[node]:
            node = routes.traced(ready_ms, arrival_ms, costs.sizes[block], costs.reach[block], node)[0]
        placement.append(node)
    return placement[::-1]
