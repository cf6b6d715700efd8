"""Publishes and saves what a stream's scene gives: events, counts, snapshots and previews."""

from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from edgenet.agent.sinks.crossings import CrossingTotals
from edgenet.agent.sinks.delivery import Delivery
from edgenet.agent.sinks.snapshot_folder import SnapshotFolder
from edgenet.fabric.topology.schema import Events, Stream
from edgenet.fabric.transport.client.network import Network
from edgenet.fabric.wire.envelopes import Publish
from edgenet.fabric.wire.results import to_json
from edgenet.formats.files import output_path
from edgenet.streams.actions import Announcement, Drawing, Preview, Snapshot


class SceneOutputs:
    def __init__(
        self,
        node: str,
        name: str,
        stream: Stream,
        base: Path,
        network: Network,
        delivery: Delivery,
        counts: Counter[str],
        crossings: CrossingTotals,
    ) -> None:
        """A relative snapshot folder starts from `base`."""
        self._name, self._network, self._delivery, self._counts = name, network, delivery, counts
        self._crossings = crossings
        self._keys = keys = stream.event_keys or Events()
        self._last_snapshot: Publish | None = None
        self.folder: SnapshotFolder | None = None
        if keys.snapshot_folder:
            path = output_path(keys.snapshot_folder, base) / name
            self.folder = SnapshotFolder(node, path, keys.snapshot_folder_mb * 1e6)

    def announce(self, announcement: Announcement) -> None:
        if any(event.crossed for event in announcement.events):
            self._crossings.save()
        for event in announcement.events:
            topic = self._network.topic_of("snapshots", f"{self._name}/{event.id}") if self._keys.snapshots else None
            file = self.folder and str(self.folder.path_of(event))
            self._delivery.publish_event(replace(event, snapshot_topic=topic, snapshot_file=file))
        self._network.publish(Publish("counts", self._name, to_json(announcement.counts)))

    def show(self, drawing: Drawing, data: bytes) -> None:
        """Publishes a preview or a snapshot. A crop is not published: it only goes to the stream's second model."""
        if isinstance(drawing, Preview):
            self._network.publish(Publish("preview", self._name, data))
        elif isinstance(drawing, Snapshot):
            if self._keys.snapshots:
                self._last_snapshot = Publish("snapshots", f"{self._name}/{drawing.event.id}", data)
                self._delivery.publish_snapshot(self._last_snapshot)
            if self.folder and not self.folder.save(drawing.event, data):
                self._counts["snapshots_lost"] += 1

    def repeat_snapshot(self) -> None:
        """Publishes the last snapshot again, for a subscriber that has just started."""
        if last := self._last_snapshot:
            self._network.publish(last)

    def close(self) -> None:
        self._crossings.wait()
        if self.folder:
            self.folder.close()
