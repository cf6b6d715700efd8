"""What a run is fed: which picture arrives at which source, and when. One seed gives one schedule everywhere."""

import hashlib
import heapq
import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from edgenet.bundle.inputs import InputSet
from edgenet.bundle.manifest import Bundle, Manifest
from edgenet.errors import InputError, suggest
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.wire.experiments import Feed
from edgenet.formats.files import expanded
from edgenet.release import DEMO_IMAGES
from edgenet.research.lab.feeds.traces import Row, arrival_times, read_trace


class Arrival(NamedTuple):
    # None for an input that is sent as soon as the source can accept it.
    time_s: float | None
    node: str
    name: str


class Schedule:
    def __init__(self, feed: Feed, model: Manifest, sources: Sequence[str], skipped: Sequence[str] = ()) -> None:
        """Checks the whole feed before anything runs. A trace's rows for the `skipped` sources are left out."""
        if feed.rate is not None and feed.trace:
            raise InputError("--rate and --trace both set the arrival times. Give one of them.")
        if feed.rate is not None:
            arrival_times(feed.rate, feed.arrivals, feed.seed)
        elif feed.arrivals != "poisson":
            raise InputError("--arrivals needs --rate.")
        self.feed, self.sources = feed, list(sources)
        path, labels = (
            DEMO_IMAGES if feed.inputs is None else Path(feed.inputs),
            () if model.is_detector else model.labels,
        )
        table = expanded(feed.annotations) if feed.annotations else None
        self.inputs = InputSet(path, labels, not model.labels, model.label_ids, table)
        self._is_footage = model.is_detector or bool(self.inputs.fps)
        self._nodes = _Spellings([*sources, *skipped], "source")
        self._pictures = _Spellings(self.inputs.names if feed.trace else [], f"picture in {self.inputs.path}")
        self._count = feed.count if feed.count or feed.trace else len(self.inputs.names)
        self.total = self._count or 0
        self.cautions = self.inputs.cautions()
        if feed.trace:
            self.total = sum(1 for _ in self)
            if feed.count and self.total < feed.count:
                self.cautions.append(f"--count is {feed.count}, but {feed.trace} has only {self.total} arrivals.")

    @property
    def digest(self) -> str:
        return hashlib.sha256(ascii([self.total, self.sources, self.inputs.names]).encode()).hexdigest()[:16]

    def __iter__(self) -> Iterator[Arrival]:
        due = itertools.islice(self._arrivals(), self._count)
        if self._is_footage:  # Each source is a camera that sees every frame in turn.
            frames = self.inputs.in_order
            cameras = {node: itertools.cycle(frames) for node in self.sources}
            return (Arrival(time_s, node, name or next(cameras[node])) for time_s, node, name in due)
        shuffled = list(self.inputs.names)
        random.Random(self.feed.seed).shuffle(shuffled)
        arrivals = zip(due, itertools.cycle(shuffled))
        return (Arrival(time_s, node, name or next_name) for (time_s, node, name), next_name in arrivals)

    def _arrivals(self) -> Iterator[Arrival]:
        feed, turns = self.feed, itertools.cycle(self.sources)
        if feed.trace:
            named = (self._from_row(row, turns) for row in read_trace(Path(feed.trace)))
            return (arrival for arrival in named if arrival.node in self.sources)
        if feed.rate is None:
            return (Arrival(None, node, "") for node in turns)
        each = [
            zip(arrival_times(feed.rate, feed.arrivals, feed.seed, index), itertools.repeat(node))
            for index, node in enumerate(self.sources)
        ]
        return (Arrival(time_s, node, "") for time_s, node in heapq.merge(*each))

    def _from_row(self, row: Row, turns: Iterator[str]) -> Arrival:
        where = f"{self.feed.trace}: line {row.line}"
        node = self._nodes.find(row.node, where) if row.node else next(turns)
        return Arrival(row.time_s, node, row.input and self._pictures.find(row.input, where))


def schedule_at(node: str | None, topology: Topology, bundle: Bundle, feed: Feed) -> Schedule:
    """Returns the schedule of one source, or of all sources if `node` is None."""
    if node is None:
        return Schedule(feed, bundle.manifest, topology.sources)
    topology.require_source(node)
    others = [name for name in topology.sources if name != node]
    schedule = Schedule(feed, bundle.manifest, [node], others)
    if not schedule.total:
        raise InputError(f"{feed.trace}: has no arrival for {node}.")
    return schedule


def require_schedule(topology: Topology, schedule: Schedule) -> None:
    """Refuses a feed with no arrival times if a source fails during the run: all its inputs would be lost at once."""
    if schedule.feed.rate is None and not schedule.feed.trace:
        for node in schedule.sources:
            if any(change.online is False for change in topology.emulation(node).changes):
                raise InputError(f"The source {node} fails during the run, so its inputs need --rate or --trace.")


class _Spellings:
    """Finds a name that a trace spells in another letter case, or with Windows's separators."""

    def __init__(self, names: Sequence[str], noun: str) -> None:
        self._noun = noun
        self._exact = set(names)
        self._folded: dict[str, list[str]] = {}
        for name in names:
            self._folded.setdefault(name.casefold(), []).append(name)

    def find(self, text: str, where: str) -> str:
        folded = text.replace("\\", "/").removeprefix("./").casefold()
        matches = [text] if text in self._exact else self._folded.get(folded)
        if not matches or len(matches) > 1:
            choices = matches or sorted(self._exact)[:2000]
            raise InputError(f"{where} names {text}, which is not a {self._noun}. {suggest(text, choices)}")
        return matches[0]
