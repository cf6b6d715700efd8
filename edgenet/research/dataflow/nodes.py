"""Runs a graph in this process: all of it, or one node's segments of it."""

import hashlib
import itertools
import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sized
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct, structs

from edgenet.errors import InputError, suggest
from edgenet.fabric.wire.messages import PROTOCOL
from edgenet.fabric.wire.values import Numbered
from edgenet.research.dataflow import schema
from edgenet.research.dataflow.analysis import Checked, most_held
from edgenet.research.dataflow.behaviours import PythonBehaviour
from edgenet.research.dataflow.graph import Actor, Contents, Graph
from edgenet.research.dataflow.interface import Interface, OutputPorts
from edgenet.research.dataflow.network import NetworkGraph, Segment
from edgenet.research.dataflow.runtime import ActorError, GraphRuntime
from edgenet.research.dataflow.wiring import Channel, Port, Wiring

PEERS_S = 10
FLUSH_S, ANSWER_S = 60, 15
# A user's actor cannot have a name that starts with an underscore.
INTERFACE = "_interface"

log = logging.getLogger("edgenet")


class Output(Struct, frozen=True, kw_only=True):
    """What an actor with no output ports returned."""

    actor: str
    # The iteration's number, from 0. On a server, this is the number that the token had on its `device`.
    index: int
    value: Any
    node: str | None = None
    device: str | None = None


class Report(Struct, frozen=True, kw_only=True):
    duration_s: float
    firings: dict[str, int]
    busy_s: dict[str, float]
    # Counts of the tokens that the node's interface ports sent, read and lost.
    counts: dict[str, int]


def run(
    graph: Graph,
    *,
    count: int | None = None,
    node: str | None = None,
    on_output: Callable[[Output], None] | None = None,
) -> dict[str, list[Any]]:
    """Runs a graph until its sources end, or for `count` iterations. With `node`, runs only that node's segments.

    Returns the values, other than None, of each actor with no output ports. With `on_output`, passes each value to that
    function instead, as soon as the value is ready.
    """
    outputs: dict[str, list[Any]] = {}
    GraphNode(
        Checked(graph), node, count, on_output or (lambda one: outputs.setdefault(one.actor, []).append(one.value))
    ).run()
    return outputs


class _SegmentRun:
    """One segment on one node, with an actor at each cut that stands for the interface ports there."""

    def __init__(
        self,
        whole: Contents,
        segment: Segment,
        interface: Interface,
        boot: str,
        count: int | None,
        on_output: Callable[[Output], None],
    ) -> None:
        """`boot` identifies this run of a device, so that tokens from its earlier runs can be ignored."""
        self._node, self._boot, self._on_output, kept = interface.node, boot, on_output, set(segment.actors)
        self.entrance = interface.inputs[segment.entrance] if segment.entrance else None
        self.exits = {
            f"{INTERFACE}{number}": (cut, ports)
            for number, (cut, ports) in enumerate(interface.outputs.items())
            if cut.source.actor in kept
        }
        actors = {name: actor for name, actor in whole.actors.items() if name in kept}
        edges = [one for one in whole.edges if {Port.parse(one.source).actor, Port.parse(one.sink).actor} <= kept]
        ending_at = {edge.sink: edge for edge in whole.edges}
        if segment.entrance:
            actors[INTERFACE] = Actor(PythonBehaviour(self._receive, {}))
            edges.append(structs.replace(ending_at[str(segment.entrance.sink)], source=f"{INTERFACE}.token"))
        for name, (cut, ports) in self.exits.items():
            actors[name] = Actor(PythonBehaviour(partial(self._send, ports, itertools.count()), {}))
            edges.append(structs.replace(ending_at[str(cut.sink)], sink=f"{name}.token"))
        controls: list[schema.Control] = [one for one in whole.controls if Port.parse(one.source).actor in kept]
        wiring = Wiring(replace(whole, actors=actors, edges=edges, controls=controls))
        # The latest tokens that were read, without their values. The deque holds as many as the segment can.
        self._origins: deque[Numbered] = deque(maxlen=sum(most_held(wiring, one) for one in wiring.channels) + 8)
        self._read = 0
        self.runtime = GraphRuntime(wiring, self._emit, count, lambda number: self._origin(number).device or None)

    def _origin(self, number: int) -> Numbered:
        behind = self._read - number
        return self._origins[-behind] if 0 < behind <= len(self._origins) else Numbered(number, None, boot=self._boot)

    def _receive(self) -> Any:
        while self.entrance and (token := self.entrance.read()):
            # Skip an answer to an earlier run of this device.
            if token.device != self._node or token.boot == self._boot:
                with self.runtime.lock:
                    self._origins.append(structs.replace(token, value=None))
                    self._read += 1
                return token.value
        raise StopIteration

    def _send(self, ports: OutputPorts, numbers: Iterator[int], token: Any) -> None:
        with self.runtime.lock:
            origin = self._origin(next(numbers))
        ports.write(structs.replace(origin, value=token))

    def _emit(self, actor: str, number: int, value: Any) -> None:
        origin = self._origin(number)
        self._on_output(
            Output(actor=actor, index=origin.index, value=value, node=self._node, device=origin.device or None)
        )

    def drain(self) -> None:
        if self.entrance:
            self.entrance.drain()

    def run(self, on_ready: Callable[[], None]) -> None:
        try:
            self.runtime.run(on_ready, self.drain)
        except ActorError as error:
            if error.actor not in self.exits or error.__cause__ is None:
                raise
            cut, _ = self.exits[error.actor]
            raise ActorError(cut.source.actor, f"to send on {cut}", error.__cause__) from error.__cause__
        for _, ports in self.exits.values():
            ports.flush(FLUSH_S)


