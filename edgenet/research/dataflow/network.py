"""The network graph: the segments between a graph's cuts, copied onto the nodes of their tiers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import networkx as nx

from edgenet.errors import names, suggest
from edgenet.fabric.topology.brokers import BrokerAddress
from edgenet.fabric.topology.schema import NAME_PATTERN, NAME_RULE
from edgenet.research.dataflow import schema
from edgenet.research.dataflow.bridges import Bridges, directed
from edgenet.research.dataflow.schema import DEVICE, SERVER
from edgenet.research.dataflow.wiring import Channel, Finding, Wiring


class BadCut(Exception):
    def __init__(self, actors: tuple[str, ...], problem: str, remedy: str) -> None:
        self.finding = Finding("Cut", actors, problem, remedy)


@dataclass(frozen=True)
class InterfaceEdge:
    """The sender is called `device` and the receiver `server`, whatever their tiers."""

    device: str
    output_port: str
    server: str
    input_port: str


@dataclass(frozen=True)
class Segment:
    tier: str
    actors: tuple[str, ...]
    # The cut that feeds the segment. None for the segment that has the sources.
    entrance: Channel | None


@dataclass(frozen=True)
class NetworkGraph:
    settings: schema.NetworkKeys
    # Each segment comes after the segment that feeds it.
    segments: tuple[Segment, ...]
    # The nodes of each tier, in the order in which tokens first reach the tiers.
    tiers: dict[str, tuple[str, ...]]

    @property
    def cuts(self) -> list[Channel]:
        return [segment.entrance for segment in self.segments if segment.entrance]

    @property
    def devices(self) -> tuple[str, ...]:
        return self.tiers[DEVICE]

    @cached_property
    def nodes(self) -> dict[str, str]:
        """The tier of each node."""
        return {node: tier for tier, own in self.tiers.items() for node in own}

    def tiers_at(self, cut: Channel) -> tuple[str, str]:
        near, far = (
            next(one.tier for one in self.segments if end.actor in one.actors) for end in (cut.source, cut.sink)
        )
        return near, far

    @property
    def edges(self) -> list[InterfaceEdge]:
        """Edge-PRUNE's steps 5, 6 and 9: a cut's port is copied for each node of the other tier, and connected."""
        return [
            InterfaceEdge(sender, f"{cut.source}[{receiver}]", receiver, f"{cut.sink}[{sender}]")
            for cut, (near, far) in zip(self.cuts, map(self.tiers_at, self.cuts), strict=True)
            for sender in self.tiers[near]
            for receiver in self.tiers[far]
        ]


def build_network(wiring: Wiring, bridges: Bridges) -> NetworkGraph | None:
    """Applies the nine steps of Edge-PRUNE, section IV-B, to each cut. Returns None if the graph asks for no cut."""
    graph, settings = wiring.graph, wiring.graph.network or schema.NetworkKeys()
    counts = {DEVICE: settings.devices, SERVER: settings.servers} | {
        name.lower(): one for name, one in settings.tiers.items()
    }
    if len(counts) < 2 + len(settings.tiers) or not all(re.match(NAME_PATTERN, name) for name in counts):
        raise BadCut((), "network.tiers has a name that is taken or wrong", f"Give each {NAME_RULE}.")
    mapped = {name: side.lower() for name in graph.actors if (side := graph.mapping_of(name).side)}
    for name, side in mapped.items():
        if side not in counts:
            raise BadCut((name,), f"{name} has the side {side}, which network.tiers lacks", suggest(side, counts))
    if graph.network is None and set(mapped.values()) <= {DEVICE}:
        return None
    safe = [channel for channel in wiring.edges if bridges.is_safe(channel)]  # Step 1.
    choices = f"It can be cut at {names(safe, 12)}." if safe else "It has no edge at which it can be cut."
    # Step 2.
    cuts = [_named(wiring, cut, choices) for cut in settings.cut or ()] or _mapped(wiring, mapped, safe, choices)
    for cut in cuts:
        if refusal := bridges.refusal(cut):
            raise BadCut((cut.source.actor, cut.sink.actor), f"{cut} cannot be cut: {refusal}", choices)
    segments = _segments(wiring, list(dict.fromkeys(cuts)), mapped, list(counts))  # Step 3.
    tiers = {one.tier: _nodes(counts[one.tier], one.tier) for one in segments}  # Steps 4, 7 and 8.
    if unused := counts.keys() - tiers.keys() - {SERVER}:
        raise BadCut((), f"nothing runs on the tier {min(unused)}", "Give an actor that side, or add a cut.")
    nodes = [node for own in tiers.values() for node in own]
    if not all(tiers.values()) or len(set(nodes)) < len(nodes):
        raise BadCut((), "the network lacks devices or servers, or names a node twice", "Give each a name of its own.")
    for text in settings.brokers:
        try:
            BrokerAddress.parse(text)
        except ValueError as error:
            raise BadCut((), f"one of network.brokers {error}", "Correct it.") from None
    return NetworkGraph(settings, tuple(segments), tiers)


def _nodes(given: int | list[str], noun: str) -> tuple[str, ...]:
    return tuple(given) if isinstance(given, list) else tuple(f"{noun}{number + 1}" for number in range(given))


def _segments(
    wiring: Wiring, cuts: Sequence[Channel], mapped: Mapping[str, str], tiers: Sequence[str]
) -> list[Segment]:
    """Splits the graph at its cuts. An unmapped segment goes to the next tier; the device follows the last tier."""
    rest = directed(wiring).to_undirected()
    rest.remove_edges_from((cut.source.actor, cut.sink.actor) for cut in cuts)
    piece_of = {name: piece for piece in nx.connected_components(rest) for name in piece}
    first = next(piece for piece in piece_of.values() if not any(cut.sink.actor in piece for cut in cuts))
    segments = [Segment(DEVICE, tuple(name for name in wiring.graph.actors if name in first), None)]
    for segment in segments:
        if strays := [name for name in segment.actors if mapped.get(name, segment.tier) != segment.tier]:
            raise BadCut(
                tuple(strays), f"the cut at {names(cuts)} puts {names(strays)} on the other side", "Change either."
            )
        for cut in (cut for cut in cuts if cut.source.actor in segment.actors):
            actors = tuple(name for name in wiring.graph.actors if name in piece_of[cut.sink.actor])
            sides = (mapped[name] for name in actors if mapped.get(name, segment.tier) != segment.tier)
            segments.append(Segment(next(sides, tiers[(tiers.index(segment.tier) + 1) % len(tiers)]), actors, cut))
    return segments


def _named(wiring: Wiring, cut: str, choices: str) -> Channel:
    """Finds the edge that `cut` names: by either of its ports, by both, or by its source actor."""
    ends = {end.strip() for end in cut.split("->")}
    matches = [one for one in wiring.channels if ends <= {str(one.source), str(one.sink), one.source.actor}]
    if len(matches) != 1:
        actors = tuple(dict.fromkeys(one.source.actor for one in matches))
        raise BadCut(actors, f"network.cut is {cut}, which names {len(matches) or 'no'} edges, not one", choices)
    return matches[0]


def _mapped(wiring: Wiring, mapped: Mapping[str, str], safe: list[Channel], choices: str) -> list[Channel]:
    sides, pending = dict(mapped), [name for name, side in mapped.items() if side != DEVICE]
    if not pending:
        if len(safe) != 1:
            raise BadCut((), "the network does not say where to cut: set network.cut", choices)
        return safe
    # The actors downstream of a mapped actor share its tier, unless the mapping says otherwise.
    while pending:
        for channel in wiring.outputs[name := pending.pop()]:
            if channel.sink.actor not in sides:
                sides[channel.sink.actor] = sides[name]
                pending.append(channel.sink.actor)
    crossing = [
        one for one in wiring.channels if sides.get(one.source.actor, DEVICE) != sides.get(one.sink.actor, DEVICE)
    ]
    if not crossing:
        raise BadCut(tuple(sorted(mapped)), "the mapping cuts no edge: nothing is on the device", choices)
    return crossing
