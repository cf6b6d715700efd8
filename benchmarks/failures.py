"""Faults in the middle of a trace, on real processes and Mosquitto.

Three emulated boards have exits off, and a load of 70% of what the survivors can do. The partition needs root.
"""

import itertools
import json
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from harness import EDGENET, EXITS_OFF, Bench, Row, as_options, need_root, results_in, running
from shaped import NODES, hosts

from edgenet.fabric.transport.brokers.local import LocalBroker

MODEL_MS, SECONDS, FAULT_AT_S, GRACE_S = 40, 20, 3, 2
Fault = Callable[[Sequence["subprocess.Popen[bytes]"]], object]


def play(title: str, brokers: list[str], survivors: int, fault: Fault, inside: dict[str, list[str]]) -> Row:
    rate = 0.7 * survivors * 1000 / MODEL_MS
    count = int(rate * SECONDS)
    options = as_options([f"brokers={json.dumps(brokers)}", f"emulate.model_ms={MODEL_MS}", *EXITS_OFF])
    source, *peers = ([*inside.get(node, []), *EDGENET, "agent", "mesh3", "--node", node, *options] for node in NODES)
    with tempfile.TemporaryDirectory() as out:
        feed, path = ["--rate", rate, "--count", count, "--out", out, "--exit-when-done"], Path(out, "results.jsonl")
        with running([*source, *feed], *peers) as agents:
            while not results_in(path):
                time.sleep(0.002)
            first = results_in(path)[0]
            start_s = time.monotonic() - first["arrival_s"] - first["latency_ms"] / 1000
            time.sleep(FAULT_AT_S)
            fault(agents)
            from_s = time.monotonic() - start_s + GRACE_S
            agents[0].wait()
            for agent in agents:
                agent.kill()
        results = results_in(path)
    later = [result["status"] == "ok" for result in results if result["arrival_s"] > from_s]
    once = "yes" if len({result["id"] for result in results}) == len(results) == count else "NO"
    others = sum(result["status"] != "ok" for result in results)
    return title, once, f"{others} of {count:,}", f"{sum(later) / len(later):.1%}"


def restart(broker: LocalBroker) -> None:
    broker.__exit__()
    time.sleep(2)
    broker.__enter__()


def cases() -> Iterator[Row]:
    with LocalBroker("mosquitto") as one, LocalBroker("mosquitto") as two:
        first, second = str(one.address), str(two.address)
        for number, place in itertools.product((signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM), (1, 2)):
            title = f"{number.name} to `{NODES[place]}`"
            yield play(title, [first], 2, lambda agents, at=place, how=number: agents[at].send_signal(how), {})
        yield play("The only broker is away for 2 s", [first], 3, lambda _: restart(one), {})
        yield play("The first of two brokers is killed", [first, second], 3, lambda _: one.__exit__(), {})
    listen = ["broker", "run", "--host", "10.9.0.1", "--port", 1883, "--allow-anonymous"]
    with hosts(1000) as inside, running([*inside["hub"], *EDGENET, *listen]):
        cut, title = [*inside["hub"], "ip", "link", "set", NODES[1], "down"], f"The link of `{NODES[1]}` is cut"
        yield play(title, ["mqtt://10.9.0.1:1883"], 2, lambda _: subprocess.run(cut, check=True), inside)


def measure(bench: Bench) -> None:
    need_root()
    bench.table("Faults", ("Fault", "One result for each input", "Not `ok`", f"`ok`, from {GRACE_S} s after"), cases())
