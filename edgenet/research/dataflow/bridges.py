"""Where a graph may be cut: the edges on which a lost token costs one iteration and puts nothing out of step."""

import networkx as nx

from edgenet.errors import names
from edgenet.research.dataflow.wiring import Channel, Wiring


def directed(wiring: Wiring) -> "nx.DiGraph[str]":
    graph: nx.DiGraph[str] = nx.DiGraph()
    graph.add_nodes_from(wiring.graph.actors)
    graph.add_edges_from((channel.source.actor, channel.sink.actor) for channel in wiring.channels)
    return graph


class Bridges:
    """Finds the bridges of a graph, and decides which of them may be cut. The graph must be connected."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._links: nx.MultiGraph[str] = nx.MultiGraph()
        self._links.add_nodes_from(wiring.graph.actors)
        for channel in wiring.channels:
            self._links.add_edge(channel.source.actor, channel.sink.actor, channel)
        self._spans = {frozenset(pair) for pair in nx.bridges(self._links)}
        # In a depth-first tree, one side of a bridge is the subtree below it, which is a slice of the visiting order.
        tree = nx.dfs_tree(self._links, next(iter(wiring.graph.actors)))
        self._order = list(tree)
        self._place = {actor: place for place, actor in enumerate(self._order)}
        self._size = dict.fromkeys(self._order, 1)
        for actor in reversed(self._order):
            self._size[actor] += sum(self._size[child] for child in tree[actor])
        # A cycle with no inputs runs by itself on its initial tokens, so it counts as a source too.
        groups = nx.condensation(directed(wiring))
        self._sources = [min(groups.nodes[group]["members"]) for group, degree in groups.in_degree() if not degree]

    def is_far(self, bridge: Channel, actor: str) -> bool:
        lower = max(bridge.source.actor, bridge.sink.actor, key=self._place.__getitem__)
        is_below = 0 <= self._place[actor] - self._place[lower] < self._size[lower]
        return is_below == (lower == bridge.sink.actor)

    def is_bridge(self, channel: Channel) -> bool:
        return frozenset((channel.source.actor, channel.sink.actor)) in self._spans

    def is_safe(self, channel: Channel) -> bool:
        return self.is_bridge(channel) and self.refusal(channel) is None

    def refusal(self, channel: Channel) -> str | None:
        """Returns the reason why the graph cannot be cut at this channel, or None if it can."""
        if not self.is_bridge(channel):
            others = nx.restricted_view(self._links, [], [(channel.source.actor, channel.sink.actor, channel)])
            way = nx.shortest_path(others, channel.source.actor, channel.sink.actor)
            through = f"through {names(way[1:-1])}" if len(way) > 2 else "by another edge"
            return f"it is no bridge: its ends are also joined {through}, so a loss would put the two ways out of step"
        if channel.is_control or {channel.source, channel.sink} & self._wiring.control_of.keys():
            return "only an edge between static ports can be cut"
        if channel.rate != 1:
            return f"its rate is {channel.rate}, but an interface port moves single tokens. Send the batch as one"
        if channel.delay:
            return "it has a delay, and an interface edge holds no initial tokens"
        if source := next((actor for actor in self._sources if self.is_far(channel, actor)), None):
            return f"its far side joins it with the source {source}, so one lost token would misalign the two for good"
        return None
