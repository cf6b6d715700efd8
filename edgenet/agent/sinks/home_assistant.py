"""Announces a source's streams to Home Assistant, and keeps their labels fresh without flooding it."""

import math
import zlib

from edgenet.agent.readers import Streams
from edgenet.agent.sinks.announced import Announced
from edgenet.agent.sinks.delivery import Delivery
from edgenet.agent.sinks.discovery import OTHERS, Discovery
from edgenet.agent.sinks.durable.lanes import EVENTS
from edgenet.agent.sinks.missed_events import MissedEvents
from edgenet.clock import now_ms
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.topology.streams import MAX_CAMERAS, has_wildcard
from edgenet.fabric.transport.client.connection import Connection
from edgenet.fabric.transport.client.network import Network
from edgenet.fabric.wire.envelopes import Publish
from edgenet.fabric.wire.messages import ENDED
from edgenet.fabric.wire.results import ANSWERED, Reason, Result, to_json
from edgenet.io_loop import Timers

# Home Assistant stores every update. These are the least gaps before a changed label, and before an unchanged label.
CHANGED_MS, SAME_MS = 500.0, 10_000.0
LOOK_MS = 100.0
# After it is told of an entity, Home Assistant takes a while to subscribe to that entity's topics.
SUBSCRIBE_MS = 2000.0


class HomeAssistant:
    def __init__(
        self,
        node: str,
        topology: Topology,
        network: Network,
        delivery: Delivery,
        streams: Streams,
        announced: Announced,
        missed: MissedEvents,
    ) -> None:
        self._announced, self._missed, self._delivery = announced, missed, delivery
        # The events that Home Assistant has missed. They wait here after its return, until it has had time to
        # subscribe.
        self._to_resend: list[tuple[str, bytes]] | None = None
        self._network, self._streams, prefix = network, streams, topology.file.outputs.discovery_prefix
        self._keys = topology.file.nodes[node].streams
        self._discovery = discovery = Discovery(topology.name, node, prefix)
        self._configs = dict([discovery.label_sensor(OTHERS, "inputs")])
        for name, stream in self._keys.items():
            self._configs.update(discovery.of_stream(name, stream))
        # For each stream with a wildcard, the topics that have a sensor of their own.
        self._cameras: dict[str, set[str]] = {
            name: set() for name, one in self._keys.items() if has_wildcard(one.topic)
        }
        # By the last level of a `latest` topic: the last label published and the newest answer, each with its time.
        self._published: dict[str, tuple[str | None, float]] = {}
        self._newest: dict[str, tuple[Result, float]] = {}
        self._repeat_ms, self._timers = math.inf, Timers(delivery.on_error)
        # Separate connections, so that a broker which refuses this topic refuses nothing else.
        self._connections = [
            Connection(broker, [f"{prefix}/status"], self._on_status, lambda: None, None, self._network.login)
            for broker in topology.brokers
        ]

    def _on_status(self, _topic: str, payload: bytes, is_retained: bool) -> None:
        if payload == b"offline":
            self._missed.went_offline(is_retained)
        elif payload == b"online":
            self.announce()
            if not is_retained:  # A retained `online` may be left from a Home Assistant that has stopped.
                self._to_resend = [*(self._to_resend or ()), *self._missed.came_online(now_ms())]

    def announce(self) -> None:
        for topic, config in self._configs.copy().items():
            self._network.retain(topic, config)
        self._announced.add(self._configs.copy())
        self._repeat_ms = now_ms() + SUBSCRIBE_MS

    def has_entity(self, topic: str) -> bool:
        """A camera under a wildcard keeps its sensor through a restart, even before the camera is heard again."""
        return topic in self._configs or any(self._discovery.is_camera_of(name, topic) for name in self._cameras)

    def hand_over(self, successor: "HomeAssistant") -> None:
        successor._to_resend = self._to_resend
        for result, _ in self._newest.copy().values():
            successor(result)

    def __call__(self, result: Result) -> None:
        if result.stream and result.stream not in self._keys:
            return
        for level in (result.stream or OTHERS, *self._camera_level(result)):
            if result.status in ANSWERED and result.outputs is None:
                self._newest[level] = result, now_ms()
            elif now_ms() - self._newest.get(level, (None, math.inf))[1] > SAME_MS:
                self._newest.pop(level, None)

    def _camera_level(self, result: Result) -> list[str]:
        """Returns the `latest` level of a wildcard's camera, if any. A camera's first result announces its sensor."""
        known = self._cameras.get(result.stream or "")
        if known is None or (result.input not in known and (len(known) >= MAX_CAMERAS or result.status == "error")):
            return []
        level = f"{result.stream}.{zlib.crc32(result.input.encode()):08x}"
        if result.input not in known:
            known.add(result.input)
            topic, config = self._discovery.label_sensor(level, result.input[-200:])
            self._configs[topic], self._repeat_ms = config, min(self._repeat_ms, now_ms() + SUBSCRIBE_MS)
            self._network.retain(topic, config)
            self._announced.add([topic])
        return [level]

    def start(self) -> None:
        for connection in self._connections:
            connection.start()
        self._timers.add(now_ms() + LOOK_MS, self._look)
        self._timers.start()

    def _look(self) -> None:
        self._timers.add(now_ms() + LOOK_MS, self._look)
        if now_ms() >= self._repeat_ms:
            self._repeat_ms, self._published = math.inf, {}
            self._streams.repeat()
            self._resend_missed()
        self._flush()

    def _resend_missed(self) -> None:
        messages, self._to_resend = self._to_resend, None
        if messages is not None and (durable := self._delivery.durable):
            for topic, payload in messages:
                durable.publish(EVENTS, topic, payload, is_late=True)
            durable.release_events()

    def stop(self) -> None:
        self._timers.stop()
        for connection in self._connections:
            connection.close()

    def _flush(self) -> None:
        problems = {name: one.problem for name, one in self._streams.states().items() if one.problem not in ("", ENDED)}
        for level, (result, _) in self._newest.copy().items():
            label, at_ms = self._published.get(level, (None, -math.inf))
            if problem := problems.get(result.stream or ""):
                # The sensor shows `unknown` at once, and `unavailable` when it expires.
                self._newest.pop(level, None)
                whose = {"node": result.node, "stream": result.stream, "reason": Reason.NO_RESULT.value}
                result, at_ms = Result(id=result.id, input="", status="dropped", detail=problem, **whose), -math.inf  # type: ignore[arg-type]
            if now_ms() - at_ms >= (SAME_MS if result.label == label else CHANGED_MS):
                self._published[level] = result.label, -math.inf if problem else now_ms()
                self._network.publish(Publish("latest", level, to_json(result)))
