"""The operator's side of an experiment: sends its order to every online node, and repeats it while the run lasts."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from edgenet.agent.control.sender import OrderSender
from edgenet.errors import InputError
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.wire.experiments import Experiment, OwnFeed
from edgenet.fabric.wire.order_envelope import Order
from edgenet.formats.tomlfile import key_of
from edgenet.research.lab.feeds.schedule import Schedule

# This is long enough for a board to list its pictures and to time a codec.
PREPARE_MS = 60_000.0


def split_settings(settings: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the settings that running agents take for a run, and a warning for each setting that has no effect."""
    keys = [key_of(setting) for setting in settings]
    others = [key for key in keys if key not in ("name", "model", "brokers", "policy.on_time_ms")]
    sent = [one for one, key in zip(settings, keys, strict=True) if key in others and key.startswith("policy.")]
    unheeded = (key for key in others if not key.startswith("policy."))
    return sent, [f"--set {key} does not change agents that are running: only policy keys do." for key in unheeded]


def own_feed(schedule: Schedule, node: str | None) -> OwnFeed:
    """Gives the paths as typed, relative to the agent's folder, and also in full, for an agent on this machine."""
    feed = schedule.feed
    paths = {"inputs": feed.inputs, "trace": feed.trace}
    in_full = replace(feed, **{key: str(Path(path).resolve()) for key, path in paths.items() if path})
    return OwnFeed(spellings=list(dict.fromkeys([feed, in_full])), node=node, digest=schedule.digest)


@contextlib.contextmanager
def in_force(topology: Topology, run: str, experiment: Experiment, warn: Callable[[str], None]) -> Iterator[None]:
    """Enters once every node that is online has taken the settings, and then has the sources start their feeds."""
    sender, has_ended, warned = OrderSender(topology), threading.Event(), set[str]()
    playing = Order(id=run, body=replace(experiment, is_playing=True))

    def keep_playing() -> None:
        for replies, _ in sender.sending(playing):
            if has_ended.is_set():
                return
            for node, reply in replies.items():
                if reply.refused and node not in warned:
                    warned.add(node)
                    warn(f"{node} is not following this run: {reply.refused}")

    with sender:
        nodes, repeater = sender.find_nodes(), threading.Thread(target=keep_playing, daemon=True)
        sender.ask(Order(id=run, body=experiment), nodes, lambda node, why: InputError(f"{node}: {why}"), PREPARE_MS)
        repeater.start()
        try:
            yield
        finally:
            has_ended.set()
            repeater.join()
            sender.end(playing, nodes)
