"""Who meets on which brokers, in a topology or in a cut graph."""

from collections.abc import Sequence
from pathlib import Path

from edgenet.dataflow.analysis import Checked
from edgenet.dataflow.files import is_graph_file, read_graph
from edgenet.errors import InputError
from edgenet.topology.brokers import BrokerAddress
from edgenet.topology.load import load_topology


def parties_of(file: str, settings: Sequence[str]) -> tuple[str, list[BrokerAddress], list[str]]:
    """The name in topics, the brokers, and the nodes."""
    if not is_graph_file(Path(file).expanduser()):
        topology, _ = load_topology(file, settings)
        return topology.name, topology.brokers, topology.nodes
    graph = read_graph(file, settings)
    checked = Checked(graph)
    checked.require_sound()
    if not (network := checked.network):
        raise InputError(f"{file}: is not cut between nodes, so it needs no broker.")
    return graph.name, list(map(BrokerAddress.parse, network.settings.brokers)), [*network.devices, *network.servers]
