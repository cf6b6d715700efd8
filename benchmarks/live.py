"""docs/deploying.md between network namespaces, with a camera at twice the fleet's capacity. Needs root."""

import contextlib
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from harness import EDGENET, Bench, Row, output_of, results_in, running
from shaped import NODES, hosts

from edgenet.fabric.transport.brokers.local import find_mosquitto

MODEL_MS, PHASE_S, LOGIN = 100, 8, "viewer:secret"
FPS = 2 * len(NODES) * 1000 // MODEL_MS
# What the fleet can keep up with on the reference bundle, whose exits save less than the demo's.
EASY_FPS = 40
TOPOLOGY = f"""
brokers = ["mqtts://10.9.0.1:8883"]
policy = {{ threshold = 1, adapt = "none", share_inputs = true }}
emulate.model_ms = {MODEL_MS}
[nodes.cam1]
role = "source"
threads = 1
results_log = "results.jsonl"
streams.gate.url = "rtsp://${{GATE_LOGIN}}@10.9.0.1:8554/main"
[nodes.nano2]
threads = 1
[nodes.nano3]
threads = 1
"""
CAMERA = f"""
import sys, time
sys.path.append({str(Path(__file__).parent.parent / "tests")!r})
from cameras import Camera
Camera({FPS}, "red", {LOGIN!r}, ("10.9.0.1", 8554))
time.sleep(600)
"""


def phases(bundle: str, folder: Path, inside: dict[str, list[str]], stack: contextlib.ExitStack) -> Iterator[Row]:
    (file := folder / "yard.toml").write_text(TOPOLOGY)
    keys, log, film = folder / "keys", folder / "results.jsonl", [*inside["hub"], sys.executable, "-c", CAMERA]
    os.environ.update(GATE_LOGIN=LOGIN, XDG_STATE_HOME=str(folder))
    output_of("broker", "init", file, "--out", keys)

    def operate(verb: str, *words: object) -> None:
        login = ["--credentials", keys / "identities" / "operator"]
        output_of(*verb.split(), file, *words, *login, before=inside["hub"])

    def phase(title: str, action: Callable[[], object]) -> Row:
        before, started = len(results_in(log)), time.monotonic()
        action()
        time.sleep(PHASE_S)
        new = results_in(log)[before:]
        p50, most = np.percentile([one["latency_ms"] for one in new], [50, 100])
        statuses = ", ".join(f"{count} `{word}`" for word, count in Counter(one["status"] for one in new).items())
        return title, statuses, f"{len(new) / (time.monotonic() - started):.0f}", f"{p50:.0f}", f"{most:.0f}"

    def cut() -> None:
        camera.kill()
        time.sleep(3)
        stack.enter_context(running(film))

    agents = [[*inside[node], *EDGENET, "agent", file, "--node", node, "--credentials", keys] for node in NODES]
    camera, *_ = stack.enter_context(running(film, [*inside["hub"], find_mosquitto(), "-c", keys / "mosquitto.conf"]))
    source, *_ = stack.enter_context(running(*agents))
    time.sleep(8)
    operate("doctor")
    yield phase(f"{FPS} frames a second, exits off", lambda: None)
    yield phase("The camera is away for 3 s", cut)
    yield phase("`set` turns exits and adaptation on", lambda: operate("set", "threshold=0.9", "adapt=threshold"))
    for fps in (FPS, EASY_FPS):
        file.write_text(TOPOLOGY.replace("[nodes.nano2]", f"streams.gate.max_fps = {fps}\n[nodes.nano2]"))
        source.send_signal(signal.SIGHUP)
        time.sleep(3)
        yield phase(f"`model push`, at {fps} frames a second", lambda: operate("model push", bundle))
        yield phase("The pushed model, with no change under way", lambda: None)
        yield phase("`model push --rollback`", lambda: operate("model push", "--rollback"))


def measure(bench: Bench) -> None:
    header = ("Phase", "Results", "A second", "Median latency, ms", "Longest")
    with tempfile.TemporaryDirectory() as name, hosts(100) as inside, contextlib.ExitStack() as stack:
        bench.table("A live stream", header, phases(bench.bundle, Path(name), inside, stack))
