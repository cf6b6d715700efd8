"""VR-PRUNE-E's five design rules, its symmetric rates, and the validity of each switch subgraph.

Where the papers' wording would refuse their own graphs, control edges are exempt from rule 5, and a dynamic actor may
have several control inputs.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass

from edgenet.errors import names
from edgenet.research.dataflow.wiring import ActorKind, Channel, Finding, Port, Wiring

LINKED = "Linked port control rule"
BALANCED = "Balanced delay rule"
SUBCHAIN = "Connecting subchain rule"
SINGLE_SIDED = "Single-sided dynamism rule"
ENCAPSULATION = "Encapsulation rule"
SWITCH = "Switch subgraph"
SYMMETRIC = "Symmetric rates"

_OPENS, _CLOSES = (ActorKind.OPENER, ActorKind.TWO_SIDED), (ActorKind.CLOSER, ActorKind.TWO_SIDED)


@dataclass(frozen=True)
class LinkedPorts:
    """A dynamic output of a dynamic actor, the dynamic inputs that it is linked to, and the actors between them."""

    start: Port
    ends: tuple[Port, ...]
    chain: tuple[str, ...]

    @property
    def pairs(self) -> set[tuple[str, str]]:
        return {(self.start.actor, end.actor) for end in self.ends}


def find_links(wiring: Wiring) -> list[LinkedPorts]:
    starts = [one.source for one in wiring.edges if one.source in wiring.control_of]
    return [_follow(wiring, port) for port in dict.fromkeys(starts) if wiring.kinds[port.actor] in _OPENS]


def _follow(wiring: Wiring, start: Port) -> LinkedPorts:
    """Follows a dynamic output to its linked inputs. A switch that opens on the way must close before this one."""
    pending = deque((channel, 0) for channel in wiring.outputs[start.actor] if channel.source == start)
    reached: dict[str, None] = {}
    arrivals: list[Channel] = []
    while pending:
        channel, depth = pending.popleft()
        actor = channel.sink.actor
        if wiring.kinds[actor] in _CLOSES:
            if channel.sink not in wiring.control_of:
                continue
            if depth == 0:
                arrivals.append(channel)
                continue
            depth -= 1
        if actor not in reached and actor != start.actor:
            reached[actor] = None
            pending += ((onward, depth + (wiring.kinds[actor] in _OPENS)) for onward in wiring.outputs[actor])
    leading, back = set(), [channel.source.actor for channel in arrivals]
    while back:
        if (actor := back.pop()) in reached and actor not in leading:
            leading.add(actor)
            back += [channel.source.actor for channel in wiring.inputs[actor]]
    return LinkedPorts(
        start, tuple(channel.sink for channel in arrivals), tuple(name for name in reached if name in leading)
    )


def rule_findings(wiring: Wiring, links: list[LinkedPorts]) -> list[Finding]:
    pairs_of: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for link in links:
        for actor in link.chain:
            pairs_of[actor] |= link.pairs
    found = [
        *_linked_port_control(wiring, links),
        *_balanced_delay(wiring),
        *_connecting_subchain(wiring, pairs_of),
        *_single_sided(wiring),
        *_encapsulation(wiring, pairs_of),
        *_unlinked(wiring, links, pairs_of),
        *_switches(wiring, links),
        *_symmetric_rates(wiring, pairs_of),
    ]
    return list(dict.fromkeys(found))


def _linked_port_control(wiring: Wiring, links: list[LinkedPorts]) -> Iterator[Finding]:
    for link in links:
        control = wiring.control_of[link.start]
        inner = [
            port for actor in link.chain if wiring.kinds[actor] is ActorKind.PROCESSING for port in wiring.ports(actor)
        ]
        for port in (*inner, *link.ends):
            if (other := wiring.control_of[port]) is not control:
                problem = (
                    f"{link.start} follows {control.source}, but {port}, which it leads to, follows {other.source}"
                )
                yield Finding(LINKED, (link.start.actor, port.actor), problem, "List both under one control.")


def _balanced_delay(wiring: Wiring) -> Iterator[Finding]:
    delays: dict[Port, dict[str, int]] = defaultdict(dict)
    for channel in wiring.controls:
        delays[channel.source][channel.sink.actor] = channel.delay
    for source, of_actor in delays.items():
        if len(set(of_actor.values())) > 1:
            given = names(f"{actor} {delay}" for actor, delay in of_actor.items())
            problem = f"{source} reaches its actors with different delays ({given})"
            yield Finding(BALANCED, (source.actor, *of_actor), problem, "Give them all the same delay.")


def _between(pairs: set[tuple[str, str]]) -> str:
    return ", and ".join(f"between {opener} and {closer}" for opener, closer in sorted(pairs))


def _connecting_subchain(wiring: Wiring, pairs_of: dict[str, set[tuple[str, str]]]) -> Iterator[Finding]:
    for actor, pairs in pairs_of.items():
        if wiring.kinds[actor] not in (ActorKind.STATIC, ActorKind.PROCESSING):
            problem = f"{actor} lies {_between(pairs)}, but is a {wiring.kinds[actor].value}"
            yield Finding(SUBCHAIN, (actor,), problem, "Switches do not nest: put one after the other.")
        elif len(pairs) > 1:
            problem = f"{actor} lies {_between(pairs)}"
            yield Finding(SUBCHAIN, (actor,), problem, "Give each pair of dynamic actors a copy of its own.")


def _single_sided(wiring: Wiring) -> Iterator[Finding]:
    for actor, kind in wiring.kinds.items():
        if kind is ActorKind.TWO_SIDED:
            static = names(dict.fromkeys(port for port in wiring.ports(actor) if port not in wiring.control_of))
            problem = f"{actor} has dynamic inputs and dynamic outputs, beside the static {static}"
            yield Finding(SINGLE_SIDED, (actor,), problem, "Split it in two, or make all of its ports dynamic.")


def _encapsulation(wiring: Wiring, pairs_of: dict[str, set[tuple[str, str]]]) -> Iterator[Finding]:
    for channel in wiring.edges:
        for inner, outer in ((channel.source, channel.sink), (channel.sink, channel.source)):
            pairs = pairs_of.get(inner.actor)
            if not pairs or pairs & pairs_of.get(outer.actor, set()):
                continue
            opener, closer = next((pair for pair in sorted(pairs) if outer.actor in pair), min(pairs))
            if outer.actor not in (opener, closer):
                problem = (
                    f"{channel} joins {inner.actor}, which lies {_between(pairs)}, to {outer.actor}, which does not"
                )
                yield Finding(
                    ENCAPSULATION, (inner.actor, outer.actor), problem, f"Pass it through {opener} or {closer}."
                )
            elif outer not in wiring.control_of:
                problem = f"{channel} joins {inner.actor}, which lies {_between(pairs)}, to the static port {outer}"
                yield Finding(ENCAPSULATION, (inner.actor, outer.actor), problem, f"List {outer} under the control.")


def _unlinked(wiring: Wiring, links: list[LinkedPorts], pairs_of: dict[str, set[tuple[str, str]]]) -> Iterator[Finding]:
    linked = {port for link in links if link.ends for port in (link.start, *link.ends)}
    for port in wiring.control_of:
        if port not in linked and port.actor not in pairs_of:
            problem = f"the dynamic port {port} is on no chain from one dynamic actor to another"
            remedy = "Dynamic tokens must leave one dynamic actor and end at the dynamic inputs of a second."
            yield Finding(SWITCH, (port.actor,), problem, remedy)


def _switches(wiring: Wiring, links: list[LinkedPorts]) -> Iterator[Finding]:
    """Checks that each switch has exactly two dynamic actors and one configuration actor, and shares none of them."""
    configurers: dict[tuple[str, str], set[str]] = defaultdict(set)
    for link in links:
        for pair in link.pairs:
            configurers[pair].add(Port.parse(wiring.control_of[link.start].source).actor)
    member_of: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for pair, actors in configurers.items():
        for actor in (*pair, *actors):
            member_of[actor].add(pair)
        if len(actors) > 1:
            problem = f"the switch {_between({pair})} is configured by {names(sorted(actors))}"
            yield Finding(SWITCH, (*pair, *sorted(actors)), problem, "Let one actor give all of its controls.")
    for actor, pairs in member_of.items():
        if len(pairs) > 1 and wiring.kinds[actor] is not ActorKind.TWO_SIDED:
            problem = f"{actor} belongs to the switches {_between(pairs)}"
            yield Finding(SWITCH, (actor,), problem, "Give each switch its own dynamic and configuration actors.")
    for actor in sorted(wiring.configurers):
        if wiring.kinds[actor] is not ActorKind.CONFIGURATION:
            problem = f"{actor} gives a control, and has dynamic ports too"
            yield Finding(SWITCH, (actor,), problem, "Move the decision into an actor of its own.")
    for channel in wiring.edges:
        if channel.delay and (channel.source in wiring.control_of or channel.sink in wiring.control_of):
            problem = f"{channel} has a dynamic port and a delay"
            remedy = "Put the delay on a static edge, or keep the value in an actor."
            yield Finding(SWITCH, (channel.source.actor, channel.sink.actor), problem, remedy)


def _symmetric_rates(wiring: Wiring, pairs_of: dict[str, set[tuple[str, str]]]) -> Iterator[Finding]:
    rate_of: dict[Port, int] = {}
    for edge, channel in zip(wiring.graph.edges, wiring.edges, strict=True):
        actors = (channel.source.actor, channel.sink.actor)
        static = [port for port in (channel.source, channel.sink) if port not in wiring.control_of]
        if rate_of.setdefault(channel.source, channel.rate) != channel.rate:
            problem = f"{channel.source} has the rates {rate_of[channel.source]} and {channel.rate} on different edges"
            yield Finding(SYMMETRIC, actors, problem, "Give them one rate, or use two ports.")
        if edge.rate not in (None, channel.rate):
            problem = f"{channel} has rate {edge.rate}, but its control gives up to {channel.rate}"
            yield Finding(SYMMETRIC, actors, problem, "Leave the rate of a dynamic edge out.")
        # A static actor fits into a chain only where its tokens come one at a time or not at all.
        if len(static) == 1 and (channel.rate > 1 or static[0].actor not in pairs_of):
            problem = f"{channel} varies in rate at one end, but {static[0]} is static"
            yield Finding(SYMMETRIC, actors, problem, f"List {static[0]} under the same control.")
