"""With no emulation: what a worker process costs against a thread, and what one agent makes of a second core.

The agents stay open and take turns in short bursts, so that a slow spell of the machine falls on all alike.
"""

import contextlib
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from camera import camera_for
from harness import Bench, spread

import edgenet
from edgenet.bundle.inputs import InputSet

BURST, ROUNDS = 100, 25
EXITS = {"exits off": {"policy.threshold": 1, "policy.adapt": "none"}, "default thresholds": {"policy.adapt": "none"}}


@contextlib.contextmanager
def agent_on(cores: str, bench: Bench, pictures: object, settings: dict[str, object]) -> Iterator[Callable[[], float]]:
    """The function has the agent answer a burst, and gives its pictures a second."""
    words = [sys.executable, __file__, str(pictures), json.dumps({"model": bench.bundle} | settings)]
    pipe = subprocess.PIPE
    with subprocess.Popen(["taskset", "-c", cores, *words], stdin=pipe, stdout=pipe, bufsize=0) as process:

        def burst() -> float:
            process.stdin.write(b"\n")
            return float(process.stdout.readline())

        burst()
        yield burst


def rates(bench: Bench, pictures: object, *setups: tuple[str, dict[str, object]]) -> list[list[float]]:
    """For each round, the rate of an agent with each set of cores and settings."""
    with contextlib.ExitStack() as stack:
        agents = [stack.enter_context(agent_on(cores, bench, pictures, settings)) for cores, settings in setups]
        return [[burst() for burst in agents] for _ in range(ROUNDS)]


def measure(bench: Bench) -> None:
    rows = []
    for name, exits in EXITS.items():
        kinds = [("0", exits | {"nodes.cam1.worker_type": kind}) for kind in ("thread", "process")]
        rows.append((name, spread([thread / process for thread, process in rates(bench, bench.pictures, *kinds)])))
    bench.table("Workers", ("On one core, with", "A worker process's time over a thread's"), rows)
    fixed = EXITS["default thresholds"]
    setups = ("0", fixed), ("0,1", fixed), ("0,1", fixed | {"nodes.cam1.workers": 1})
    rounds = [
        {"On one core, a second": one, "Two cores over one": two / one, "The same, with `workers = 1`": wide / one}
        for one, two, wide in rates(bench, camera_for(bench).large, *setups)
    ]
    bench.medians("1080p JPEGs", rounds)


def answer_bursts(folder: str, settings: str) -> None:
    inputs = InputSet(Path(folder))
    pictures = itertools.cycle([inputs.read(name) for name in inputs.names[:: len(inputs.names) // 500 or 1]])
    with edgenet.Agent("single", settings=json.loads(settings)) as agent:
        for _ in sys.stdin:
            started = time.perf_counter()
            futures = [agent.submit(picture) for picture in itertools.islice(pictures, BURST)]
            answered = sum(future.result().status == "ok" for future in futures)
            print(answered / (time.perf_counter() - started), flush=True)


if __name__ == "__main__":
    answer_bursts(*sys.argv[1:])
