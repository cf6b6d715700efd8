"""A mesh of three between network namespaces whose links `tc tbf` shapes, against the emulated links. Needs root."""

import contextlib
import os
import subprocess
from collections.abc import Iterator

from harness import EDGENET, MODEL_MS, Bench, as_options, json_of, need_root, points, running

NODES = ("cam1", "nano2", "nano3")
RATE, COUNT = 25, 500


@contextlib.contextmanager
def hosts(mbit: float) -> Iterator[dict[str, list[str]]]:
    """For the broker and each node, the words that run a command there. Each node has a link of its own to 10.9.0.1."""
    need_root()
    spaces = {name: f"edgenet{os.getpid()}{name}" for name in ("hub", *NODES)}
    inside = {name: ["ip", "netns", "exec", space] for name, space in spaces.items()}

    def do(host: str, command: str) -> None:
        subprocess.run([*inside[host], *command.split()], check=True)

    with contextlib.ExitStack() as stack:
        for host, space in spaces.items():
            subprocess.run(["ip", "netns", "add", space], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", space], check=False)
            do(host, "ip link set lo up")
        do("hub", "ip address add 10.9.0.1/32 dev lo")
        for number, node in enumerate(NODES, start=1):
            do("hub", f"ip link add {node} type veth peer name hub netns {spaces[node]}")
            for host, device, last in (("hub", node, 1), (node, "hub", 2)):
                do(host, f"ip address add 10.9.{number}.{last}/24 dev {device}")
                do(host, f"ip link set {device} up")
                do(host, f"tc qdisc add dev {device} root tbf rate {mbit}mbit burst 4kb latency 400ms")
            do(node, f"ip route add default via 10.9.{number}.1")
        yield inside


def shaped(bench: Bench, settings: list[str], mbit: float) -> dict[str, float]:
    options = as_options([f"model={bench.bundle}", "brokers=mqtt://10.9.0.1:1883", *settings])
    with hosts(mbit) as inside:
        broker = [*inside["hub"], *EDGENET, "broker", "run", "--host", "10.9.0.1", "--port", 1883, "--allow-anonymous"]
        source, *peers = (["agent", "mesh3", "--node", node, *options] for node in NODES)
        feed = ["--inputs", bench.pictures, "--rate", RATE, "--count", COUNT, "--exit-when-done"]
        with running(broker, *([*inside[node], *EDGENET, *peer] for node, peer in zip(NODES[1:], peers, strict=True))):
            return json_of(*source, *feed, before=inside[NODES[0]])


def measure(bench: Bench) -> None:
    rows = []
    # With uint8 tokens, the link decides how much the peers can help.
    for mbit, codec in ((50, "auto"), (50, "uint8"), (10, "uint8")):
        settings = [f"emulate.model_ms={MODEL_MS}", f"policy.codec={codec}"]
        real = shaped(bench, settings, mbit)
        run = bench.run("mesh3", [*settings, f"emulate.link_mbit={mbit}"], real=True, rate=RATE, count=COUNT)
        away = (sum(stages.get(node, 0) for node in NODES[1:]) for stages in (real["stages_run"], run.stages_run))
        rows.append((mbit, f"`{codec}`", points(real["on_time_accuracy"]), points(run.on_time_accuracy), *away))
    header = ("Mbit/s", "Codec", "On time, `tc tbf`", "Emulated link", "Stages on peers, `tc tbf`", "Emulated link")
    bench.table(f"Three emulated boards at {RATE} inputs/s, not shared", header, rows)
