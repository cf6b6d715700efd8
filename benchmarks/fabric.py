"""With the demo model: an agent's memory, and how near interval adaptation comes to a fleet's capacity."""

import tempfile
import time
from pathlib import Path

import psutil
from harness import EDGENET, FLEETS, Bench, running

SECONDS, STARTS = 30, (0.5, 2)
QUEUE = ["policy.scheduler=queue", "policy.threshold=1", "emulate.model_ms=40"]


def interval_adaptation(boards: int) -> list[str]:
    """Capacity is what the same fleet answers when it is never short of inputs."""
    demo, fleet = Bench(), FLEETS[boards]
    capacity = demo.run(fleet, [*QUEUE, "policy.adapt=none"], real=True, count=400 * boards).throughput_per_s
    row = [f"`{fleet}`", f"{capacity:.1f}/s"]
    for start in STARTS:
        pacing = ["policy.adapt=interval", f"policy.interval_start_ms={1000 / (start * capacity)}"]
        rate = 1000 / demo.run(fleet, [*QUEUE, *pacing], real=True, count=int(capacity * SECONDS)).interval_ms
        row.append(f"{rate / capacity - 1:+.1%}")
    return row


def agent_mb() -> float:
    """The peak of one agent that plays 1,000 inputs."""
    with (
        tempfile.TemporaryDirectory() as out,
        running([*EDGENET, "agent", "single", "--node", "cam1", "--out", out]) as (agent,),
    ):
        process, peak = psutil.Process(agent.pid), 0
        while not Path(out, "report.html").exists() and agent.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
    return peak / 1e6


def measure(bench: Bench) -> None:
    bench.table("Memory", ("An agent with the demo model", "MB"), [("Peak resident memory", f"{agent_mb():.0f}")])
    header = ("Fleet", "Capacity", *(f"Mean input rate over it, from {start} times it" for start in STARTS))
    bench.table("Interval adaptation", header, [interval_adaptation(boards) for boards in (1, 3)])
