"""The operator's end of an experiment: asks every node that is online, and keeps asking while the run lasts."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edgenet.errors import EdgenetError, InputError
from edgenet.fabric.wire.experiments import Experiment, OwnFeed
from edgenet.fabric.wire.messages import Confirmation
from edgenet.formats.tomlfile import key_of
from edgenet.research.lab.feeds.schedule import Schedule

REPEAT_S = 0.5
# Long enough for a board to list its pictures and to time a codec.
CONFIRM_S = 60.0
END_S = 2.0


def split_settings(settings: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those that running agents take for a run, and a warning for each that neither they nor `replay` can act on."""
    keys = [key_of(setting) for setting in settings]
    others = [key for key in keys if key not in ("name", "model", "brokers", "policy.on_time_ms")]
    sent = [one for one, key in zip(settings, keys, strict=True) if key in others and key.startswith("policy.")]
    unheeded = (key for key in others if not key.startswith("policy."))
    return sent, [f"--set {key} does not change agents that are running: only policy keys do." for key in unheeded]


def own_feed(schedule: Schedule, node: str | None) -> OwnFeed:
    """Its paths as typed, which start from the agent's folder; and in full, for an agent on this machine."""
    feed = schedule.feed
    paths = {"inputs": feed.inputs, "trace": feed.trace}
    in_full = replace(feed, **{key: str(Path(path).resolve()) for key, path in paths.items() if path})
    return OwnFeed(spellings=list(dict.fromkeys([feed, in_full])), node=node, digest=schedule.digest)


class Conductor:
    def __init__(self, order: Experiment, publish: Callable[[bytes], None], warn: Callable[[str], None]) -> None:
        self._order, self._publish, self._warn = order, publish, warn
        self._changed = threading.Condition()
        self._replies: dict[str, Confirmation] = {}

    def hear(self, node: str, reply: Confirmation) -> None:
        with self._changed:
            if (reply.id, reply.phase) == (self._order.id, self._order.phase):
                before = self._replies.get(node)
                if reply.phase == "play" and reply.refused and not (before and before.refused):
                    self._warn(f"{node} is not following this run: {reply.refused}")
                self._replies[node] = reply
                self._changed.notify_all()

    @contextlib.contextmanager
    def in_force(self, nodes: Collection[str]) -> Iterator[None]:
        """Enters once all have confirmed, and so starts their feeds."""
        ended = threading.Event()
        repeater = threading.Thread(target=self._repeat, args=(ended,), daemon=True)
        repeater.start()
        try:
            silent = self._announce(self._order, nodes, CONFIRM_S)
            refusals = [f"{node}: {reply.refused}" for node, reply in self._replies.copy().items() if reply.refused]
            if refusals:
                raise InputError(refusals[0])
            if silent:
                raise EdgenetError(f"{silent[0]} did not confirm the run's settings. May this login write to _control?")
            self._announce(replace(self._order, phase="play"), [], 0)
            yield
        finally:
            self._announce(replace(self._order, phase="end"), nodes, END_S)
            ended.set()
            repeater.join()

    def _announce(self, order: Experiment, nodes: Collection[str], wait_s: float) -> list[str]:
        """Returns the nodes that did not reply."""

        def is_settled() -> bool:
            replies = self._replies
            return all(node in replies for node in nodes) or any(reply.refused for reply in replies.values())

        with self._changed:
            self._order, self._replies = order, {}
            self._publish(msgspec.json.encode(order))
            self._changed.wait_for(is_settled, wait_s)
            return [node for node in nodes if node not in self._replies]

    def _repeat(self, ended: threading.Event) -> None:
        while not ended.wait(REPEAT_S):
            with self._changed:
                self._publish(msgspec.json.encode(self._order))
