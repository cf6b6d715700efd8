"""Announces a source's streams to Home Assistant as sensors, and keeps their values fresh without flooding it."""

import math
import threading
from collections.abc import Iterable

import msgspec

from edgenet.clock import now_ms
from edgenet.release import VERSION
from edgenet.transport.client.network import Network
from edgenet.wire.envelopes import Publish
from edgenet.wire.results import Result, to_json
from edgenet.wire.topics import Topics, discovery_id

# Home Assistant stores every change. A new label is told this soon after the last, and the same one this late.
CHANGED_MS, SAME_MS = 500.0, 10_000.0
LOOK_S = 0.1
# The last value is repeated, so a sensor that hears nothing for so long belongs to a node that has gone.
EXPIRE_S = 30
# Stands for the inputs that come from no stream. No stream's name starts with _.
OTHERS = "_inputs"


class HomeAssistant:
    def __init__(self, network: Network, fleet: str, node: str, prefix: str, streams: Iterable[str]) -> None:
        self._network, self._topics, self._node = network, Topics(fleet), node
        self._configs = {
            f"{self._topics.discovery(prefix, node)}/{discovery_id(name)}/config": self._config(name)
            for name in (*streams, OTHERS)
        }
        self._told: dict[str, tuple[str | None, float]] = {}
        self._newest: dict[str, Result] = {}
        self._stopped = threading.Event()

    def _config(self, stream: str) -> bytes:
        topics, node = self._topics, self._node
        device, latest = topics.device_id(node), topics.of(node, "latest", stream)
        config = {
            "name": "inputs" if stream == OTHERS else stream,
            "unique_id": f"{device}_{discovery_id(stream)}",
            "state_topic": latest,
            "value_template": "{{ value_json.label }}",
            "json_attributes_topic": latest,
            "availability_topic": topics.of(node, "status"),
            "expire_after": EXPIRE_S,
            "icon": "mdi:image-search",
            "device": {"identifiers": [device], "name": f"{topics.fleet} {node}", "sw_version": VERSION},
            "origin": {"name": "edgenet", "sw_version": VERSION},
        }
        return msgspec.json.encode(config)

    def announce(self) -> None:
        for topic, config in self._configs.items():
            self._network.retain(topic, config)

    def withdraw(self, successor: "HomeAssistant | None") -> None:
        if successor:
            successor._newest.update(self._newest)
        for topic in self._configs.keys() - (successor._configs if successor else {}).keys():
            self._network.retain(topic, b"")

    def __call__(self, result: Result) -> None:
        if result.label is not None or result.status == "unknown":
            self._newest[result.stream or OTHERS] = result

    def run(self) -> None:
        while not self._stopped.wait(LOOK_S):
            self._flush()

    def stop(self) -> None:
        self._stopped.set()

    def _flush(self) -> None:
        for stream, result in list(self._newest.items()):
            label, at_ms = self._told.get(stream, (None, -math.inf))
            if now_ms() - at_ms >= (SAME_MS if result.label == label else CHANGED_MS):
                self._told[stream] = result.label, now_ms()
                self._network.publish(Publish("latest", stream, to_json(result)))
