"""One stream's events and pictures. Tracking runs on the delivery thread, and all else on the scenes' worker."""

import contextlib
import itertools
import math
import secrets
import threading
from collections.abc import Sequence
from functools import partial
from typing import cast

from msgspec.structs import replace

from edgenet.agent.loop import EventLoop
from edgenet.agent.scenes.snapshot_folder import SnapshotFolder
from edgenet.agent.scenes.worker import SceneWorker
from edgenet.agent.sinks.delivery import Ticket
from edgenet.bundle.pictures import Picture
from edgenet.clock import now_ms
from edgenet.errors import InputError
from edgenet.fabric.topology.schema import Events, Stream, model_name
from edgenet.fabric.wire.envelopes import Publish
from edgenet.fabric.wire.events import CROPS, Event
from edgenet.fabric.wire.results import ANSWERED, Result, to_json
from edgenet.formats.files import output_path
from edgenet.streams.tracking import pictures
from edgenet.streams.tracking.counts import counts_of
from edgenet.streams.tracking.events import EventMaker, News

PREVIEW_MS, COUNTS_MS = 1000.0, 10_000.0
# Events end when their stream is down and its last results are in; or when it has given none for so long.
GRACE_MS, SILENCE_MS = 700.0, 10_000.0


class Scene:
    def __init__(self, name: str, stream: Stream, loop: EventLoop, worker: SceneWorker, has_stills: bool) -> None:
        self._has_stills = has_stills
        self._name, self._stream, self._loop, self._worker = name, stream, loop, worker
        self._keys = keys = stream.event_keys or Events()
        self._prefix, self._numbers = secrets.token_hex(6), itertools.count(1)
        self._silence_ms = max(SILENCE_MS, 1000 * keys.max_gap_s, 3000 / (stream.max_fps or math.inf))
        self.folder: SnapshotFolder | None = None
        if keys.snapshot_folder:
            path = output_path(keys.snapshot_folder, loop.topology.folder) / name
            self.folder = SnapshotFolder(loop.node, path, keys.snapshot_folder_mb * 1e6)
        self._lock, self._is_closed = threading.Lock(), False
        # By camera, with when its last answer came.
        self._makers: dict[str, tuple[EventMaker, float]] = {}
        self._previewed_ms = -math.inf
        # A mark for each frame that may yet get a result.
        self._pending: set[object] = set()
        # The rest is the worker's own.
        self._open: dict[str, Event] = {}
        self._last_snapshot: Publish | None = None
        self._is_up, self._counted_ms = False, -math.inf

    def attach(self, ticket: Ticket, picture: object, clock_ms: float) -> None:
        on_skip, camera, mark = ticket.on_skip, ticket.camera, object()

        def skip() -> None:
            self._pending.discard(mark)
            if on_skip:
                on_skip()

        def review(result: Result) -> Result:
            result = self._review(camera, cast(Picture, picture), clock_ms, result)
            self._pending.discard(mark)
            return result

        self._pending.add(mark)
        ticket.review, ticket.on_skip = review, skip
        ticket.in_order = bool(self._stream.events)

    def _review(self, camera: str, picture: Picture, clock_ms: float, result: Result) -> Result:
        if result.status not in ANSWERED:
            return result
        with self._lock:
            if self._is_closed:
                return result
            is_due = self._stream.preview and now_ms() - self._previewed_ms >= PREVIEW_MS
            news = self._observe(camera, picture, clock_ms, result) if self._stream.events else News(result)
            if is_due and self._worker.frames.acquire(blocking=False):
                self._previewed_ms = now_ms()
                self._worker.put(partial(self._preview, picture, news.result))
        return news.result

    def _observe(self, camera: str, picture: Picture, clock_ms: float, result: Result) -> News:
        maker = (
            self._makers[camera][0]
            if camera in self._makers
            else EventMaker(self._keys, self._prefix, self._numbers, self._has_stills)
        )
        self._makers[camera], news = (maker, now_ms()), maker.observe(result, clock_ms)
        news.snapshots *= bool(self._keys.snapshots or self.folder)
        if (news.snapshots or news.crop) and self._worker.frames.acquire(blocking=False):
            self._worker.put(partial(self._illustrate, picture, news, maker))
        else:
            self._loop.counts["snapshots_lost"] += len(news.snapshots)
            maker.retake(news.snapshots)
            self._tell_later(news.events)
        return news

    def _recognise(self, maker: EventMaker, track: int, result: Result) -> None:
        if result.status in ANSWERED:
            with self._lock:
                self._tell_later(maker.recognise(track, result))

    def _tell_later(self, events: Sequence[Event]) -> None:
        """Under the lock, which keeps each event's messages in order."""
        if events:
            self._worker.put(partial(self._tell, events))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._tell_later([event for maker, _ in self._makers.values() for event in maker.end_all("stopped")])
            if self.folder:
                self._worker.put(self.folder.close)

    def repeat(self) -> None:
        """For a subscriber that has just started."""
        self._counted_ms = -math.inf
        if last := self._last_snapshot:
            self._loop.network.publish(last)

    # On the worker

    def sweep(self, is_up: bool) -> None:
        with self._lock:
            for camera, (maker, answered_ms) in list(self._makers.items()):
                if now_ms() - answered_ms > (self._silence_ms if is_up or self._pending else GRACE_MS):
                    # Silence is usual for a doorbell or a folder.
                    self._tell_later(maker.end_all("left" if is_up and self._has_stills else "stream_lost"))
                    del self._makers[camera]
        if self._stream.events and (is_up != self._is_up or now_ms() - self._counted_ms >= COUNTS_MS):
            self._is_up = is_up
            self._tell_counts()

    def _tell(self, events: Sequence[Event]) -> None:
        for event in events:
            topic = (
                self._loop.network.topic_of("snapshots", f"{self._name}/{event.id}") if self._keys.snapshots else None
            )
            file = self.folder and str(self.folder.path_of(event))
            self._loop.delivery.publish_event(replace(event, snapshot_topic=topic, snapshot_file=file))
            self._open[event.id] = event
            if event.kind == "end":
                del self._open[event.id]
        if events:
            self._tell_counts()

    def _tell_counts(self) -> None:
        self._counted_ms, counts = now_ms(), counts_of(self._open.values(), self._keys, self._is_up)
        self._loop.network.publish(Publish("counts", self._name, to_json(counts)))

    def _illustrate(self, picture: Picture, news: News, maker: EventMaker) -> None:
        """Snapshots go first, so that whoever acts on an event has its picture."""
        with contextlib.suppress(InputError):
            for best in news.snapshots:
                self._snap(best, pictures.snapshot_of(picture, best))
        self._tell(news.events)
        with contextlib.suppress(InputError):
            if (event := news.crop) and event.box and event.frame_size and self._keys.crops:
                ticket = Ticket(partial(self._recognise, maker, event.track), stream=self._name + CROPS)
                ticket.frame_time, ticket.model = event.time, model_name(self._keys.crops.model)
                data = pictures.crop_of(picture, event.box, event.frame_size)
                self._loop.take(f"{event.input}#{event.track}", data, ticket, now_ms(), is_live=True)
        self._worker.frames.release()

    def _snap(self, event: Event, data: bytes) -> None:
        if self._keys.snapshots:
            self._last_snapshot = Publish("snapshots", f"{self._name}/{event.id}", data)
            self._loop.delivery.publish_snapshot(self._last_snapshot)
        if self.folder and not self.folder.save(event, data):
            self._loop.counts["snapshots_lost"] += 1

    def _preview(self, picture: Picture, result: Result) -> None:
        with contextlib.suppress(InputError):
            if self._loop.network.connected:
                self._loop.network.publish(Publish("preview", self._name, pictures.preview_of(picture, result)))
        self._worker.frames.release()
