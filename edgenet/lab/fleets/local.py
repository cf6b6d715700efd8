"""Runs a whole topology on this machine, with a process for each node. That process runs this module too."""

import contextlib
import dataclasses
import logging
import math
import threading
from collections.abc import Iterator

from msgspec import Struct, structs

from edgenet.agent.node import Node
from edgenet.bundle.manifest import Bundle, open_bundle
from edgenet.clock import now_ms
from edgenet.engine.runtimes import default_threads
from edgenet.engine.timings import recorded_timings
from edgenet.errors import EdgenetError, InputError, names
from edgenet.lab.feeds.player import Player
from edgenet.lab.feeds.schedule import Schedule
from edgenet.lab.fleets.child import Parent, be_a_node
from edgenet.lab.fleets.launcher import Launcher, News, brokers_for, require_room
from edgenet.lab.reports.recorder import Recorder
from edgenet.topology.fleet import Topology
from edgenet.topology.schema import TopologyFile
from edgenet.wire.experiments import Feed
from edgenet.wire.messages import State
from edgenet.wire.results import Result

MEET_MS = 15_000.0
READING_GAP_S = 0.1

log = logging.getLogger("edgenet")


class Launch(Struct, frozen=True):
    topology: TopologyFile
    title: str
    bundle: str
    feed: Feed
    cores: int


@contextlib.contextmanager
def with_broker(topology: Topology, choice: str) -> Iterator[Topology]:
    with brokers_for(topology.file.brokers, topology.nodes[0], choice) as brokers:
        yield dataclasses.replace(topology, file=structs.replace(topology.file, brokers=brokers))


def run_locally(bundle: Bundle, recorder: Recorder, broker: str = "auto") -> None:
    """Returns when every input has its result. Whatever ends it, no process stays."""
    nodes, sources, start_ms = recorder.topology.nodes, recorder.topology.sources, math.inf
    require_room(recorder.topology.title, nodes)
    if recorder.topology.emulated:  # Now, while the machine is quiet.
        recorded_timings(bundle)

    def on_news(node: str, news: News[Result, State]) -> None:
        if news.error and (node in sources or start_ms == math.inf):
            kind = InputError if news.exit_status == InputError.exit_status else EdgenetError
            raise kind(f"{node}: {news.error}")
        if news.report:
            recorder.add_state(node, news.report, (now_ms() - start_ms) / 1000)
        else:
            recorder.warn(news.warning or f"{node}: {news.error}")

    launcher = Launcher(__name__, News[Result, State], recorder.add_result, on_news)
    with with_broker(recorder.topology, broker) as topology, contextlib.closing(launcher):
        feed, cores = recorder.schedule.feed, default_threads(len(nodes))
        launcher.start(nodes, Launch(topology.file, topology.title, str(bundle.folder), feed, cores))
        launcher.wait_until(lambda: len(recorder.states) == len(nodes))
        give_up_ms = now_ms() + MEET_MS
        launcher.wait_until(lambda: len(launcher.ready) == len(nodes) or now_ms() > give_up_ms)
        if late := [node for node in nodes if node not in launcher.ready]:
            recorder.warn(f"Starting although {names(late)} could not reach every peer.")
        log.info("Running %s: %d inputs on %s.", topology.name, recorder.schedule.total, names(nodes))
        # The monotonic clock is the machine's, so every process reads this as the same moment.
        start_ms = now_ms() + 50
        launcher.tell(sources, start_ms)
        launcher.wait_until(lambda: launcher.done.issuperset(sources))


def _serve(name: str, launch: Launch, parent: Parent) -> None:
    bundle = open_bundle(launch.bundle)
    topology = Topology.for_model(launch.topology, launch.title, bundle.manifest)
    node, player = Node.stand_in(topology, bundle, name, launch.cores, launch.feed.seed), None
    if name in topology.sources:
        schedule = Schedule(launch.feed, bundle.manifest, topology.sources)
        player = Player(node, schedule, lambda result: parent.tell(News(output=result)))
    orphaned = threading.Event()
    parent.listen(lambda start_ms: player.start(float(start_ms)) if player else None, orphaned.set)
    node.start()
    try:
        while not orphaned.wait(READING_GAP_S):
            if failure := node.failure or (player and player.failure):
                raise failure
            done = player is not None and player.done.is_set()
            ready = node.loop.network.connected and not node.loop.missing_peers()
            parent.tell(News(report=node.loop.state(), ready=ready, done=done))
    finally:
        player.stop() if player else node.close()


if __name__ == "__main__":
    be_a_node(Launch, _serve)
