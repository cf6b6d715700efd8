"""What the fleet's cameras show: each stream's newest boxes, the recent events, and any pictures that are allowed."""

import contextlib
import io
import itertools
import math
import secrets
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping

import msgspec
from msgspec import Struct
from PIL import Image

from edgenet.agent.control.operator import Operator
from edgenet.clock import now_ms
from edgenet.fabric.transport.client.connection import Connection
from edgenet.fabric.wire.events import Caption, Counts, Event
from edgenet.fabric.wire.messages import State
from edgenet.fabric.wire.results import ANSWERED, Result
from edgenet.fabric.wire.topics import TopicKind

MAX_EVENTS, MAX_EVENT_BYTES, MAX_OBJECTS = 100, 64 << 10, 300
# A page may ask for a preview just as it is replaced.
KEPT_PREVIEWS = 3
# If results still come this long after the last preview, previews have been turned off.
STALE_MS = 5000.0
_UNREADABLE = (msgspec.DecodeError, OSError, ValueError, KeyError, RecursionError, Image.DecompressionBombError)


class SceneView(Struct):
    node: str
    stream: str
    # Why the stream is not live. Empty if it is.
    problem: str
    zones: dict[str, list[tuple[float, float]]]
    caption: Caption | None
    # A key for `SceneMonitor.picture`, and the picture's width and height.
    picture: str | None = None
    picture_size: tuple[int, int] | None = None


class EventView(Struct):
    # The event's last message.
    event: Event
    picture: str | None
    # Also false if the event's end was missed: its node has restarted, or has since reported no open events.
    is_open: bool


class SceneMonitor:
    def __init__(self, operator: Operator, with_pictures: bool) -> None:
        self._operator, self._lock = operator, threading.Lock()
        kinds: list[TopicKind] = ["counts", "snapshots", "preview"] if with_pictures else ["counts"]
        filters = [operator.topics.of("+", "events"), *(operator.topics.of("+", kind, "#") for kind in kinds)]
        # Separate connections, so that gossip never waits behind pictures, and an ACL can refuse just these topics.
        self.connections = [
            Connection(broker, filters, self._hear, lambda: None, None, operator.login)
            for broker in operator.topology.brokers
        ]
        self._keys = map(f"{secrets.token_hex(4)}-{{}}.jpg".format, itertools.count())
        self._pictures: dict[str, bytes] = {}
        self.picture = self._pictures.get
        # By node and stream.
        self._captions: dict[tuple[str, str], Caption] = {}
        self._previews = defaultdict[tuple[str, str], deque[tuple[Caption, str, tuple[int, int]]]](deque)
        self._previewed_ms: dict[tuple[str, str], float] = {}
        # By id, the newest last.
        self._events: OrderedDict[str, Event] = OrderedDict()
        # For each open event, the boot id of its node.
        self._boots: dict[str, str] = {}
        self._snapshots: OrderedDict[str, str] = OrderedDict()

    def _is_stream(self, node: str, stream: str) -> bool:
        return (state := self._operator.states.get(node)) is not None and stream in state.streams

    def add_result(self, node: str, result: Result) -> None:
        if result.stream and result.status in ANSWERED and self._is_stream(node, result.stream):
            if now_ms() - self._previewed_ms.get((node, result.stream), math.inf) > STALE_MS:
                self._forget_previews(node, result.stream)
            objects = (result.objects or ())[:MAX_OBJECTS]
            self._captions[node, result.stream] = Caption(
                label=result.label, confidence=result.confidence, frame_size=result.frame_size, objects=objects
            )

    def _forget_previews(self, node: str, stream: str) -> None:
        with self._lock:
            del self._previewed_ms[node, stream]
            for _, key, _ in self._previews.pop((node, stream), ()):
                del self._pictures[key]

    def _hear(self, topic: str, payload: bytes, is_retained: bool) -> None:
        if is_retained or not (address := self._operator.topics.parse(topic)):
            return
        stream, _, id = address.rest.partition("/")
        with self._lock, contextlib.suppress(*_UNREADABLE):
            if address.kind == "events" and len(payload) <= MAX_EVENT_BYTES:
                self._add_event(msgspec.json.decode(payload, type=Event))
            elif address.kind == "counts" and not msgspec.json.decode(payload, type=Counts).count:
                for event in self._events.values():
                    if (event.node, event.stream) == (address.node, stream):
                        self._boots.pop(event.id, None)
            elif address.kind == "snapshots":
                self._add_snapshot(id, payload)
            elif address.kind == "preview" and self._is_stream(address.node, stream):
                self._previewed_ms[address.node, stream] = now_ms()
                self._add_preview(self._previews[address.node, stream], payload)

    def _add_event(self, event: Event) -> None:
        if event.sequence >= self._events.get(event.id, event).sequence:  # Each broker delivers a copy.
            self._events[event.id] = event
            if state := self._operator.states.get(event.node):
                self._boots[event.id] = state.boot
        if len(self._events) > MAX_EVENTS:
            self._boots.pop(self._events.popitem(last=False)[0], None)

    def _add_snapshot(self, id: str, data: bytes) -> None:
        self._pictures.pop(self._snapshots.get(id, ""), None)
        self._snapshots[id] = self._keep(data)
        if len(self._snapshots) > MAX_EVENTS:
            del self._pictures[self._snapshots.popitem(last=False)[1]]

    def _add_preview(self, kept: deque[tuple[Caption, str, tuple[int, int]]], data: bytes) -> None:
        with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
            kept.append((msgspec.json.decode(image.info["comment"], type=Caption), self._keep(data), image.size))
        if len(kept) > KEPT_PREVIEWS:
            del self._pictures[kept.popleft()[1]]

    def _keep(self, data: bytes) -> str:
        self._pictures[key := next(self._keys)] = data
        return key

    def scenes(self, statuses: Mapping[str, str], online: Mapping[str, State]) -> list[SceneView]:
        """Returns a view of each stream. An offline node's streams are still listed, with their last pictures."""
        views = []
        with self._lock:
            for node, keys in self._operator.topology.file.nodes.items():
                last = self._operator.states.get(node)
                for name in last.streams if last else keys.streams:
                    problem = online[node].streams[name].problem if node in online else f"its node is {statuses[node]}"
                    events = name in keys.streams and keys.streams[name].event_keys
                    kept = self._previews.get((node, name))
                    shown = kept[-1] if kept else (self._captions.get((node, name)), None, None)
                    views.append(SceneView(node, name, problem, events.zones if events else {}, *shown))
        return views

    def events(self, online: Mapping[str, State]) -> list[EventView]:
        def is_open(event: Event) -> bool:
            return event.kind != "end" and event.node in online and online[event.node].boot == self._boots.get(event.id)

        with self._lock:
            return [EventView(one, self._snapshots.get(id), is_open(one)) for id, one in reversed(self._events.items())]
