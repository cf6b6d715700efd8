"""One device's agent in the foreground, with or without a feed of its own."""

import contextlib
import logging
import os
import time

from edgenet.agent.node import Node
from edgenet.clock import now_ms
from edgenet.errors import InputError, names
from edgenet.fabric.wire.experiments import OwnFeed
from edgenet.research.lab.feeds.player import Player
from edgenet.research.lab.feeds.schedule import schedule_at
from edgenet.research.lab.reports.recorder import Recorder

PEERS_S = 5
POLL_S = 0.1

log = logging.getLogger("edgenet")


def serve(node: Node) -> None:
    """Waits for a signal and then drains the node. Raises the error if one of the agent's threads fails."""
    with contextlib.suppress(KeyboardInterrupt):
        while not node.failure:
            time.sleep(POLL_S)
        raise node.failure
    _drain(node)


def _drain(node: Node) -> None:
    log.info("%s: finishing its work. A second signal stops it at once.", node.name)
    node.loop.drain()


def open_feed(node: Node, run: str, order: OwnFeed) -> Player:
    """Returns a player for the feed that `replay --on-node` has ordered."""
    present = (one for one in order.spellings if all(os.path.exists(path) for path in (one.inputs, one.trace) if path))
    schedule = schedule_at(order.node, node.loop.topology, node.bundle, next(present, order.spellings[0]))
    if schedule.digest != order.digest:
        raise InputError("its pictures, its trace or its sources are not the same as here. Copy them again.")
    return Player(node, schedule, lambda _: None, run)


def play_on(node: Node, recorder: Recorder) -> None:
    """Returns when every input of the feed has its result, and leaves the agent running."""
    recorder.warnings += node.warnings
    recorder.warn_of_changes()
    if problem := node.loop.state().troubles.get("too_slow"):
        recorder.warnings.append(f"{node.name}: {problem}")
    if missing := node.loop.wait_for_peers(PEERS_S):
        recorder.warn(f"{node.name}: starting the feed without {names(missing)}.")
    player = Player(node, recorder.schedule, recorder.add_result)
    start_ms = now_ms()
    player.start(start_ms)
    try:
        while True:
            for name, state in {**node.loop.peer_states(), node.name: node.loop.state()}.items():
                recorder.add_state(name, state, (now_ms() - start_ms) / 1000)
            is_done = player.done.wait(POLL_S)
            if failure := node.failure or player.failure:
                raise failure
            if is_done:
                return
    except BaseException as error:
        with contextlib.suppress(KeyboardInterrupt):
            player.cancel()
            if isinstance(error, KeyboardInterrupt):
                _drain(node)
        player.stop()
        raise
