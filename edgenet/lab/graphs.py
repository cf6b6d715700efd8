"""Runs every node of a cut graph as a process on this machine, with a broker if the graph names none."""

import contextlib
import logging
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence

import msgspec
from msgspec import Struct

from edgenet.dataflow.analysis import Checked
from edgenet.dataflow.files import read_graph
from edgenet.dataflow.network import NetworkGraph
from edgenet.dataflow.nodes import GraphNode, Output, Report
from edgenet.errors import EdgenetError, InputError
from edgenet.lab.child import Parent
from edgenet.lab.local import MAX_PROCESSES, STOP_S
from edgenet.topology.brokers import BrokerAddress
from edgenet.transport.broker import LocalBroker
from edgenet.transport.connection import require_reach

log = logging.getLogger("edgenet")


class Launch(Struct, frozen=True):
    graph: str
    settings: list[str]
    count: int | None


class News(Struct, frozen=True, kw_only=True, omit_defaults=True):
    output: Output | None = None
    ready: bool = False
    report: Report | None = None
    warning: str = ""
    error: str = ""


class LocalNetwork:
    def __init__(self, network: NetworkGraph, on_output: Callable[[Output], None]) -> None:
        if len(network.devices) + len(network.servers) > MAX_PROCESSES:
            raise InputError(f"One machine runs at most {MAX_PROCESSES} nodes.")
        self._network, self._on_output = network, on_output
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        # Bounded, so that a slow reader of the outputs holds the nodes back. None says that the process has ended.
        self._news: queue.Queue[tuple[str, News | None]] = queue.Queue(1000)
        self._ready: set[str] = set()
        self._ended: set[str] = set()
        self.reports: dict[str, Report] = {}
        self.failures: dict[str, str] = {}

    def run(self, launch: Launch, broker: str) -> None:
        """Until each device's sources have ended and the servers have worked that off. A failed node stops no other."""
        network = self._network
        with contextlib.ExitStack() as stack:
            if brokers := network.settings.brokers:
                require_reach(list(map(BrokerAddress.parse, brokers)), network.devices[0])
            else:
                local = stack.enter_context(LocalBroker(broker))
                log.info("Started %s on %s.", local.name, local.address)
                launch = Launch(launch.graph, [*launch.settings, f"network.brokers={local.address}"], launch.count)
            stack.callback(self._stop)
            with contextlib.suppress(KeyboardInterrupt):  # The first Ctrl-C ends it in good order, as below.
                self._launch(network.servers, Launch(launch.graph, launch.settings, None))
                self._listen(lambda: {*network.servers} <= self._ready | self._ended)
                if not self._ended.issuperset(network.servers):
                    self._launch(network.devices, launch)
                    self._listen(lambda: any(map(self._ended.issuperset, (network.devices, network.servers))))
            for nodes in (network.devices, network.servers):
                self._end([node for node in nodes if node in self._children])

    def _end(self, nodes: Sequence[str]) -> None:
        # Only once it is ready has a node read its first line, and can tell this one from that.
        self._listen(lambda: {*nodes} <= self._ready | self._ended)
        for node in nodes:
            _tell(self._children[node], b"end\n")
        self._listen(lambda: self._ended.issuperset(nodes))

    def _launch(self, nodes: Sequence[str], launch: Launch) -> None:
        for node in nodes:
            command = [sys.executable, "-m", "edgenet.lab.graphs", node]
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
            self._children[node] = child
            threading.Thread(target=self._read, args=(node, child), daemon=True).start()
            _tell(child, msgspec.json.encode(launch) + b"\n")

    def _read(self, node: str, child: "subprocess.Popen[bytes]") -> None:
        assert child.stdout is not None
        with child.stdout, contextlib.suppress(msgspec.DecodeError):  # A killed process may leave half a line.
            for line in child.stdout:
                self._news.put((node, msgspec.json.decode(line, type=News)))
        self._news.put((node, None))

    def _listen(self, is_enough: Callable[[], bool]) -> None:
        while not is_enough():
            node, news = self._news.get()
            if news is None:
                self._ended.add(node)
                if node not in self.reports and node not in self.failures:
                    self._fail(node, f"It ended unexpectedly, with status {self._children[node].wait()}.")
            elif news.output:
                self._on_output(news.output)
            elif news.report:
                self.reports[node] = news.report
            elif news.error:
                self._fail(node, news.error)
            elif news.warning:
                log.warning("%s", news.warning)
            else:
                self._ready.add(node)

    def _fail(self, node: str, text: str) -> None:
        self.failures[node] = text
        log.warning("%s: %s", node, text)

    def _stop(self) -> None:
        for child in self._children.values():
            with contextlib.suppress(BrokenPipeError):
                child.stdin.close()  # type: ignore[union-attr]
        for child in self._children.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(STOP_S)
            child.kill()
            child.wait()


def _tell(child: "subprocess.Popen[bytes]", line: bytes) -> None:
    with contextlib.suppress(BrokenPipeError):  # Its reader reports the end of the process.
        os.write(child.stdin.fileno(), line)  # type: ignore[union-attr]


def _be_a_node(node: str) -> None:
    """It ends in good order when told to, and soon after its standard input closes, however its parent ended."""
    parent = Parent(lambda text: News(warning=text))
    log.addHandler(parent)
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=Launch)
    try:
        graph = Checked(read_graph(launch.graph, launch.settings))
        runner = GraphNode(graph, node, launch.count, lambda output: parent.tell(News(output=output)))

        def listen() -> None:
            while os.read(0, 64):
                runner.stop()
            runner.stop()
            threading.Event().wait(STOP_S)
            os._exit(1)

        threading.Thread(target=listen, daemon=True).start()
        try:
            runner.run(lambda: parent.tell(News(ready=True)))
        finally:
            parent.tell(News(report=runner.report()))
    except EdgenetError as error:
        parent.tell(News(error=str(error)))


if __name__ == "__main__":
    _be_a_node(sys.argv[1])
