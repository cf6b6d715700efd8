"""Faults in the middle of a trace, on real processes and Mosquitto: python benchmarks/failures.py

Three emulated boards have exits off, and a load of 70% of what the survivors can do. The partition needs root.
"""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from harness import EDGENET, EXITS_OFF, as_options, running
from shaped import NODES, hosts

from edgenet.transport.brokers.local import LocalBroker

MODEL_MS, SECONDS, FAULT_AT_S, GRACE_S = 40, 20, 3, 2
Fault = Callable[[Sequence["subprocess.Popen[bytes]"]], object]


def play(title: str, brokers: list[str], survivors: int, fault: Fault, inside: dict[str, list[str]]) -> None:
    rate = 0.7 * survivors * 1000 / MODEL_MS
    count = int(rate * SECONDS)
    options = as_options([f"brokers={json.dumps(brokers)}", f"emulate.model_ms={MODEL_MS}", *EXITS_OFF])
    source, *peers = ([*inside.get(node, []), *EDGENET, "agent", "mesh3", "--node", node, *options] for node in NODES)
    with tempfile.TemporaryDirectory() as out:
        feed, path = ["--rate", rate, "--count", count, "--out", out, "--exit-when-done"], Path(out, "results.jsonl")
        with running([*source, *feed], *peers) as agents:
            while not (path.exists() and "\n" in path.read_text()):
                time.sleep(0.002)
            first = json.loads(path.read_text().splitlines()[0])
            start_s = time.monotonic() - first["arrival_s"] - first["latency_ms"] / 1000
            time.sleep(FAULT_AT_S)
            fault(agents)
            from_s = time.monotonic() - start_s + GRACE_S
            agents[0].wait()
            for agent in agents:
                agent.kill()
        results = [json.loads(line) for line in path.read_text().splitlines()]
    later = [result["status"] == "ok" for result in results if result["arrival_s"] > from_s]
    once = "yes" if len({result["id"] for result in results}) == len(results) == count else "NO"
    others = sum(result["status"] != "ok" for result in results)
    print(f"| {title} | {rate:.0f} | {once} | {sum(later) / len(later):.1%} of {len(later)} | {others} |", flush=True)


def restart(broker: LocalBroker) -> None:
    broker.__exit__()
    time.sleep(2)
    broker.__enter__()


def main() -> None:
    print(f"| Fault | Inputs/s | One outcome each | `ok`, from {GRACE_S} s after | Not `ok` in all |")
    print("|---|---|---|---|---|")
    with LocalBroker("mosquitto") as one, LocalBroker("mosquitto") as two:
        first, second = str(one.address), str(two.address)
        for number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM):
            for place in (1, 2):
                title = f"{number.name} to {NODES[place]}"
                play(title, [first], 2, lambda agents, at=place, how=number: agents[at].send_signal(how), {})
        play("The only broker restarted", [first], 3, lambda _: restart(one), {})
        play("The first of two brokers killed", [first, second], 3, lambda _: one.__exit__(), {})
    if os.geteuid() == 0:
        with contextlib.ExitStack() as stack:
            inside = stack.enter_context(hosts(1000))
            listen = ["broker", "run", "--host", "10.9.0.1", "--port", 1883, "--allow-anonymous"]
            stack.enter_context(running([*inside["hub"], *EDGENET, *listen]))
            cut = [*inside["hub"], "ip", "link", "set", NODES[1], "down"]
            title = f"{NODES[1]}'s namespace cut off"
            play(title, ["mqtt://10.9.0.1:1883"], 2, lambda _: subprocess.run(cut, check=True), inside)


if __name__ == "__main__":
    main()
