"""One 13 KB request to another process and a short reply: bare paho, edgenet with empty stages, and Ray Serve."""

import contextlib
import os
import queue
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from harness import EDGENET, Bench, on_ray, running, secured_broker
from paho.mqtt import client as mqtt

import edgenet
from edgenet.bundle.arrays import TensorSpec
from edgenet.bundle.manifest import EXAMPLE, Manifest, Stage, seal, write_manifest
from edgenet.fabric.transport.brokers.local import LocalBroker

TENSOR = np.zeros(13 * 256, np.float32)
IN_FLIGHT, CALLS, ROUNDS = 10, 1500, 5

# Sends one request, and has the function called when its reply is there.
Send = Callable[[Callable[[], None]], None]


def one_ms(send: Send) -> float:
    times, replies = [], queue.SimpleQueue[None]()
    for _ in range(CALLS):
        started = time.perf_counter()
        send(lambda: replies.put(None))
        replies.get()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def per_s(send: Send) -> float:
    places, started = threading.Semaphore(IN_FLIGHT), time.perf_counter()
    for number in range(CALLS + IN_FLIGHT):
        places.acquire()
        if number < CALLS:
            send(places.release)
    return CALLS / (time.perf_counter() - started)


def subscriber(port: int, topic: str, on_message: Callable[[mqtt.Client], object]) -> mqtt.Client:
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
    client.on_message = lambda *_: on_message(client)
    client.connect("127.0.0.1", port)
    client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client.subscribe(topic)
    return client


@contextlib.contextmanager
def paho_echo(port: int) -> Iterator[Send]:
    waiting, payload = queue.SimpleQueue[Callable[[], None]](), TENSOR.tobytes()
    client = subscriber(port, "reply", lambda _: waiting.get()())

    def send(done: Callable[[], None]) -> None:
        waiting.put(done)
        client.publish("request", payload)

    with running([sys.executable, __file__, port]) as (echo,):
        echo.stdout.readline()
        client.loop_start()
        yield send
        client.disconnect()


def empty_bundle(folder: Path) -> None:
    size = len(TENSOR)
    graphs = (
        f"(float[{size}] x) => (float[{size}] t) {{ t = Identity(x) }}",
        f"(float[{size}] t) => (int64 y) {{ y = Size(t) }}",
    )
    for index, graph in enumerate(graphs):
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {graph}')
        onnx.save(model, folder / f"stage{index}.onnx")
    np.savez(folder / EXAMPLE, x=TENSOR)
    stages = (Stage(file="stage0.onnx", passes=("t",)), Stage(file="stage1.onnx", passes=("y",)))
    spec = TensorSpec(name="x", dtype="float32", shape=(size,))
    write_manifest(seal(folder, Manifest(name="empty", inputs=(spec,), stages=stages, thresholds=(1.0,))))


@contextlib.contextmanager
def agents(broker: str) -> Iterator[tuple[Send, Send]]:
    """The whole of `Agent.submit`, with the second stage on a peer; and with both stages in this process."""

    def sender(agent: edgenet.Agent) -> Send:
        def send(done: Callable[[], None]) -> None:
            future = agent.submit(TENSOR, wait=False)
            future.add_done_callback(lambda _: (statuses.append(future.result().status), done()))

        return send

    statuses: list[str] = []
    # Each fleet here has the same names, and so needs a state folder of its own.
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, XDG_STATE_HOME=name + "/state"):
        empty_bundle(folder := Path(name))
        source = 'model = "."\n[nodes.cam1]\nrole = "source"\nthreads = 1\n'
        (folder / "alone.toml").write_text(source)
        (folder / "hop.toml").write_text(f'brokers = ["{broker}"]\n{source}stages = [0]\n[nodes.nano2]\nthreads = 1')
        with (
            running([*EDGENET, "agent", folder / "hop.toml", "--node", "nano2"]),
            edgenet.Agent(folder / "hop.toml") as agent,
            edgenet.Agent(folder / "alone.toml") as alone,
        ):
            agent.wait_for_peers(30)
            yield sender(agent), sender(alone)
    if set(statuses) != {"ok"}:
        raise SystemExit(f"Not every hop was answered: {set(statuses)}")


def ours() -> dict[str, list[float]]:
    with (
        LocalBroker() as local,
        paho_echo(local.address.port) as echo,
        agents(str(local.address)) as (hop, alone),
        secured_broker(["hop"], ["cam1", "nano2"]) as address,
        agents(str(address)) as (secured, _),
    ):
        sends = {"Bare paho echo": echo, "edgenet": hop, "edgenet, TLS": secured, "edgenet, with no hop": alone}
        rounds = [[(one_ms(send), per_s(send)) for send in sends.values()] for _ in range(ROUNDS)]
    return dict(zip(sends, np.median(rounds, axis=0).tolist(), strict=True))


def measure(bench: Bench) -> None:
    figures = ours() | {"Ray Serve handle call": on_ray("hops")}
    our_ms, our_rate = figures["edgenet"]
    header = ("", "One at a time, ms", "edgenet's time over this", "A second, ten in flight", "edgenet's over this")
    rows = [
        (name, f"{ms:.3f}", f"{our_ms / ms:.2f}", f"{n:,.0f}", f"{our_rate / n:.2f}")
        for name, (ms, n) in figures.items()
    ]
    bench.table("A hop of 13 KB", header, rows)
    echo_ms = figures["Bare paho echo"][0]
    bench.headline("A request to a peer and back", f"{our_ms:.2f} ms", "A bare paho echo", f"{echo_ms:.2f} ms")


if __name__ == "__main__":
    server = subscriber(int(sys.argv[1]), "request", lambda client: client.publish("reply", b"ok"))
    server.on_subscribe = lambda *_: print("ready", flush=True)
    server.loop_forever()
