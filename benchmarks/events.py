"""Whether streams with several models share a fleet of real agents fairly. The crops go to the demo model."""

import contextlib
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median

from detection import VIDEO, bundle_of
from harness import EDGENET, Bench, results_in, running

from edgenet.fabric.transport.brokers.local import LocalBroker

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


def stream(bench: Bench, name: str) -> str:
    if not (model := bundle_of(bench, name)).exists():
        raise SystemExit("This part needs the bundles that the part `detection` builds.")
    return (
        f'[nodes.cam1.streams.{name}]\nurl = "{bench.input(VIDEO)}"\nloop = true\ndetect = "all"\nmodel = "{model}"\n'
    )


@contextlib.contextmanager
def topology(rest: str) -> Iterator[Path]:
    """With a broker. `rest` begins within the source's table."""
    with tempfile.TemporaryDirectory() as folder, LocalBroker() as broker:
        (file := Path(folder, "yard.toml")).write_text(
            f'brokers = "{broker.address}"\n[nodes.cam1]\nrole = "source"\n{rest}'
        )
        yield file


def measure(bench: Bench) -> None:
    streams = stream(bench, "student") + EVENTS + stream(bench, "whole")
    boards = "[nodes.nano2]\nthreads = 1\n[nodes.nano3]\nthreads = 1\n[policy]\nshare_inputs = true\n"
    with (
        topology(f'threads = 1\nresults_log = "log"\n{streams}{boards}[emulate]\nmodel_ms = 150') as file,
        running(*([*EDGENET, "agent", file, "--node", node] for node in ("cam1", "nano2", "nano3"))),
    ):
        time.sleep(SETTLE_S)
        before = len(results_in(log := file.with_name("log")))
        time.sleep(SHARING_S)
        results = results_in(log)[before:]
    by_stream = defaultdict(list)
    for result in results:
        by_stream[result["stream"]].append(result)
    rows = [
        (
            f"`{name}`",
            f"{sum(one['exit'] is not None for one in own) / SHARING_S:.1f}",
            f"{median(one['latency_ms'] for one in own):.0f}",
            f"{fmean(node != 'cam1' for one in own for node in one['path']):.0%}",
        )
        for name, own in sorted(by_stream.items())
    ]
    header = ("Stream", "Answers a second", "Median latency, ms", "Stages that ran on peers")
    bench.table("Three emulated boards", header, rows)
