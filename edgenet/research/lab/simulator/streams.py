"""`edgenet simulate --streams`: plays the topology's own streams, each through its model, with events and crops."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from functools import partial
from statistics import median

from msgspec import Struct
from msgspec.structs import replace

from edgenet.bundle.inputs import InputSet
from edgenet.bundle.manifest import Bundle
from edgenet.errors import InputError
from edgenet.fabric.core import events as ev
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.topology.schema import Stream, model_name
from edgenet.fabric.topology.stream_models import Fitted, open_stream_models
from edgenet.fabric.topology.streams import expanded_url, kind_of
from edgenet.fabric.wire.events import CROPS, Event
from edgenet.fabric.wire.results import ANSWERED, Result
from edgenet.formats.files import expanded
from edgenet.research.lab.simulator.recorded import RecordedBoard, RecordedFleet
from edgenet.research.lab.simulator.recording import Recording
from edgenet.streams.tracking.events import EventMaker
from edgenet.streams.tracking.pictures import crop_of

# For a folder of frames, unless `max_fps` says otherwise.
FOLDER_FPS = 10.0
_EPOCH = datetime.fromtimestamp(0, timezone.utc)


class StreamFigures(Struct):
    node: str
    stream: str
    model: str
    frames: int
    skipped: int
    statuses: dict[str, int]
    p50_ms: float | None
    # Of the frames' stages, by node.
    stages_run: dict[str, int]
    events: int


class StreamsReport(Struct):
    mode: str
    streams: list[StreamFigures]
    events: list[Event]
    warnings: list[str]


@dataclass(eq=False)
class _Camera:
    node: str
    name: str
    # By name; empty for the fleet's.
    model: str
    frames: int = 0
    skipped: int = 0
    results: list[Result] = field(default_factory=list)
    # Results are tracked in the order of their frames.
    ahead: dict[int, Callable[[], None]] = field(default_factory=dict)
    # For each life of its node, the results of earlier lives.
    before: dict[RecordedBoard, int] = field(default_factory=dict)


@dataclass
class _Ticket:
    camera: _Camera
    on_answer: Callable[[Result], None]


class StreamSimulation(RecordedFleet):
    def __init__(self, topology: Topology, bundle: Bundle, count: int | None, seed: int) -> None:
        """Each stream plays once, or for `count` frames."""
        streams = [(node, *one) for node, keys in topology.file.nodes.items() for one in keys.streams.items()]
        if not streams:
            raise InputError(f"--streams: {topology.title} has no streams.")
        footage = [_footage(topology, *one) for one in streams]
        for name in (name for node in topology.sources for name in topology.streams_without_model(node)):
            raise InputError(f"--streams: the stream {name} has no model. Pass --set model=BUNDLE.")
        fitted = {"": Fitted(topology, bundle)} | open_stream_models(topology)
        self._ids = {name: one.bundle.model_id for name, one in fitted.items()}
        # Each frame and crop, by its node, stream and name.
        self._files: dict[str, Callable[[], bytes]] = {}
        by_id = {one.bundle.model_id: one for one in reversed(fitted.values())}
        self._recordings = {id: Recording(one.bundle, lambda key: self._files[key]()) for id, one in by_id.items()}
        models = [(by_id[id].topology, self._recordings[id]) for id in dict.fromkeys(self._ids.values())]
        self._cameras: dict[tuple[str, str], _Camera] = {}
        self._makers: dict[_Camera, EventMaker] = {}
        self._events, self._warnings, self._open = list[Event](), list[str](), 0
        super().__init__(models, seed, {name: id for name, id in self._ids.items() if name})
        for place, ((node, name, keys), frames) in enumerate(zip(streams, footage, strict=True)):
            camera = self._cameras[node, name] = _Camera(node, name, model_name(keys.model))
            if keys.event_keys:
                self._makers[camera] = EventMaker(keys.event_keys, f"{node}-{name}", itertools.count(1))
            if keys.crop_keys:
                self._cameras[node, name + CROPS] = _Camera(node, name + CROPS, model_name(keys.crop_keys.model))
            fps = frames.fps or keys.max_fps or FOLDER_FPS
            self._open += 1
            played = enumerate(itertools.islice(itertools.cycle(frames.in_order), count or len(frames.names)))
            share = min(1.0, (keys.max_fps or fps) / fps)
            kept = ((1000 * at / fps, one) for at, one in played if not at or int(at * share) > int((at - 1) * share))
            # Cameras are not in step with each other.
            self._play(camera, frames, kept, self.start_ms + 1000 / fps * place / len(streams))

    def run(self) -> StreamsReport:
        try:
            self.run_until(lambda: not self._open)
        finally:
            for recording in self._recordings.values():
                recording.save()
        self._events += [event for maker in self._makers.values() for event in maker.end_all("stream_lost")]
        return StreamsReport(
            "simulated", list(map(self._figures, self._cameras.values())), self._events, self._warnings
        )

    def _play(self, camera: _Camera, frames: InputSet, rest: Iterator[tuple[float, str]], start_ms: float) -> None:
        def arrive(name: str) -> None:
            read = partial(frames.read, name)
            self._take(camera, name, read, partial(self._track, camera, read, self.now_ms))
            self._play(camera, frames, rest, start_ms)

        if following := next(rest, None):
            self.at(start_ms + following[0], arrive, following[1])
        else:
            self._open -= 1

    def _take(self, camera: _Camera, name: str, read: Callable[[], bytes], on_answer: Callable[[Result], None]) -> None:
        self._files[key := f"{camera.node}/{camera.name}/{camera.frames}"] = read
        data, fault = self.input_of(self.enter(key, self._recordings[self._ids[camera.model]].record(key)))
        camera.frames, self._open = camera.frames + 1, self._open + 1
        arrival = ev.InputArrived(
            _Ticket(camera, on_answer), name, data, self.now_ms, fault, camera.name, True, camera.model
        )
        self.at(self.now_ms, self.handle, self.boards[camera.node], arrival)

    def observe(self, board: RecordedBoard, instruction: ev.Instruction) -> None:
        match instruction:
            case ev.Skip(_Ticket(camera)):
                camera.skipped, self._open = camera.skipped + 1, self._open - 1
            case ev.Deliver(_Ticket(camera) as ticket, result, _, number):
                number += camera.before.setdefault(board, len(camera.results))
                camera.ahead[number] = partial(self._deliver, ticket, replace(result, stream=camera.name))
                while deliver := camera.ahead.pop(len(camera.results), None):
                    deliver()
            case ev.Tell(text, warning=True):
                self._warnings.append(f"{board.name}: {text}")

    def _deliver(self, ticket: _Ticket, result: Result) -> None:
        ticket.camera.results.append(result)
        self._open -= 1
        if result.status in ANSWERED:
            ticket.on_answer(result)

    def _track(self, camera: _Camera, read: Callable[[], bytes], at_ms: float, result: Result) -> None:
        if not (maker := self._makers.get(camera)):
            return
        time = (_EPOCH + timedelta(milliseconds=at_ms - self.start_ms)).isoformat(timespec="milliseconds")
        news = maker.observe(replace(result, frame_time=time), at_ms)
        self._events += news.events
        if (event := news.crop) and event.box and event.frame_size:
            data = crop_of(read(), event.box, event.frame_size)
            crops, name = self._cameras[camera.node, camera.name + CROPS], f"{event.input}#{event.track}"
            self._take(
                crops, name, lambda: data, lambda answer: self._events.extend(maker.recognise(event.track, answer))
            )

    def _figures(self, camera: _Camera) -> StreamFigures:
        latencies = [one.latency_ms for one in camera.results if one.status in ANSWERED]
        starts = sum((one.node, one.stream, one.kind) == (camera.node, camera.name, "start") for one in self._events)
        return StreamFigures(
            camera.node,
            camera.name,
            self._ids[camera.model],
            camera.frames,
            camera.skipped,
            dict(Counter(one.status for one in camera.results)),
            round(median(latencies), 1) if latencies else None,
            dict(Counter(node for one in camera.results for node in one.path)),
            starts,
        )


def _footage(topology: Topology, node: str, name: str, keys: Stream) -> InputSet:
    if kind_of(keys, keys.url) != "path":
        remedy = (
            f"--set nodes.{node}.streams.{name}.url=clip.mp4"
            + f" --set nodes.{node}.streams.{name}.topic=" * bool(keys.topic)
        )
        raise InputError(f"--streams plays only video files and folders. Give {name} a recording: {remedy}")
    return InputSet(topology.folder / expanded(expanded_url(name, keys)))
