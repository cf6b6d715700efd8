"""Derives a graph's FIFOs, port types and actor kinds from its edges and control tables."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import networkx as nx

from edgenet.errors import suggest
from edgenet.research.dataflow import schema
from edgenet.research.dataflow.graph import Contents

# A FIFO's default capacity beyond its delay, in firings. It is larger next to an actor that may fire in parallel.
FIRINGS, STATELESS_FIRINGS = 2, 4


@dataclass(frozen=True)
class Finding:
    rule: str
    actors: tuple[str, ...]
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.rule}: {self.problem}. {self.remedy}"


class Port(NamedTuple):
    actor: str
    name: str

    def __str__(self) -> str:
        return f"{self.actor}.{self.name}"

    @classmethod
    def parse(cls, text: str) -> "Port":
        return cls(*text.split(".", 1))


class ActorKind(str, Enum):
    STATIC = "static processing actor"
    CONFIGURATION = "configuration actor"
    OPENER = "dynamic actor, with dynamic outputs"
    CLOSER = "dynamic actor, with dynamic inputs"
    PROCESSING = "dynamic processing actor"
    TWO_SIDED = "dynamic actor, with dynamic ports on both sides"


@dataclass(frozen=True, eq=False)
class Channel:
    """One FIFO. `rate` is the rate of both its ports, or their highest rate if they are dynamic."""

    source: Port
    sink: Port
    rate: int
    capacity: int
    delay: int = 0
    initial: Any = None
    token_bytes: int | None = None
    is_control: bool = False

    @property
    def least_capacity(self) -> int:
        return max(self.delay, self.rate + self.delay % self.rate)

    def __str__(self) -> str:
        return f"{self.source} -> {self.sink.actor if self.is_control else self.sink}"


def structure_findings(graph: Contents) -> list[Finding]:
    """Finds mistakes in the names of actors and ports. A graph with such mistakes cannot be analysed further."""
    return [Finding("Structure", *found) for found in (*_unknown_names(graph), *_port_faults(graph))]


_Found = tuple[tuple[str, ...], str, str]


def _unknown_names(graph: Contents) -> Iterator[_Found]:
    if not graph.actors:
        yield (), "the graph has no actors", "Add some."
    ports = [port for edge in graph.edges for port in (edge.source, edge.sink)]
    ports += [port for control in graph.controls for port in (control.source, *control.ports)]
    wholes = {actor.whole for actor in graph.actors.values()}
    unknown = [port for port in dict.fromkeys(map(Port.parse, ports)) if port.actor not in graph.actors]
    for count, port in enumerate(unknown):
        if port.actor in wholes:
            yield (
                (),
                f"the model {port.actor} has no tensor {port.name}",
                "Name its ports after its inputs and outputs.",
            )
        else:
            yield (), f"{port} names no actor", suggest(port.actor, graph.actors) if count < 20 else ""
    for name in graph.mapping.keys() - graph.actors.keys() - wholes:
        yield (), f"mapping.{name} names no actor", suggest(name, graph.actors)


def _port_faults(graph: Contents) -> Iterator[_Found]:
    sinks, sources = Counter(edge.sink for edge in graph.edges), {edge.source for edge in graph.edges}
    controlled = Counter(port for control in graph.controls for port in control.ports)

    def at(port: str) -> tuple[str, ...]:
        return (Port.parse(port).actor,)

    for port, count in sinks.items():
        if count > 1:
            yield at(port), f"{count} edges end at {port}", "Give each its own input port."
        if port in sources:
            yield at(port), f"{port} is both an input and an output", "Give the two ports different names."
    for port, count in controlled.items():
        if port not in sinks and port not in sources:
            own = sorted(one for one in (*sinks, *sources) if at(one) == at(port))
            yield at(port), f"a control lists {port}, but no edge has that port", suggest(port, own)
        if count > 1:
            yield at(port), f"{port} is listed {count} times under controls", "A dynamic port has one control."
    for source, count in Counter(control.source for control in graph.controls).items():
        if count > 1 or source in sources:
            yield (
                at(source),
                f"the control port {source} is used twice",
                "List all its ports in one control, and in no edge.",
            )
    for control in graph.controls:
        rates, where = control.rates, at(control.source)
        if len(rates) != 2 or not rates[0] <= rates[1] > 0 or not control.ports:
            yield (
                where,
                f"control {control.source} has rates {rates}",
                "Give it ports, and [lowest, highest] as in [0, 24].",
            )
        elif control.initial is not None and not rates[0] <= control.initial <= rates[1]:
            yield where, f"control {control.source} has initial {control.initial}", f"Keep it within {rates}."
        for name in set(control.delay if isinstance(control.delay, dict) else ()) - {
            at(one)[0] for one in control.ports
        }:
            yield where, f"control {control.source} has a delay for {name}, but no port of it", "Remove that delay."
        for actor in dict.fromkeys(at(port)[0] for port in control.ports):
            if (name := f"{actor}.{Port.parse(control.source).name}") in sinks:
                yield (actor,), f"{name} has the name of the control {control.source}", "Rename one of them."


class Wiring:
    """A graph's channels and actor kinds. The graph must have no structure findings."""

    def __init__(self, graph: Contents) -> None:
        self.graph = graph
        self.control_of = {Port.parse(port): control for control in graph.controls for port in control.ports}
        self.control_from = {Port.parse(control.source): control for control in graph.controls}
        self.edges = [self._data_channel(edge) for edge in graph.edges]
        self.controls = [channel for control in graph.controls for channel in self._control_channels(control)]
        self.channels = self.edges + self.controls
        # Each actor's data channels, without its control channels.
        self.inputs: dict[str, list[Channel]] = {name: [] for name in graph.actors}
        self.outputs: dict[str, list[Channel]] = {name: [] for name in graph.actors}
        for channel in self.edges:
            self.inputs[channel.sink.actor].append(channel)
            self.outputs[channel.source.actor].append(channel)
        self.configurers = {channel.source.actor for channel in self.controls}
        self.kinds = {name: self._kind(name) for name in graph.actors}

    def _data_channel(self, edge: schema.Edge) -> Channel:
        source, sink = Port.parse(edge.source), Port.parse(edge.sink)
        control = self.control_of.get(source) or self.control_of.get(sink)
        rate = control.rates[1] if control else edge.rate or 1
        is_wide = any(self.graph.actors[port.actor].stateless for port in (source, sink))
        firings = self.graph.mapping_of(source.actor).buffer_firings or (STATELESS_FIRINGS if is_wide else FIRINGS)
        capacity = edge.capacity or edge.delay + rate * firings
        return Channel(source, sink, rate, capacity, edge.delay, edge.initial, edge.token_bytes)

    def _control_channels(self, control: schema.Control) -> Iterator[Channel]:
        source, actors = Port.parse(control.source), dict.fromkeys(Port.parse(port).actor for port in control.ports)
        initial = control.rates[0] if control.initial is None else control.initial
        # Leave room for one firing in each actor of the chain, so that the actors can work as a pipeline.
        firings = self.graph.mapping_of(source.actor).buffer_firings or max(STATELESS_FIRINGS, len(actors))
        for actor in actors:
            delay = control.delay.get(actor, 0) if isinstance(control.delay, dict) else control.delay
            capacity = control.capacity or delay + firings
            yield Channel(source, Port(actor, source.name), 1, capacity, delay, initial, 8, is_control=True)

    def waits(self) -> "nx.DiGraph[str]":
        """Returns a graph of which actor must fire before which, within one iteration.

        With symmetric rates, each actor fires once in an iteration, or not at all. So a reader waits for the writer
        unless the delay covers a firing. A writer waits for the reader unless the FIFO has room for a firing. The
        highest rates are the worst case, because a lower rate only removes waits.
        """
        waits: nx.DiGraph[str] = nx.DiGraph()
        for channel in (one for one in self.channels if one.capacity >= one.least_capacity):
            writer, reader = channel.source.actor, channel.sink.actor
            if channel.delay < channel.rate:
                waits.add_edge(writer, reader, channel=channel, is_full=False)
            elif channel.capacity - channel.delay < channel.rate and not waits.has_edge(reader, writer):
                waits.add_edge(reader, writer, channel=channel, is_full=True)
        return waits

    def rates(self, port: Port, channel: Channel) -> tuple[int, int]:
        control = self.control_of.get(port)
        return control.rates[0] if control else channel.rate, channel.rate

    def ports(self, actor: str) -> list[Port]:
        return [one.sink for one in self.inputs[actor]] + [one.source for one in self.outputs[actor]]

    def _kind(self, actor: str) -> ActorKind:
        takes = any(channel.sink in self.control_of for channel in self.inputs[actor])
        gives = any(channel.source in self.control_of for channel in self.outputs[actor])
        if takes and gives:
            return (
                ActorKind.PROCESSING
                if all(port in self.control_of for port in self.ports(actor))
                else ActorKind.TWO_SIDED
            )
        if takes or gives:
            return ActorKind.CLOSER if takes else ActorKind.OPENER
        return ActorKind.CONFIGURATION if actor in self.configurers else ActorKind.STATIC
