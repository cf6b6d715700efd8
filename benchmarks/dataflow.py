"""What the dataflow runtime costs and gains: ResNet-50 as actors, the adaptive CNN, the analyzer, and a server."""

import multiprocessing
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch
import torchvision
from harness import Bench, spread

from edgenet.build.backbones.export import export
from edgenet.dataflow import Graph, analyse, load_graph, run
from edgenet.fabric.transport.brokers.local import LocalBroker
from edgenet.fabric.wire.values import Numbered
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.sessions import Session
from edgenet.research.dataflow.analysis import Checked
from edgenet.research.dataflow.interface import Interface
from edgenet.research.dataflow.nodes import GraphNode, edge_names

EXAMPLES = Path(__file__).parent.parent / "examples" / "dataflow"
IMAGES, ROUNDS = 40, 5


def steady_ms(graph: Graph, count: int) -> float:
    """The time for one iteration, without loading and without the first few. FIFOs must hold far fewer than `count`."""
    times: list[float] = []
    run(graph, count=count + 4, on_output=lambda _: times.append(time.perf_counter()))
    return 1000 * (times[-1] - times[3]) / count


def in_turn(bench: Bench, title: str, contenders: dict[str, Callable[[], float]]) -> None:
    """Each is given as a ratio to the first, round by round, so that a slow minute hits all alike."""
    rounds = [[measure() for measure in contenders.values()] for _ in range(ROUNDS)]
    rows = [
        (name, f"{statistics.median(row[at] for row in rounds):.1f}", spread([row[at] / row[0] for row in rounds]))
        for at, name in enumerate(contenders)
    ]
    bench.table(title, (title, "ms", "Over the first row's time"), rows)


def resnet(bench: Bench, path: Path) -> None:
    onnx.save(export(torchvision.models.resnet50(), {"image": torch.zeros(2, 3, 224, 224)}, ["scores"]), path)
    image = np.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype(np.float32)
    session = Session(path, Processor(["cpu"], threads=1))

    def bare() -> float:
        started = time.perf_counter()
        for _ in range(IMAGES):
            session.run({"image": image})
        return 1000 * (time.perf_counter() - started) / IMAGES

    def as_actors(thread: str | None, **how: object) -> Callable[[], float]:
        """From the first picture to the last label: a long chain does much of its work before the first is out."""
        graph, times = Graph(), []
        graph.actor("camera", lambda: (times.append(time.perf_counter()), image)[1])
        graph.onnx("net", path, **how)
        graph.actor("label", lambda scores: int(scores.argmax()))
        graph.edge("camera.image", "net.image")
        graph.edge("net.scores", "label.scores")
        graph.map("net", threads=1, providers=["cpu"], group=thread)

        def measure() -> float:
            times.clear()
            run(graph, count=IMAGES, on_output=lambda _: times.append(time.perf_counter()))
            return 1000 * (times[-1] - times[0]) / IMAGES

        return measure

    merged = as_actors("one", parts="operators", merge=[(0, 121)])
    contenders = {
        "A bare ONNX Runtime loop": bare,
        "Its 122 operators, merged into one actor": merged,
        "Two parts on two cores": as_actors(None, parts=2),
        "An actor for each operator, on one thread": as_actors("one", parts="operators"),
    }
    in_turn(bench, "ResNet-50 at 224 px", contenders)


def adaptive_cnn(bench: Bench) -> None:
    def at(moving: float) -> Callable[[], float]:
        settings: dict[str, object] = {"actors.camera.args.moving": moving, "actors.camera.args.batches": 204}
        settings |= {f"mapping.layers{number}.threads": 1 for number in range(4)}
        graph = load_graph(EXAMPLES / "adaptive_cnn.toml", settings=settings)
        return lambda: steady_ms(graph, 200)

    contenders = {f"{100 * moving:g}% of the frames move": at(moving) for moving in (1, 0.5, 0.25, 0.125, 0)}
    in_turn(bench, "The adaptive CNN, for a batch of 24", contenders)


def analysis(bench: Bench) -> None:
    graph, previous = Graph(), "source.out"
    graph.actor("source", print)
    for number in range(125):
        q, x, a, y = (f"{role}{number}" for role in "qxay")
        for name in (q, x, a, y):
            graph.actor(name, print)
        for source, sink in ((previous, q), (f"{q}.out", x), (f"{x}.out", a), (f"{a}.out", y)):
            graph.edge(source, f"{sink}.in")
        graph.control(f"{q}.run", [f"{x}.out", f"{a}.in", f"{a}.out", f"{y}.in"])
        previous = f"{y}.out"
    started = time.perf_counter()
    found = analyse(graph)
    row = ("501 actors in 125 switches", f"{time.perf_counter() - started:.3f}", len(found.findings))
    bench.table("The analyzer", ("The analyzer, on", "Seconds", "Findings"), [row])


def star(devices: int, broker: str) -> Checked:
    graph = Graph(f"star{devices}")
    graph.actor("sense", print)
    graph.actor("count", lambda token: True)
    graph.edge("sense.token", "count.token")
    graph.distribute(devices=devices, brokers=broker)
    return Checked(graph)


def be_devices(devices: int, broker: str, rounds: int) -> None:
    """Each sends 1 KB in every round, on connections of its own."""
    checked = star(devices, broker)
    network, names = checked.network, edge_names(checked)
    interfaces = [Interface(f"star{devices}", network, name, names) for name in network.devices]
    for one in interfaces:
        one.start()
    for one in interfaces:
        one.wait_for_peers(30)
    ports = [one.outputs[network.cuts[0]] for one in interfaces]
    for index in range(rounds):
        for one in ports:
            one.write(Numbered(index, np.zeros(256, np.float32)))
        time.sleep(0.05)
    for one in ports:
        one.flush(30)


def server_us(devices: int, broker: str, rounds: int = 100) -> float:
    """All the CPU time of a server whose actor does nothing: MQTT, credit, decoding and scheduling."""
    used: list[float] = []
    server = GraphNode(star(devices, broker), "server1", None, lambda _: used.append(time.process_time()))
    thread = threading.Thread(target=server.run)
    thread.start()
    senders = multiprocessing.get_context("spawn").Process(target=be_devices, args=(devices, broker, rounds))
    senders.start()
    senders.join()
    server.stop()
    thread.join()
    return 1e6 * (used[-1] - used[0]) / len(used)


def measure(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as folder:
        resnet(bench, Path(folder, "resnet50.onnx"))
    adaptive_cnn(bench)
    analysis(bench)
    with LocalBroker("mosquitto") as local:
        rows = [(count, f"{server_us(count, str(local.address)):.0f}") for count in (16, 32, 64, 128)]
    bench.table("A server", ("Devices on one server", "Its CPU time for a token of 1 KB, µs"), rows)
