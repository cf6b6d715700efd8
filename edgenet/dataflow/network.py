"""The bipartite network graph: copies of the two sides of one bridge, joined by interface edges."""

from dataclasses import dataclass

from edgenet.dataflow import schema
from edgenet.dataflow.bridges import Bridges
from edgenet.dataflow.wiring import Channel, Finding, Wiring
from edgenet.errors import names
from edgenet.topology.brokers import BrokerAddress


class BadCut(Exception):
    def __init__(self, actors: tuple[str, ...], problem: str, remedy: str) -> None:
        self.finding = Finding("Cut", actors, problem, remedy)


@dataclass(frozen=True)
class InterfaceEdge:
    device: str
    output_port: str
    server: str
    input_port: str


@dataclass(frozen=True)
class NetworkGraph:
    settings: schema.NetworkKeys
    partition: Channel
    device_actors: tuple[str, ...]
    server_actors: tuple[str, ...]
    devices: tuple[str, ...]
    servers: tuple[str, ...]

    @property
    def edges(self) -> list[InterfaceEdge]:
        """Steps 5, 6 and 9: the partition's ports become one for each node of the other set, and are joined."""
        source, sink = self.partition.source, self.partition.sink
        return [
            InterfaceEdge(device, f"{source}[{server}]", server, f"{sink}[{device}]")
            for device in self.devices
            for server in self.servers
        ]


def build_network(wiring: Wiring, bridges: Bridges) -> NetworkGraph | None:
    """The nine steps of Edge-PRUNE, section IV-B. None for a graph that asks for no cut."""
    graph = wiring.graph
    mapped: dict[str, str] = {name: node for name in graph.actors if (node := graph.mapping_of(name).side)}
    if graph.network is None and "server" not in mapped.values():
        return None
    settings = graph.network or schema.NetworkKeys()
    safe = [channel for channel in wiring.edges if bridges.is_safe(channel)]  # Step 1.
    choices = f"It can be cut at {names(safe, 12)}." if safe else "It has no edge at which it can be cut."
    partition = _named(wiring, settings.cut, choices) if settings.cut else _mapped(wiring, mapped, safe, choices)  # 2.
    if refusal := bridges.refusal(partition):
        raise BadCut((partition.source.actor, partition.sink.actor), f"{partition} cannot be cut: {refusal}", choices)
    side = {name: "server" if bridges.is_far(partition, name) else "device" for name in graph.actors}  # 3.
    if strays := [name for name, node in mapped.items() if side[name] != node]:
        raise BadCut(tuple(strays), f"the cut at {partition} puts {names(strays)} on the other side", "Change either.")
    devices, servers = _nodes(settings.devices, "device"), _nodes(settings.servers, "server")  # 4, 7 and 8.
    if not devices or not servers or len({*devices, *servers}) < len(devices) + len(servers):
        raise BadCut((), "the network lacks devices or servers, or names a node twice", "Give each a name of its own.")
    for text in settings.brokers:
        try:
            BrokerAddress.parse(text)
        except ValueError as error:
            raise BadCut((), f"one of network.brokers {error}", "Correct it.") from None
    near, far = (tuple(name for name in side if side[name] == node) for node in ("device", "server"))
    return NetworkGraph(settings, partition, near, far, devices, servers)


def _nodes(given: int | list[str], noun: str) -> tuple[str, ...]:
    return tuple(given) if isinstance(given, list) else tuple(f"{noun}{number + 1}" for number in range(given))


def _named(wiring: Wiring, cut: str, choices: str) -> Channel:
    """By either of its ports, by both, or by the actor that it leaves."""
    ends = {end.strip() for end in cut.split("->")}
    matches = [one for one in wiring.channels if ends <= {str(one.source), str(one.sink), one.source.actor}]
    if len(matches) != 1:
        actors = tuple(dict.fromkeys(one.source.actor for one in matches))
        raise BadCut(actors, f"network.cut is {cut}, which names {len(matches) or 'no'} edges, not one", choices)
    return matches[0]


def _mapped(wiring: Wiring, mapped: dict[str, str], safe: list[Channel], choices: str) -> Channel:
    servers = {name for name, node in mapped.items() if node == "server"}
    if not servers and len(safe) != 1:
        raise BadCut((), "the network does not say where to cut: set network.cut", choices)
    # What follows an actor on the server is on the server too, unless the mapping says otherwise.
    pending = list(servers)
    while pending:
        for channel in wiring.outputs[pending.pop()]:
            if channel.sink.actor not in servers and channel.sink.actor not in mapped:
                servers.add(channel.sink.actor)
                pending.append(channel.sink.actor)
    crossing = [one for one in wiring.channels if (one.source.actor in servers) != (one.sink.actor in servers)]
    if servers and len(crossing) != 1:
        problem = f"the mapping cuts {len(crossing)} edges, not one: {names(crossing) or 'all is on the server'}"
        raise BadCut(tuple(sorted(mapped)), problem, choices)
    return (crossing or safe)[0]