class GraphNode:
    def __init__(
        self, checked: Checked, node: str | None, count: int | None, on_output: Callable[[Output], None]
    ) -> None:
        wiring, self._duration_s, showing = checked.require_sound(), 0.0, threading.Lock()
        self._interface: Interface | None = None
        self._segments: list[_SegmentRun] = []

        def show(output: Output) -> None:
            with showing:
                on_output(output)

        if node is None:
            self._runtimes = [
                GraphRuntime(wiring, lambda actor, at, value: show(Output(actor=actor, index=at, value=value)), count)
            ]
            return
        network = _require_node(checked, node)
        self._interface = interface = Interface(checked.contents.name, network, node, edge_names(checked))
        boot = secrets.token_hex(4) if len(network.cuts) > 1 else ""
        own = (segment for segment in network.segments if segment.tier == network.nodes[node])
        self._segments = [
            _SegmentRun(checked.contents, segment, interface, boot, None if place else count, show)
            for place, segment in enumerate(own)
        ]
        self._runtimes = [segment.runtime for segment in self._segments]

    def stop(self) -> None:
        """Ends the run. A server first processes the tokens that it holds."""
        self._segments[0].drain() if self._segments and self._segments[0].entrance else self._runtimes[0].stop()

    def run(self, on_ready: Callable[[], None] = lambda: None) -> None:
        interface, started = self._interface, time.monotonic()

        def go_online() -> None:
            nonlocal started
            if interface:
                interface.start()
                if missing := interface.wait_for_peers(PEERS_S):
                    log.warning("%s: starting without %s.", interface.node, ", ".join(missing))
            on_ready()
            started = time.monotonic()

        try:
            self._run_segments(interface, go_online) if interface else self._runtimes[0].run(go_online)
        finally:
            self._duration_s = time.monotonic() - started
            if interface:
                interface.close()

    def _run_segments(self, interface: Interface, on_ready: Callable[[], None]) -> None:
        """Runs the first segment on this thread, which gets Ctrl-C. The others start before it, and end after it."""
        first, *later = self._segments
        failures: list[BaseException] = []

        def run(segment: _SegmentRun, ready: threading.Event) -> None:
            try:
                segment.run(ready.set)
            except BaseException as error:
                failures.append(error)
                self.stop()
            ready.set()

        threads = []
        try:
            for segment in later:
                threads.append(threading.Thread(target=run, args=(segment, ready := threading.Event()), daemon=True))
                threads[-1].start()
                ready.wait()
            if not failures:
                first.run(on_ready)
                self._await_answers(interface, failures)
        finally:
            for segment, thread in zip(later, threads, strict=False):
                segment.drain()
                thread.join()
        if failures:
            raise failures[0]

    def _await_answers(self, interface: Interface, failures: Sized) -> None:
        """On a device that has ended, waits for its last iteration to return, as long as answers keep arriving."""
        first, *later = self._segments
        if first.entrance or all(ports.is_cut_off for _, ports in first.exits.values()):
            return
        last = min(first.runtime.actors[name].ended for name in first.exits) - 1

        def reached() -> list[int]:
            return [one.entrance.latest.get(interface.node, ("", -1))[1] for one in later if one.entrance]

        with interface.changed:
            while min(before := reached(), default=last) < last and not failures:
                if not interface.changed.wait_for(lambda: reached() != before, ANSWER_S):
                    return

    def report(self) -> Report:
        actors = [one for runtime in self._runtimes for one in runtime.actors.values() if one.name[0] != INTERFACE[0]]
        return Report(
            duration_s=round(self._duration_s, 6),
            firings={actor.name: actor.ended for actor in actors},
            busy_s={actor.name: round(actor.busy_s, 6) for actor in actors},
            counts=dict(sorted((+self._interface.counts).items())) if self._interface else {},
        )


def edge_names(checked: Checked) -> dict[Channel, str]:
    """Names each cut for topics. Two nodes get the same names only if their protocol, actors, edges and cuts match."""
    graph, segments = checked.contents, checked.network.segments if checked.network else ()
    shape: list[object] = [PROTOCOL, sorted(graph.actors), sorted((edge.source, edge.sink) for edge in graph.edges)]
    if len(segments) > 2:
        shape.append(sorted((str(one.entrance), one.tier) for one in segments))
    cuts = (segment.entrance for segment in segments if segment.entrance)
    return {cut: hashlib.sha256(msgspec.json.encode([str(cut), *shape])).hexdigest()[:12] for cut in cuts}


def _require_node(checked: Checked, node: str) -> NetworkGraph:
    name, network = checked.contents.name, checked.network
    if network is None:
        raise InputError(f"{name}: has no nodes, because it is not cut. Set network.cut to one of its bridges.")
    if node not in network.nodes:
        raise InputError(f"{name}: has no node {node}. {suggest(node, network.nodes)}")
    if not network.settings.brokers:
        raise InputError(
            f"{name}: names no broker. Add network.brokers, or pass --set network.brokers=mqtt://HOST:PORT."
        )
    return network
