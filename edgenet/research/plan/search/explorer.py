"""Edge-PRUNE's Explorer: runs each cut between the source and one server on real agents, and times it."""

import dataclasses
import logging

from msgspec.structs import replace

from edgenet.errors import EdgenetError
from edgenet.fabric.wire.experiments import Feed
from edgenet.formats import tomlfile
from edgenet.research.lab.feeds.schedule import schedule_at
from edgenet.research.lab.fleets.local import run_locally
from edgenet.research.lab.fleets.replay import replay
from edgenet.research.lab.reports.recorder import Recorder
from edgenet.research.lab.reports.summary import Summary
from edgenet.research.plan.costs import Costs, Placement
from edgenet.research.plan.runnable import Subject
from edgenet.research.plan.search.neurosurgeon import Point
from edgenet.research.plan.wording import longest_ms

TRIES = 3

log = logging.getLogger("edgenet")


def explore(costs: Costs, subject: Subject, server: int, points: list[Point], count: int, broker: str) -> list[Point]:
    """Returns the points with their measured times, the quickest first."""
    timed = []
    for point in sorted(points, key=lambda one: one.cut):
        predicted_ms, measured_ms = try_out(costs, subject, costs.split(point.cut, server), count, broker)
        log.info("Cut %d: predicted %.1f ms, measured %.1f ms.", point.cut, predicted_ms, measured_ms)
        timed.append(replace(point, predicted_ms=round(predicted_ms, 3), measured_ms=measured_ms))
    return sorted(timed, key=lambda one: one.measured_ms or 0)


def try_out(
    costs: Costs, subject: Subject, placement: Placement, count: int, broker: str = "auto"
) -> tuple[float, float]:
    """Runs inputs one at a time. Returns the mean latency as predicted for the exits taken, and as measured."""
    gap_ms = 1.5 * longest_ms(costs, placement) + 20
    for _ in range(TRIES):
        summary = _run(costs, subject, placement, count, gap_ms, broker)
        if count == 1 or (slowest_ms := summary.latency_ms.max or 0) < gap_ms:
            break
        # The run was slower than predicted, so inputs queued or went to another node. Retry with a longer gap.
        gap_ms = 1.5 * slowest_ms
    expected = {costs.names[node]: 0 for node in placement}
    reached = [sum(summary.exits[stage:]) for stage in range(len(placement))]
    for node, inputs in zip(placement, reached, strict=True):
        expected[costs.names[node]] += inputs
    if summary.ok + summary.unknown < count or summary.stages_run != {
        name: stages for name, stages in expected.items() if stages
    }:
        raise EdgenetError(
            f"{', '.join(expected)} did not run the blocks as placed. Is each online and idle? Try `edgenet doctor`."
        )
    blocks = [replace(block, reach=inputs / count) for block, inputs in zip(costs.profile.blocks, reached, strict=True)]
    return Costs(replace(costs.profile, blocks=blocks)).latency_ms(placement), summary.latency_ms.mean or 0.0


def _run(costs: Costs, subject: Subject, placement: Placement, count: int, gap_ms: float, broker: str) -> Summary:
    bundle, slowest_ms = subject.bundle, longest_ms(costs, placement)
    topology = subject.topology_for(costs, placement, slowest_ms)
    changes = {"adapt": "none", "deadline_ms": 0, "give_up_s": min(3600, 30 + slowest_ms / 100)}
    policy = replace(topology.policy, min_agreement=None, min_confidence=None, **changes)
    topology = dataclasses.replace(topology, file=replace(topology.file, policy=policy))
    feed = Feed(inputs=subject.inputs, rate=1000 / gap_ms, arrivals="fixed", count=count)
    source = costs.profile.source if topology.brokers else None
    recorder = Recorder(topology, bundle, schedule_at(source, topology, bundle, feed), None)
    if topology.brokers:
        changes |= {"scheduler": "deadline", "placement": policy.placement, "codec": policy.codec}
        settings = tomlfile.as_settings({f"policy.{key}": value for key, value in changes.items()})
        replay(bundle, recorder, settings, source, on_node=True, afresh=True)
    else:
        run_locally(bundle, recorder, broker)
    return recorder.finish()
