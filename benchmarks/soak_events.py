"""The memory of an agent with a student, events, crops, snapshots and a preview."""

import psutil
from events import EVENTS, stream, topology
from harness import EDGENET, Bench, running
from soak import watch


def measure(bench: Bench) -> None:
    with (
        topology(stream(bench, "student") + EVENTS) as file,
        running([*EDGENET, "agent", file, "--node", "cam1"]) as (agent,),
    ):
        watch(bench, {"An agent with events": psutil.Process(agent.pid)})
