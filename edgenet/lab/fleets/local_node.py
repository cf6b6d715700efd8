"""One node of a local fleet, as a process of its own.

It reads a `Launch` and later the start time from its standard input, and writes `News` whenever it has any.
"""

import logging
import os
import sys
import threading

import msgspec
from msgspec import Struct

from edgenet.agent.node import Node
from edgenet.bundle.manifest import open_bundle
from edgenet.errors import EdgenetError
from edgenet.lab.feeds.player import Player
from edgenet.lab.feeds.schedule import Schedule
from edgenet.lab.fleets.children import Parent
from edgenet.topology.fleet import Topology
from edgenet.topology.schema import TopologyFile
from edgenet.wire.experiments import Feed
from edgenet.wire.messages import State
from edgenet.wire.results import Result

READING_GAP_S = 0.1


class Launch(Struct, frozen=True, kw_only=True):
    topology: TopologyFile
    title: str
    bundle: str
    node: str
    feed: Feed
    threads: int


class News(Struct, frozen=True, kw_only=True, omit_defaults=True):
    result: Result | None = None
    state: State | None = None
    # With a state: whether it has found its broker and all its peers, and whether its feed has ended.
    ready: bool = False
    done: bool = False
    warning: str = ""
    error: str = ""
    exit_status: int = 1


def _serve(launch: Launch, parent: Parent) -> None:
    bundle = open_bundle(launch.bundle)
    topology = Topology.for_model(launch.topology, launch.title, bundle.manifest)
    node = Node.stand_in(topology, bundle, launch.node, launch.threads, launch.feed.seed)
    player = None
    if launch.node in topology.sources:
        schedule = Schedule(launch.feed, bundle.manifest.labels, topology.sources)
        player = Player(node, schedule, lambda result: parent.tell(News(result=result)))
    orphaned = threading.Event()

    def listen() -> None:
        while start_ms := os.read(0, 64):
            if player:
                player.start(float(start_ms))
        orphaned.set()

    threading.Thread(target=listen, daemon=True).start()
    node.start()
    try:
        while not orphaned.wait(READING_GAP_S):
            if failure := node.failure or (player and player.failure):
                raise failure
            ready = node.loop.network.connected and not node.loop.missing_peers()
            parent.tell(News(state=node.loop.state(), ready=ready, done=player is None or player.done.is_set()))
    finally:
        player.stop() if player else node.close()


def main() -> int:
    parent = Parent(lambda text: News(warning=text))
    logging.getLogger("edgenet").addHandler(parent)
    try:
        if line := sys.stdin.buffer.readline():
            _serve(msgspec.json.decode(line, type=Launch), parent)
    except EdgenetError as error:
        parent.tell(News(error=str(error), exit_status=error.exit_status))
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
