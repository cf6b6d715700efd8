"""docs/deploying.md between network namespaces, with a camera at twice the fleet's capacity. Needs root.

python benchmarks/live.py BUNDLE_TO_PUSH
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import EDGENET, running
from shaped import NODES, hosts

from edgenet.transport.brokers.local import find_mosquitto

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


def main(bundle: Path, folder: Path, inside: dict[str, list[str]], stack: contextlib.ExitStack) -> None:
    (file := folder / "yard.toml").write_text(TOPOLOGY)
    keys, log, film = folder / "keys", folder / "results.jsonl", [*inside["hub"], sys.executable, "-c", CAMERA]
    os.environ.update(GATE_LOGIN=LOGIN, XDG_STATE_HOME=str(folder))
    subprocess.run([*EDGENET, "broker", "init", file, "--out", keys], check=True, stdout=subprocess.DEVNULL)

    def operate(verb: str, *words: object) -> None:
        login = ["--credentials", keys / "identities" / "operator"]
        subprocess.run([*inside["hub"], *EDGENET, *verb.split(), file, *words, *login], check=True, stdout=sys.stderr)

    def results() -> list[dict]:
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    def phase(title: str, action: Callable[[], object]) -> None:
        before, started = len(results()), time.monotonic()
        action()
        time.sleep(PHASE_S)
        new = results()[before:]
        p50, most = np.percentile([one["latency_ms"] for one in new], [50, 100])
        statuses = ", ".join(f"{count} {word}" for word, count in Counter(one["status"] for one in new).items())
        rate, models = len(new) / (time.monotonic() - started), len({one["model"] for one in new})
        print(f"| {title} | {statuses} | {rate:.0f} | {p50:.0f} | {most:.0f} | {models} |", flush=True)

    def cut() -> None:
        camera.kill()
        time.sleep(3)
        stack.enter_context(running(film))

    agents = [[*inside[node], *EDGENET, "agent", file, "--node", node, "--credentials", keys] for node in NODES]
    camera, *_ = stack.enter_context(running(film, [*inside["hub"], find_mosquitto(), "-c", keys / "mosquitto.conf"]))
    source, *_ = stack.enter_context(running(*agents))
    time.sleep(8)
    operate("doctor")
    print("| Phase | Results | A second | Median latency, ms | Longest | Models |\n|---|---|---|---|---|---|")
    phase(f"{FPS} frames a second, exits off", lambda: None)
    phase("The camera is away for 3 s", cut)
    phase("`set` turns exits and adaptation on", lambda: operate("set", "threshold=0.9", "adapt=threshold"))
    for fps in (FPS, EASY_FPS):
        file.write_text(TOPOLOGY.replace("[nodes.nano2]", f"streams.gate.max_fps = {fps}\n[nodes.nano2]"))
        source.send_signal(signal.SIGHUP)
        time.sleep(3)
        phase(f"`model push`, at {fps} frames a second", lambda: operate("model push", bundle))
        phase("The pushed model, with no change under way", lambda: None)
        phase("`model push --rollback`", lambda: operate("model push", "--rollback"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, hosts(100) as spaces, contextlib.ExitStack() as started:
        main(Path(sys.argv[1]).resolve(), Path(name), spaces, started)
