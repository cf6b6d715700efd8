"""Finds the best path and cuts together: for latency by dynamic programming, otherwise by an integer programme."""

import numpy as np

from edgenet.errors import needing
from edgenet.research.plan.costs import Costs, Objective, Placement


def exact(costs: Costs, objective: Objective) -> tuple[Placement, str]:
    """Returns the best placement, and a caveat for the user. The caveat is "" if the placement is proven optimal."""
    placement, doubt = quickest(costs), ""
    if objective == "latency" and costs.fits(placement):
        return placement, doubt
    # Memory and load depend on where all the other blocks run, which makes the problem NP-hard.
    with needing("plan"):
        from edgenet.research.plan.search.programme import quickest_that_fits, steadiest
    if not costs.fits(placement):
        placement, doubt = quickest_that_fits(costs)
    return (placement, doubt) if objective == "latency" else steadiest(costs, placement)


def quickest(costs: Costs) -> list[int]:
    """Dynamic programming over blocks, with a shortest-path search between each two. Ignores memory limits.

    This is exact for latency, because the cost after a block depends only on the node that ran the block.
    """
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
