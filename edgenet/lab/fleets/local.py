"""Runs a whole topology on this machine: a process for each node, and a broker if the file names none."""

import contextlib
import dataclasses
import logging
import queue
from collections.abc import Iterator

import msgspec

from edgenet.bundle.manifest import Bundle
from edgenet.clock import now_ms
from edgenet.engine.sessions import default_threads
from edgenet.engine.timings import recorded_timings
from edgenet.errors import EdgenetError, InputError, names
from edgenet.lab.fleets.children import Children, require_room
from edgenet.lab.fleets.local_node import Launch, News
from edgenet.lab.reports.recorder import Recorder
from edgenet.topology.fleet import Topology
from edgenet.transport.brokers.local import LocalBroker
from edgenet.transport.client.connection import require_reach

MEET_MS = 15_000.0

log = logging.getLogger("edgenet")


def run_locally(bundle: Bundle, recorder: Recorder, broker: str = "auto") -> None:
    """Returns when every input has its result. Whatever ends it, no process stays."""
    require_room(recorder.topology.title, recorder.topology.nodes)
    if recorder.topology.emulated:  # Now, while the machine is quiet.
        recorded_timings(bundle)
    with with_broker(recorder.topology, broker) as topology:
        fleet = _Processes(recorder)
        try:
            fleet.launch(topology, bundle)
            fleet.play()
        finally:
            fleet.stop()


@contextlib.contextmanager
def with_broker(topology: Topology, choice: str) -> Iterator[Topology]:
    if topology.brokers:
        require_reach(topology.brokers, topology.nodes[0])
        yield topology
        return
    with LocalBroker(choice) as broker:
        log.info("Started %s on %s.", broker.name, broker.address)
        yield dataclasses.replace(topology, file=msgspec.structs.replace(topology.file, brokers=[str(broker.address)]))


class _Processes:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._children = Children("edgenet.lab.fleets.local_node", News, self._hear)
        # Results go straight to the recorder. The rest comes here; None says that the process has ended.
        self._news: queue.SimpleQueue[tuple[str, News | None]] = queue.SimpleQueue()
        self._latest: dict[str, News] = {}
        self._start_ms = float("inf")

    def launch(self, topology: Topology, bundle: Bundle) -> None:
        for node in topology.nodes:
            self._children.start(node)
        feed, threads = self._recorder.schedule.feed, default_threads(len(topology.nodes))
        for node in topology.nodes:
            launch = Launch(
                topology=topology.file,
                title=topology.title,
                bundle=str(bundle.folder),
                node=node,
                feed=feed,
                threads=threads,
            )
            self._children.tell(node, launch)
        while len(self._latest) < len(topology.nodes):
            self._take_news()
        give_up_ms = now_ms() + MEET_MS
        while late := [node for node, news in self._latest.items() if not news.ready]:
            if now_ms() > give_up_ms:
                self._recorder.warn(f"Starting although {names(late)} could not reach every peer.")
                break
            self._take_news()
        log.info("Running %s: %d inputs on %s.", topology.name, self._recorder.schedule.total, names(topology.nodes))

    def play(self) -> None:
        # The monotonic clock is the machine's, so every process reads this as the same moment.
        self._start_ms = now_ms() + 50
        for node in self._recorder.topology.nodes:
            self._children.tell(node, self._start_ms)
        while not all(self._latest[node].done for node in self._recorder.topology.sources):
            self._take_news()

    def _take_news(self) -> None:
        node, news = self._news.get()
        is_needed = node in self._recorder.topology.sources or self._start_ms == float("inf")
        if news is None:
            text = f"{node} {self._children.ending(node)}"
            if is_needed:
                raise EdgenetError(text)
            self._recorder.warn(text)
        elif news.error and is_needed:
            kind = InputError if news.exit_status == InputError.exit_status else EdgenetError
            raise kind(f"{node}: {news.error}")
        elif news.state:
            self._latest[node] = news
            self._recorder.add_state(node, news.state, (now_ms() - self._start_ms) / 1000)
        else:
            self._recorder.warn(news.warning or news.error)

    def _hear(self, node: str, news: News | None) -> None:
        if news and news.result:
            self._recorder.add_result(news.result)
        else:
            self._news.put((node, news))

    def stop(self) -> None:
        self._children.stop()
        self._children.await_news()
