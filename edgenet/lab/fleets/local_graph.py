"""Runs every node of a cut graph as a process on this machine, with a broker if the graph names none."""

import contextlib
import logging
import os
import queue
import sys
import threading
from collections.abc import Callable, Sequence

import msgspec
from msgspec import Struct

from edgenet.dataflow.analysis import Checked
from edgenet.dataflow.files import read_graph
from edgenet.dataflow.network import NetworkGraph
from edgenet.dataflow.nodes import GraphNode, Output, Report
from edgenet.errors import EdgenetError
from edgenet.lab.fleets.children import STOP_S, Children, Parent, require_room
from edgenet.topology.brokers import BrokerAddress
from edgenet.transport.brokers.local import LocalBroker
from edgenet.transport.client.connection import require_reach

log = logging.getLogger("edgenet")


class GraphLaunch(Struct, frozen=True):
    graph: str
    settings: list[str]
    count: int | None


class GraphNews(Struct, frozen=True, kw_only=True, omit_defaults=True):
    output: Output | None = None
    ready: bool = False
    report: Report | None = None
    warning: str = ""
    error: str = ""


class LocalGraph:
    def __init__(self, network: NetworkGraph, on_output: Callable[[Output], None]) -> None:
        self._network, self._on_output = network, on_output
        self._children = Children("edgenet.lab.fleets.local_graph", GraphNews, lambda *pair: self._news.put(pair))
        # Bounded, so that a slow reader of the outputs holds the nodes back. None says that the process has ended.
        self._news: queue.Queue[tuple[str, GraphNews | None]] = queue.Queue(1000)
        self._ready: set[str] = set()
        self._ended: set[str] = set()
        self.reports: dict[str, Report] = {}
        self.failures: dict[str, str] = {}

    def run(self, launch: GraphLaunch, broker: str) -> None:
        """Until each device's sources have ended and the servers have worked that off. A failed node stops no other."""
        network = self._network
        require_room(launch.graph, [*network.devices, *network.servers])
        with contextlib.ExitStack() as stack:
            if brokers := network.settings.brokers:
                require_reach(list(map(BrokerAddress.parse, brokers)), network.devices[0])
            else:
                local = stack.enter_context(LocalBroker(broker))
                log.info("Started %s on %s.", local.name, local.address)
                launch = GraphLaunch(launch.graph, [*launch.settings, f"network.brokers={local.address}"], launch.count)
            stack.callback(self._children.stop)
            with contextlib.suppress(KeyboardInterrupt):  # The first Ctrl-C ends it in good order, as below.
                self._launch(network.servers, GraphLaunch(launch.graph, launch.settings, None))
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
            self._children.tell(node, "end")
        self._listen(lambda: self._ended.issuperset(nodes))

    def _launch(self, nodes: Sequence[str], launch: GraphLaunch) -> None:
        for node in nodes:
            self._children.start(node)
            self._children.tell(node, launch)

    def _listen(self, is_enough: Callable[[], bool]) -> None:
        while not is_enough():
            node, news = self._news.get()
            if news is None:
                self._ended.add(node)
                if node not in self.reports and node not in self.failures:
                    self._fail(node, f"It {self._children.ending(node)}")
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


def _be_a_node(node: str) -> None:
    """It ends in good order when told to, and soon after its standard input closes, however its parent ended."""
    parent = Parent(lambda text: GraphNews(warning=text))
    log.addHandler(parent)
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=GraphLaunch)
    try:
        graph = Checked(read_graph(launch.graph, launch.settings))
        runner = GraphNode(graph, node, launch.count, lambda output: parent.tell(GraphNews(output=output)))

        def listen() -> None:
            while os.read(0, 64):
                runner.stop()
            runner.stop()
            threading.Event().wait(STOP_S)
            os._exit(1)

        threading.Thread(target=listen, daemon=True).start()
        try:
            runner.run(lambda: parent.tell(GraphNews(ready=True)))
        finally:
            parent.tell(GraphNews(report=runner.report()))
    except EdgenetError as error:
        parent.tell(GraphNews(error=str(error)))


if __name__ == "__main__":
    _be_a_node(sys.argv[1])
