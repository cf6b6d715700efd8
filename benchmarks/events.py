"""Streams with events on real agents: whether several models share a fleet fairly, and whether memory stays flat.

python benchmarks/events.py sharing STUDENT_BUNDLE DETECTOR_BUNDLE vtest.avi
python benchmarks/events.py soak STUDENT_BUNDLE DETECTOR_BUNDLE vtest.avi [--minutes 30]

The bundles are those of detection.py. The crops go to the demo model.
"""

import argparse
import json
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

import psutil
from harness import EDGENET, Bench, running

from edgenet.transport.brokers.local import LocalBroker

SETTLE_S, SHARING_S = 25, 40
EVENTS = """
preview = true
events.labels = ["person", "car"]
events.zones.road = [[0.3, 0.3], [1, 0.3], [1, 0.7], [0.3, 0.7]]
events.crops = {model = "demo", labels = ["person"]}
events.snapshots = true
events.snapshot_folder = "snapshots"
events.snapshot_folder_mb = 20
"""


def stream(name: str, model: Path, video: Path) -> str:
    return f'[nodes.cam1.streams.{name}]\nurl = "{video.resolve()}"\nloop = true\nmodel = "{model.resolve()}"\n'


def sharing(given: argparse.Namespace, file: Path) -> None:
    streams = stream("student", given.student, given.video) + EVENTS + stream("whole", given.detector, given.video)
    boards = "[nodes.nano2]\nthreads = 1\n[nodes.nano3]\nthreads = 1\n[policy]\nshare_inputs = true\n"
    file.write_text(f'{file.read_text()}threads = 1\nresults_log = "log"\n{streams}{boards}[emulate]\nmodel_ms = 150')
    with running(*([*EDGENET, "agent", file, "--node", node] for node in ("cam1", "nano2", "nano3"))):
        time.sleep(SETTLE_S)
        before = (log := file.with_name("log")).read_text().count("\n")
        time.sleep(SHARING_S)
        lines = log.read_text().splitlines()[before:-1]
    by_stream = defaultdict(list)
    for result in map(json.loads, lines):
        by_stream[result["stream"]].append(result)
    rows = [
        (
            name,
            f"{sum(one['exit'] is not None for one in own) / SHARING_S:.1f}",
            dict(Counter(one["status"] for one in own)),
            f"{median(one['latency_ms'] for one in own):.0f}",
            dict(Counter(node for one in own for node in one["path"])),
        )
        for name, own in by_stream.items()
    ]
    Bench().table("Three emulated boards", ("Stream", "Answers a second", "Statuses", "Median ms", "Stages"), rows)


def soak(given: argparse.Namespace, file: Path) -> None:
    file.write_text(file.read_text() + stream("street", given.student, given.video) + EVENTS)
    with running([*EDGENET, "agent", file, "--node", "cam1"]) as (agent,):
        process = psutil.Process(agent.pid)
        for minute in range(1, given.minutes + 1):
            time.sleep(60)
            megabytes = sum(one.memory_info().rss for one in (process, *process.children(recursive=True))) / 1e6
            print(f"Minute {minute}: {megabytes:.1f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["sharing", "soak"])
    for argument in ("student", "detector", "video"):
        parser.add_argument(argument, type=Path)
    parser.add_argument("--minutes", type=int, default=30)
    with tempfile.TemporaryDirectory() as scratch, LocalBroker() as broker:
        (topology := Path(scratch, "yard.toml")).write_text(
            f'brokers = "{broker.address}"\n[nodes.cam1]\nrole = "source"\n'
        )
        {"sharing": sharing, "soak": soak}[(arguments := parser.parse_args()).part](arguments, topology)
