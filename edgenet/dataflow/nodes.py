"""Runs a graph in this process: all of it, or one node's side of its cut."""

import hashlib
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
from msgspec import Struct, structs

from edgenet.dataflow import schema
from edgenet.dataflow.analysis import Checked
from edgenet.dataflow.behaviours import PythonBehaviour
from edgenet.dataflow.graph import Actor, Graph
from edgenet.dataflow.interface import InputPorts, OutputPorts
from edgenet.dataflow.network import NetworkGraph
from edgenet.dataflow.runtime import ActorError, GraphRuntime
from edgenet.dataflow.wiring import Port, Wiring
from edgenet.errors import InputError, suggest

PEERS_S = 10
FLUSH_S = 60
# No user's actor can have this name.
INTERFACE = "_interface"

log = logging.getLogger("edgenet")


class Output(Struct, frozen=True, kw_only=True):
    """What an actor with no output ports returned."""

    actor: str
    # The iteration, from 0. On a server, that of the `device` whose token it came from.
    index: int
    value: Any
    node: str | None = None
    device: str | None = None


class Report(Struct, frozen=True, kw_only=True):
    duration_s: float
    firings: dict[str, int]
    busy_s: dict[str, float]
    # What its interface ports sent, read and lost.
    counts: dict[str, int]


def run(
    graph: Graph,
    *,
    count: int | None = None,
    node: str | None = None,
    on_output: Callable[[Output], None] | None = None,
) -> dict[str, list[Any]]:
    """Runs until its sources end, or for `count` iterations. With `node`, only that node's side of the cut.

    Returns what each actor with no output ports returned, other than None; or hands that to `on_output` as it comes.
    """
    outputs: dict[str, list[Any]] = {}
    GraphNode(
        Checked(graph), node, count, on_output or (lambda one: outputs.setdefault(one.actor, []).append(one.value))
    ).run()
    return outputs


class GraphNode:
    def __init__(
        self, checked: Checked, node: str | None, count: int | None, on_output: Callable[[Output], None]
    ) -> None:
        wiring, self._node, self._on_output = checked.require_sound(), node, on_output
        self._ports: InputPorts | OutputPorts | None = None
        # On a server: the device and index of the latest tokens read, as many as can be inside the graph.
        self._origins: deque[tuple[str, int]] = deque(maxlen=checked.analysis.max_tokens + 8)
        self._read = 0
        if node is not None:
            wiring = self._one_side(checked, node)
        self._runtime = GraphRuntime(wiring, self._emit, count)
        self._duration_s = 0.0

    def _one_side(self, checked: Checked, node: str) -> Wiring:
        whole, network = checked.contents, _require_node(checked, node)
        cut = self._cut = network.partition
        (edge,) = (edge for edge in whole.edges if edge.sink == str(cut.sink))
        code: Callable[..., Any]
        if node in network.devices:
            self._ports = OutputPorts(whole.name, network, node, edge_name(checked))
            kept, code = set(network.device_actors), self._ports.write
            edge = structs.replace(edge, sink=f"{INTERFACE}.token")
        else:
            self._ports = InputPorts(whole.name, network, node, edge_name(checked))
            kept, code = set(network.server_actors), self._receive
            edge = structs.replace(edge, source=f"{INTERFACE}.token")
        actors = {name: actor for name, actor in whole.actors.items() if name in kept}
        edges = [one for one in whole.edges if {Port.parse(one.source).actor, Port.parse(one.sink).actor} <= kept]
        controls: list[schema.Control] = [one for one in whole.controls if Port.parse(one.source).actor in kept]
        actors[INTERFACE] = Actor(PythonBehaviour(code, {}))
        return Wiring(replace(whole, actors=actors, edges=[*edges, edge], controls=controls))

    def _receive(self) -> Any:
        assert isinstance(self._ports, InputPorts)
        if (received := self._ports.read()) is None:
            raise StopIteration
        device, numbered = received
        with self._runtime.lock:
            self._origins.append((device, numbered.index))
            self._read += 1
        return numbered.value

    def _emit(self, actor: str, number: int, value: Any) -> None:
        behind = self._read - number
        device, index = self._origins[-behind] if 0 < behind <= len(self._origins) else (None, number)
        self._on_output(Output(actor=actor, index=index, value=value, node=self._node, device=device))

    def stop(self) -> None:
        """A server first works off the tokens that it holds."""
        self._drain() if isinstance(self._ports, InputPorts) else self._runtime.stop()

    def _drain(self) -> None:
        if isinstance(self._ports, InputPorts):
            self._ports.drain()

    def run(self, on_ready: Callable[[], None] = lambda: None) -> None:
        ports, started = self._ports, time.monotonic()

        def go_online() -> None:
            nonlocal started
            if ports:
                ports.start()
            if isinstance(ports, InputPorts):
                ports.wait_for_broker(PEERS_S)
            elif ports and (missing := ports.wait_for_servers(PEERS_S)):
                log.warning("%s: starting without %s.", self._node, ", ".join(missing))
            on_ready()
            started = time.monotonic()

        try:
            self._runtime.run(go_online, self._drain)
            if isinstance(ports, OutputPorts):
                ports.flush(FLUSH_S)
        except ActorError as error:
            if error.actor != INTERFACE or error.__cause__ is None:
                raise
            raise ActorError(self._cut.source.actor, f"to send on {self._cut}", error.__cause__) from error.__cause__
        finally:
            self._duration_s = time.monotonic() - started
            if ports:
                ports.close()

    def report(self) -> Report:
        actors = [actor for actor in self._runtime.actors.values() if actor.name != INTERFACE]
        return Report(
            duration_s=round(self._duration_s, 6),
            firings={actor.name: actor.ended for actor in actors},
            busy_s={actor.name: round(actor.busy_s, 6) for actor in actors},
            counts=dict(sorted((+self._ports.counts).items())) if self._ports else {},
        )


def edge_name(checked: Checked) -> str:
    """The same on two nodes only if they have the same actors, edges and cut."""
    graph, cut = checked.contents, checked.network and checked.network.partition
    shape = [str(cut), sorted(graph.actors), sorted((edge.source, edge.sink) for edge in graph.edges)]
    return hashlib.sha256(msgspec.json.encode(shape)).hexdigest()[:12]


def _require_node(checked: Checked, node: str) -> NetworkGraph:
    name, network = checked.contents.name, checked.network
    if network is None:
        raise InputError(f"{name}: has no nodes, because it is not cut. Set network.cut to one of its bridges.")
    if node not in (nodes := (*network.devices, *network.servers)):
        raise InputError(f"{name}: has no node {node}. {suggest(node, nodes)}")
    if not network.settings.brokers:
        raise InputError(
            f"{name}: names no broker. Add network.brokers, or pass --set network.brokers=mqtt://HOST:PORT."
        )
    return network
