"""Neurosurgeon (Kang et al., 2017), as the appendix of Edge-PRUNE applies it: one cut between a device and a server."""

import math

import numpy as np
from msgspec import Struct

from edgenet.errors import InputError
from edgenet.research.plan.costs import Costs, Move, Objective


class Point(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # How many blocks stay on the device, and the name of the last of those blocks.
    cut: int
    after: str | None
    device_ms: float
    server_ms: float
    transfer_ms: float
    # The paper's cost, which leaves out returning the answer. For throughput, the time between two answers.
    cost_ms: float
    # Only the Explorer sets these times.
    predicted_ms: float | None = None
    measured_ms: float | None = None


def rank(costs: Costs, server: int, objective: Objective) -> list[Point]:
    """Every cut that the constraints allow, the best first."""
    blocks, points = costs.profile.blocks, []
    on_device = np.append(0, np.cumsum(costs.reach * costs.ms[:, costs.source]))
    on_server = np.append(np.cumsum((costs.reach * costs.ms[:, server])[::-1])[::-1], 0)
    for cut in range(len(blocks) + 1):
        if on_device[cut] + on_server[cut] < math.inf and costs.fits(placement := costs.split(cut, server)):
            transfer_ms = costs.move_ms(Move(cut, costs.source, server)) if cut < len(blocks) else 0.0
            times = [float(on_device[cut]), float(on_server[cut]), transfer_ms]
            times.append(sum(times) if objective == "latency" else costs.score(placement, objective))
            device_ms, server_ms, transfer_ms, cost_ms = (round(ms, 6) for ms in times)
            after = blocks[cut - 1].name if cut else None
            points.append(
                Point(
                    cut=cut,
                    after=after,
                    device_ms=device_ms,
                    server_ms=server_ms,
                    transfer_ms=transfer_ms,
                    cost_ms=cost_ms,
                )
            )
    if not points:
        raise InputError(
            f"No single cut between {costs.profile.source} and {costs.names[server]} has the times that it needs and "
            "keeps the constraints. Name another --server, or use --method exact."
        )
    return sorted(points, key=lambda point: point.cost_ms)
