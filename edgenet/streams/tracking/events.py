"""Turns one camera's results, in the order of their frames, into events."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from edgenet.bundle.labels import is_among
from edgenet.fabric.topology.schema import Events
from edgenet.fabric.wire.events import Crossing, EndReason, Event
from edgenet.fabric.wire.results import Result
from edgenet.model.tasks.boxes import Array
from edgenet.streams.tracking.boxes import BoxTracker
from edgenet.streams.tracking.filters import is_allowed
from edgenet.streams.tracking.labels import LabelTracker
from edgenet.streams.tracking.lines import LineState
from edgenet.streams.tracking.tracks import Sighting, Track, Tracker
from edgenet.streams.tracking.zones import ZoneState

# The default of `min_stay_s`.
OBJECT_STAY_S, LABEL_STAY_S = 0.25, 1.0
# The assumed gap between frames that have no time of their own, or whose time goes back when a file loops.
FRAME_S = 0.1
# Separate pictures that are further apart than this, and than `max_gap_s`, show different visits.
VISIT_GAP_S = 10.0
# A frame replaces an event's snapshot if it is BETTER times as good. It must wait the gap, unless the event has
# changed.
BETTER, SNAPSHOT_GAP_S = 1.15, 2.0
# The time between an object's first two crops. It then grows, so that a parked car costs next to nothing.
CROP_GAP_S, CROP_GAP_GROWTH = 0.3, 1.5
# An event changes its label only when another label's total score is this many times as high.
LEAD = 1.2
# The most crossings that a track keeps while it has no event.
MAX_UNTOLD = 64


@dataclass
class News:
    """The events, snapshots and crop that one frame has produced."""

    # The frame's result, with a `track` for each object.
    result: Result
    events: list[Event] = field(default_factory=list)
    # The events for which this frame is the best so far, each with its box in this frame.
    snapshots: list[Event] = field(default_factory=list)
    # The event whose object should be cropped for the second model.
    crop: Event | None = None


@dataclass
class _TrackState:
    """The event state of one track. `event` is set once the track meets the user's conditions."""

    zone_state: ZoneState
    line_state: LineState
    start_time: str
    # The crossings that no message has told of yet.
    crossed: deque[Crossing] = field(default_factory=lambda: deque(maxlen=MAX_UNTOLD))
    # The last message, with the newest box and time.
    event: Event | None = None
    quality: float = 0.0
    snapshot_s: float = -math.inf
    crop_due_s: float = -math.inf
    crops: int = 0
    # By the second model's label: the sum of its confidences.
    names: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


