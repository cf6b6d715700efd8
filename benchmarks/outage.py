"""Durable results: what they cost, and what a lasting subscriber gets through a long outage with a kill in it."""

import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from harness import EDGENET, HERE, Bench, as_options, results_in, running, spread
from scaling import EXITS, rates

from edgenet.fabric.transport.brokers.local import LocalBroker, free_port

sys.path.append(str(HERE.parent / "tests"))
from programs import LastingBroker, Programs, lasting_subscriber

OUTAGE_S, RATE = 60, 50


def cost(bench: Bench) -> None:
    rows = []
    with LocalBroker() as local:
        for title, broker in (("up", local.address), ("away", f"127.0.0.1:{free_port()}")):
            common = EXITS["default thresholds"] | {"brokers": str(broker)}
            setups = [("0", common | {"name": f"{title}{on}", "outputs.durable": on}) for on in (False, True)]
            rows.append((title, spread([plain / durable for plain, durable in rates(bench, bench.pictures, *setups)])))
    bench.table("Durable results on one core", ("The broker is", "A picture's time with `durable`, over without"), rows)


def outage(bench: Bench, programs: Programs) -> None:
    broker, log, topic = LastingBroker(programs), programs.folder / "results.jsonl", "edgenet/v1/single/cam1/results"
    settings = [f"model={bench.bundle}", f"brokers={broker.address}"]
    agent = [*EDGENET, "agent", "single", "--node", "cam1", *as_options([*settings, f"nodes.cam1.results_log={log}"])]
    feed = ["--inputs", bench.pictures, "--rate", RATE]
    with lasting_subscriber(broker.address, topic) as got:
        with running([*agent, *feed]) as (first,):
            time.sleep(15)
            broker.process.kill()
            time.sleep(OUTAGE_S / 2)
            first.kill()
        with running([*agent, *feed]):
            time.sleep(OUTAGE_S / 2)
            broker.start()
            given = [one["id"] for one in results_in(log)]
            give_up = time.monotonic() + 180  # The subscriber's own waits between attempts grow to a minute.
            while given[-1] not in {one["id"] for one in got} and time.monotonic() < give_up:
                time.sleep(1)
    ids, wanted = [one["id"] for one in got], set(given)
    firsts = [id for id in dict.fromkeys(ids) if id in wanted]
    row = (len(given), len(given) - len(firsts), len(ids) - len(set(ids)), "yes" if firsts == given else "NO")
    bench.table(f"An outage of {OUTAGE_S} s, with a kill", ("Results given", "Missing", "Doubled", "In order"), [row])


def measure(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, XDG_STATE_HOME=name):
        cost(bench)
        with Programs(Path(name)) as programs:
            outage(bench, programs)
