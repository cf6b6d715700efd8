"""One device's agent in the foreground, with or without a feed of its own."""

import logging
import time

from edgenet.agent.alarms import now_ms
from edgenet.agent.runtime import Runtime
from edgenet.lab.player import Player
from edgenet.lab.recorder import Recorder

PEERS_S = 5
POLL_S = 0.1

log = logging.getLogger("edgenet")


def serve(runtime: Runtime) -> None:
    """Ends only by an exception: Ctrl-C, or the failure of one of the agent's threads."""
    while not runtime.failure:
        time.sleep(POLL_S)
    raise runtime.failure


def play_on(runtime: Runtime, recorder: Recorder) -> None:
    """Returns when every input of the feed has its result, and leaves the agent running."""
    recorder.warnings += runtime.warnings
    if missing := runtime.wait_for_peers(PEERS_S):
        recorder.warn(f"{runtime.node}: starting the feed without {', '.join(missing[:8])}.")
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
    except BaseException:
        player.stop()
        raise
