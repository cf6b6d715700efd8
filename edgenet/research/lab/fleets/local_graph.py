"""Runs a cut graph on this machine, with a process for each node. Each process runs this module as its main."""

import contextlib
import logging
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from edgenet.research.dataflow.analysis import Checked
from edgenet.research.dataflow.files import read_graph
from edgenet.research.dataflow.network import NetworkGraph
from edgenet.research.dataflow.nodes import GraphNode, Output, Report
from edgenet.research.lab.fleets.child import Parent, be_a_node
from edgenet.research.lab.fleets.launcher import Launcher, News, brokers_for, require_room

log = logging.getLogger("edgenet")


class GraphLaunch(Struct, frozen=True):
    graph: str
    settings: list[str]
    count: int | None


class LocalGraph:
    def __init__(self, network: NetworkGraph, on_output: Callable[[Output], None]) -> None:
        self._network = network
        self._launcher = Launcher(__name__, News[Output, Report], on_output, self._on_news)
        self.reports: dict[str, Report] = {}
        self.failures: dict[str, str] = {}

    def run(self, launch: GraphLaunch, broker: str) -> None:
        """Runs until the devices' sources end and the servers finish their tokens. A failed node stops no other."""
        launcher, named = self._launcher, self._network.settings.brokers
        devices, *others = tiers = list(self._network.tiers.values())
        require_room(launch.graph, self._network.nodes)
        with brokers_for(named, devices[0], broker) as brokers, contextlib.closing(launcher):
            if not named:
                launch = replace(launch, settings=[*launch.settings, f"network.brokers={brokers[0]}"])
            with contextlib.suppress(KeyboardInterrupt):  # The first Ctrl-C leads to the clean shutdown below.
                if all(self._start(nodes, replace(launch, count=None)) for nodes in reversed(others)):
                    launcher.start(devices, launch)
                    launcher.wait_until(lambda: any(map(launcher.ended.issuperset, tiers)))
            for nodes in tiers:
                self._end({node for node in nodes if node in launcher})

    def _start(self, nodes: Sequence[str], launch: GraphLaunch) -> bool:
        """Starts the nodes and waits until they are ready. Returns False if all of them have ended."""
        launcher = self._launcher
        launcher.start(nodes, launch)
        launcher.wait_until(lambda: {*nodes} <= launcher.ready | launcher.ended)
        return not launcher.ended.issuperset(nodes)

    def _end(self, nodes: set[str]) -> None:
        """Stops the nodes. A node can only be stopped cleanly once it has started, so this waits for that first."""
        launcher = self._launcher
        launcher.wait_until(lambda: nodes <= launcher.ready | launcher.ended)
        launcher.tell(nodes, "end")
        launcher.wait_until(lambda: nodes <= launcher.ended)

    def _on_news(self, node: str, news: News[Output, Report]) -> None:
        if news.report:
            self.reports[node] = news.report
        elif news.error:
            self.failures[node] = news.error
            log.warning("%s: %s", node, news.error)
        elif news.warning:
            log.warning("%s", news.warning)


def _serve(name: str, launch: GraphLaunch, parent: Parent) -> None:
    graph = Checked(read_graph(launch.graph, launch.settings))
    node = GraphNode(graph, name, launch.count, lambda output: parent.tell(News(output=output)))
    parent.listen(lambda _: node.stop(), node.stop)
    try:
        node.run(lambda: parent.tell(News(ready=True)))
    finally:
        parent.tell(News(report=node.report(), done=True))


if __name__ == "__main__":
    be_a_node(GraphLaunch, _serve)
