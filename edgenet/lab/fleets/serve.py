"""One device's agent in the foreground, with or without a feed of its own."""

import contextlib
import logging
import os
import time

from edgenet.agent.runtime import Runtime
from edgenet.clock import now_ms
from edgenet.errors import InputError, names
from edgenet.lab.feeds.player import Player
from edgenet.lab.feeds.schedule import schedule_at
from edgenet.lab.reports.recorder import Recorder
from edgenet.wire.experiments import OwnFeed

PEERS_S = 5
POLL_S = 0.1

log = logging.getLogger("edgenet")


def serve(runtime: Runtime) -> None:
    """Until a signal, after which it drains; or until one of the agent's threads fails."""
    with contextlib.suppress(KeyboardInterrupt):
        while not runtime.failure:
            time.sleep(POLL_S)
        raise runtime.failure
    _drain(runtime)


def _drain(runtime: Runtime) -> None:
    log.info("%s: finishing its work. A second signal stops it at once.", runtime.node)
    runtime.drain()


def open_feed(runtime: Runtime, run: str, order: OwnFeed) -> Player:
    """For `replay --on-node`."""
    present = (one for one in order.spellings if all(os.path.exists(path) for path in (one.inputs, one.trace) if path))
    schedule = schedule_at(order.node, runtime.topology, runtime.bundle, next(present, order.spellings[0]))
    if schedule.digest != order.digest:
        raise InputError("its pictures, its trace or its sources are not the same as here. Copy them again.")
    return Player(runtime, schedule, lambda _: None, run)


def play_on(runtime: Runtime, recorder: Recorder) -> None:
    """Returns when every input of the feed has its result, and leaves the agent running."""
    recorder.warnings += runtime.warnings
    if missing := runtime.wait_for_peers(PEERS_S):
        recorder.warn(f"{runtime.node}: starting the feed without {names(missing)}.")
    player = Player(runtime, recorder.schedule, recorder.add_result)
    start_ms = now_ms()
    player.start(start_ms)
    try:
        while True:
            for node, state in {**runtime.peer_states(), runtime.node: runtime.state()}.items():
                recorder.add_state(node, state, (now_ms() - start_ms) / 1000)
            is_done = player.done.wait(POLL_S)
            if failure := runtime.failure or player.failure:
                raise failure
            if is_done:
                return
    except BaseException as error:
        with contextlib.suppress(KeyboardInterrupt):
            player.cancel()
            if isinstance(error, KeyboardInterrupt):
                _drain(runtime)
        player.stop()
        raise
