"""A source's streams: which kind of reader each needs, and starting and stopping them as the file changes."""

import logging
import os
import threading
from dataclasses import dataclass
from pathlib import Path

from edgenet.agent.loop import EventLoop
from edgenet.agent.readers.folder import LAST_RESULTS_MS, FolderReader
from edgenet.agent.readers.reader import Reader
from edgenet.agent.readers.topic import TopicReader, other_broker
from edgenet.agent.scenes.scene import Scene
from edgenet.agent.scenes.worker import SceneWorker
from edgenet.errors import InputError, needing
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.topology.schema import Stream
from edgenet.fabric.topology.streams import expanded_url, kind_of
from edgenet.fabric.wire.messages import NO_MODEL, StreamState
from edgenet.formats.files import expanded

# How long a stopped folder's thread is waited for. Its disk may have hung.
SAVE_S = 3.0

log = logging.getLogger("edgenet")


@dataclass(frozen=True, repr=False)
class Planned:
    keys: Stream
    kind: type[Reader[EventLoop]]
    # With its secrets.
    url: str


class Streams:
    def __init__(self, loop: EventLoop, state_folder: Path) -> None:
        self._loop, self._state_folder = loop, state_folder
        self._running: dict[str, tuple[Planned, Reader[EventLoop]]] = {}
        # By name, the thread that last watched a folder. Its last act is to save what it has answered.
        self._watchers: dict[str, threading.Thread] = {}
        self._worker: SceneWorker | None = None
        self._planned: dict[str, Planned] = {}
        # The streams that have no model of their own wait while the fleet has none.
        self._has_model, self._waiting = loop.topology.has_model, list[str]()
        # A reload and a stop come on different threads.
        self._changing, self._is_stopped = threading.Lock(), False

    def follow(self, planned: dict[str, Planned]) -> None:
        """Those that have not changed go on undisturbed."""
        with self._changing:
            self._planned = planned
            self._follow()
            for _, reader in self._running.values():
                reader.retry_now()

    def on_switch(self, topology: Topology, has_switched: bool) -> None:
        """Streams stop before the fleet's model goes, and start after it has come, so no frame meets the demo."""
        if has_switched == topology.has_model:
            with self._changing:
                self._has_model = topology.has_model
                self._follow()

    def _follow(self) -> None:
        if self._is_stopped:
            return
        waiting = [name for name, one in self._planned.items() if not (one.keys.model or self._has_model)]
        # A folder is watched meanwhile, so that the pictures which come are answered later.
        planned = {name: one for name, one in self._planned.items() if name not in waiting or one.kind is FolderReader}
        for name in waiting:
            if name not in self._waiting:
                log.warning("%s: the stream %s waits: %s.", self._loop.node, name, NO_MODEL)
        self._waiting, running = waiting, {}
        for name, (one, reader) in self._running.items():
            if planned.get(name) == one:
                running[name] = one, reader
            else:
                reader.stop()
        for name, one in planned.items():
            if name not in running:
                running[name] = one, self._start(name, one)
        self._running = running

    def _start(self, name: str, one: Planned) -> Reader[EventLoop]:
        reader, before = one.kind(name, one.keys, one.url, self._loop, self._state_folder), self._watchers.get(name)

        if one.keys.events or one.keys.preview:
            self._worker = self._worker or SceneWorker(self._loop.threads, self._sweep)
            reader.scene = Scene(name, one.keys, self._loop, self._worker, reader.has_stills)

        def run() -> None:
            if before:
                before.join(SAVE_S + LAST_RESULTS_MS / 1000)
            reader.run()

        thread = self._loop.threads.spawn(f"stream {name}", run, is_awaited=False)
        if one.kind is FolderReader:
            self._watchers[name] = thread
        return reader

    def stop(self) -> None:
        """Returns when the ends of their open events have been handed to the brokers or the spool."""
        with self._changing:
            self._is_stopped = True
        for _, reader in self._running.values():
            reader.stop()
        if worker := self._worker:
            worker.close()

    def _sweep(self) -> None:
        for _, reader in self._running.values():
            if reader.scene:
                reader.scene.sweep(is_up=not reader.state().problem)

    @property
    def scenes(self) -> list[Scene]:
        return [reader.scene for _, reader in self._running.values() if reader.scene]

    def snapshot_problem(self) -> str:
        return next((one.folder.problem for one in self.scenes if one.folder and one.folder.problem), "")

    def join(self) -> None:
        for thread in self._watchers.values():
            thread.join(SAVE_S)

    def states(self) -> dict[str, StreamState]:
        waiting = dict.fromkeys(self._waiting, StreamState(problem=NO_MODEL))
        return {name: reader.state() for name, (_, reader) in self._running.items()} | waiting


def plan_streams(topology: Topology, node: str) -> dict[str, Planned]:
    """Raises for whatever would keep a stream from ever starting."""
    return {name: _plan(name, keys, topology) for name, keys in topology.file.nodes[node].streams.items()}


def _plan(name: str, keys: Stream, topology: Topology) -> Planned:
    url = expanded_url(name, keys)
    kind = kind_of(keys, url)
    if kind == "topic":
        other_broker(name, url) if url else topology.require_broker()
        return Planned(keys, TopicReader, url)
    if kind == "path":
        path = topology.folder / expanded(url)
        # Unlike Path's, this raises nothing, whose text would hold what the variables do.
        if not os.path.exists(path):
            raise InputError(
                f"The stream {name} has the url {keys.url}, which is no file or folder that this user can reach. "
                f"A relative path starts from {topology.folder}."
            )
        if path.is_dir():
            return Planned(keys, FolderReader, str(path))
        url = str(path)
    with needing("video", f"The stream {name}"):
        from edgenet.agent.readers.video import VideoReader

    return Planned(keys, VideoReader, url)
