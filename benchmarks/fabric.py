"""Measures the figures of docs/benchmarks.md that need only the demo model. Run it on an idle machine."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

EDGENET = [sys.executable, "-m", "edgenet"]
EXITS_OFF = ["--set", "policy.scheduler=queue", "--set", "policy.threshold=1", "--set", "emulate.model_ms=40"]


def report(*words: object) -> Any:
    done = subprocess.run([*EDGENET, *map(str, words), "--json"], capture_output=True, text=True, check=True)
    return json.loads(done.stdout)


def interval_adaptation(topology: str, seconds: float = 30) -> None:
    """Capacity is what the same fleet answers when it is never short of inputs."""
    devices = len(report("check", topology)["nodes"])
    full = report("run", topology, *EXITS_OFF, "--set", "policy.adapt=none", "--count", 400 * devices)
    capacity = full["throughput_per_s"]
    for start in (0.5, 2):
        pacing = ["--set", "policy.adapt=interval", "--set", f"policy.interval_start_ms={1000 / (start * capacity)}"]
        rate = 1000 / report("run", topology, *EXITS_OFF, *pacing, "--count", int(capacity * seconds))["interval_ms"]
        print(f"{topology} (emulated) from {start} x {capacity:.1f}/s: {rate:.1f}/s, {rate / capacity - 1:+.1%}")


def agent_memory() -> None:
    """One agent that plays 1,000 inputs, with no other process to share its libraries."""
    with tempfile.TemporaryDirectory() as out:
        agent = psutil.Popen([*EDGENET, "agent", "single", "--node", "cam1", "--out", out], stdout=subprocess.DEVNULL)
        peak = 0
        while not Path(out, "report.html").exists() and agent.poll() is None:
            peak = max(peak, agent.memory_full_info().pss)
            time.sleep(0.05)
        agent.wait()
    print(f"An agent's peak PSS: {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    agent_memory()
    for name in ("single", "mesh3"):
        interval_adaptation(name)