class EventMaker:
    def __init__(self, keys: Events, prefix: str, numbers: Iterator[int], has_stills: bool = False) -> None:
        """An event's id is `prefix` and one of the `numbers`. Stills are separate pictures, not a video's frames."""
        self._keys, self._prefix, self._numbers, self._has_stills = keys, prefix, numbers, has_stills
        self._tracker: Tracker | None = None
        self._has_boxes = False
        self._frame_size: tuple[int, int] | None = None
        self._states: dict[int, _TrackState] = {}
        self._now_s, self._last_ms = 0.0, math.inf

    def observe(
        self, result: Result, clock_ms: float, is_confirmed: Sequence[bool] = (), looks: Array | None = None
    ) -> News:
        """Takes one frame's result, which must have an answer. The last two have an entry for each object."""
        news, keys, has_boxes = News(result), self._keys, result.objects is not None
        gap_s = (clock_ms - self._last_ms) / 1000 if clock_ms > self._last_ms else FRAME_S
        self._now_s, self._last_ms = self._now_s + gap_s, clock_ms
        if self._has_stills and gap_s > max(VISIT_GAP_S, keys.max_gap_s):
            news.events += self.end_all("left")
        if self._frame_size not in (None, result.frame_size) and result.frame_size:
            # Places in pixels no longer hold. Stills may be crops, whose size changes within one visit.
            news.events += [] if self._has_stills else self.end_all("stream_lost")
            for state in self._states.values():
                state.line_state = LineState(keys.lines)
        self._frame_size = result.frame_size
        if self._tracker is None or has_boxes != self._has_boxes:  # A model of the other kind has been pushed.
            news.events += self.end_all("stopped")
            self._has_boxes = has_boxes
            kind = BoxTracker if has_boxes else LabelTracker
            self._tracker = kind(self._numbers, keys.min_score, self._min_stay_s, keys.max_gap_s)
        objects, size = result.objects or (), result.frame_size or (0, 0)
        kept = [at for at, one in enumerate(objects) if not (keys.masks or keys.sizes) or is_allowed(one, keys, size)]
        sightings = [Sighting(objects[at]["label"], objects[at]["confidence"], objects[at]["box"]) for at in kept]
        for place, at in enumerate(kept):
            look = None if looks is None else looks[at]
            sightings[place] = sightings[place]._replace(is_confirmed=not is_confirmed or is_confirmed[at], look=look)
        if not has_boxes and result.label is not None:
            sightings = [Sighting(result.label, result.confidence or 0.0)]
        tracks, ended = self._tracker.update(sightings, self._now_s, size)
        for track in ended:
            news.events += self._end(track.number, "left")
        seen = [track for track in dict.fromkeys(tracks) if track]
        for track in seen:
            self._follow(track, result, news)
        news.crop = self._next_crop([self._states[track.number] for track in seen])
        if objects:
            numbers = {at: own.number for at, own in zip(kept, tracks, strict=True) if own}
            tracked = (one | {"track": numbers[at]} if at in numbers else one for at, one in enumerate(objects))
            news.result = replace(result, objects=tuple(tracked))
        return news

    @property
    def _min_stay_s(self) -> float:
        if self._keys.min_stay_s is not None:
            return self._keys.min_stay_s
        if self._has_stills:  # A doorbell sends one picture, so no second picture can confirm an object.
            return 0.0
        return OBJECT_STAY_S if self._has_boxes else LABEL_STAY_S

    def _follow(self, track: Track, result: Result, news: News) -> None:
        keys, time = self._keys, result.frame_time or ""
        if not (state := self._states.get(track.number)):
            state = self._states[track.number] = _TrackState(ZoneState(keys.zones), LineState(keys.lines), time)
        if result.frame_size:
            state.zone_state.see(track.last, result.frame_size, self._now_s)
            state.crossed += state.line_state.see(track.last, result.frame_size)
        zones, before, label = state.zone_state.zones, state.event, track.label
        is_wanted = is_among(label, keys.labels)
        if before and not (is_wanted and track.votes[label] > LEAD * track.votes[before.label]):
            label = before.label
        now: dict[str, Any] = {"label": label, "confidence": round(track.best[label], 4), "zones": zones, "time": time}
        now |= {"input": result.input, "frame_size": result.frame_size, "box": result.frame_size and track.last.box}
        if before is None:
            is_there = not keys.required_zones or not set(zones).isdisjoint(keys.required_zones)
            if not (is_wanted and is_there and track.is_confirmed and track.has_stayed(self._min_stay_s)):
                return
            whose: dict[str, Any] = {"node": result.node, "stream": result.stream, "track": track.number}
            whose |= {"id": f"{self._prefix}-{track.number}", "start_time": state.start_time}
            state.event = Event(
                kind="start", new_zones=zones, visited_zones=zones, crossed=tuple(state.crossed), **whose, **now
            )
        elif state.crossed or (label, zones) != (before.label, before.zones):
            new = tuple(zone for zone in zones if zone not in before.zones)
            visited = tuple(dict.fromkeys((*before.visited_zones, *zones)))
            state.event = before.followed(
                kind="update", new_zones=new, visited_zones=visited, crossed=tuple(state.crossed), **now
            )
        else:
            state.event = replace(before, **now)
        state.crossed.clear()
        is_news = before is None or state.event.sequence > before.sequence
        if is_news:
            news.events.append(state.event)
        quality = _quality(track.last, state.event)
        if quality > BETTER * state.quality and (is_news or self._now_s - state.snapshot_s >= SNAPSHOT_GAP_S):
            state.quality, state.snapshot_s = quality, self._now_s
            news.snapshots.append(state.event)

    def retake(self, snapshots: list[Event]) -> None:
        """Called for snapshots that could not be made, so that a later frame replaces them."""
        for event in snapshots:
            self._states[event.track].quality = 0.0

    def _next_crop(self, seen: list[_TrackState]) -> Event | None:
        """Chooses at most one crop for each frame, so that a crowd cannot overload the node."""
        if not ((keys := self._keys.crops) and self._has_boxes):
            return None
        due = [one for one in seen if one.event and is_among(one.event.label, keys.labels)]
        if not (state := min(due, key=lambda one: one.crop_due_s, default=None)) or state.crop_due_s > self._now_s:
            return None
        state.crop_due_s = self._now_s + CROP_GAP_S * CROP_GAP_GROWTH**state.crops
        return state.event

    def recognise(self, track: int, result: Result) -> list[Event]:
        """Takes the second model's answer for a crop. The label with the most confidence over all crops wins."""
        if not ((state := self._states.get(track)) and (before := state.event) and (keys := self._keys.crops)):
            return []
        state.crops += 1
        if result.label is None:
            return []
        state.names[result.label] += result.confidence or 0.0
        best, total = max(state.names.items(), key=lambda one: one[1])
        if before.sub_label and total <= LEAD * state.names[before.sub_label]:
            best, total = before.sub_label, state.names[before.sub_label]
        if before.sub_label is None and total / state.crops < keys.min_score:
            return []
        now = {"sub_label": best, "sub_label_confidence": round(total / state.crops, 4)}
        state.event = replace(before, **now) if best == before.sub_label else before.followed(kind="update", **now)
        return [state.event] if best != before.sub_label else []

    def end_all(self, reason: EndReason) -> list[Event]:
        self._tracker = None
        return [event for track in list(self._states) for event in self._end(track, reason)]

    def _end(self, track: int, reason: EndReason) -> list[Event]:
        state = self._states.pop(track, None)
        return [state.event.followed(kind="end", reason=reason)] if state and state.event else []


def _quality(sighting: Sighting, event: Event) -> float:
    """Rates a snapshot. Prefers a confident, large object that is fully in view, and above all one in a zone."""
    is_cut_off = event.frame_size and min(*sighting.box[:2], *map(int.__sub__, event.frame_size, sighting.box[2:])) < 2
    return sighting.score * sighting.size * (0.5 if is_cut_off else 1) * (4 if event.zones else 1)
