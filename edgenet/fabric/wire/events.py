"""The messages that a source publishes about objects on its streams. docs/events.md explains each field."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from edgenet.fabric.wire.results import DetectedObject, PixelBox

EventKind = Literal["start", "update", "end"]
EndReason = Literal["left", "stream_lost", "stopped"]
# A stream's name with this suffix names the stream of its crops.
CROPS = "/crops"


class Event(Struct, frozen=True, kw_only=True):
    id: str
    kind: EventKind
    # Counts the messages of this id from 0.
    sequence: int = 0
    node: str = ""
    stream: str
    input: str = ""
    track: int = 0
    label: str
    confidence: float = 0.0
    sub_label: str | None = None
    sub_label_confidence: float | None = None
    zones: tuple[str, ...] = ()
    new_zones: tuple[str, ...] = ()
    visited_zones: tuple[str, ...] = ()
    box: PixelBox | None = None
    frame_size: tuple[int, int] | None = None
    start_time: str = ""
    time: str
    reason: EndReason | None = None
    snapshot_topic: str | None = None
    snapshot_file: str | None = None

    def followed(self, **changes: Any) -> "Event":
        """The next message of the same event."""
        return replace(self, **{"sequence": self.sequence + 1, "new_zones": (), **changes})


class Counts(Struct, frozen=True, kw_only=True):
    """The number of open events, in total and by label."""

    count: int
    labels: dict[str, int]


class StreamCounts(Counts, frozen=True, kw_only=True):
    is_up: bool
    zones: dict[str, Counts]


class Caption(Struct, frozen=True, kw_only=True):
    """What the model found in a preview. It travels in the JPEG file's comment, so the two never get out of step."""

    label: str | None = None
    confidence: float | None = None
    frame_size: tuple[int, int] | None = None
    objects: tuple[DetectedObject, ...] = ()
    # The movement that no box explains, and the regions that the detector was last shown.
    motion: tuple[PixelBox, ...] = ()
    regions: tuple[PixelBox, ...] = ()
