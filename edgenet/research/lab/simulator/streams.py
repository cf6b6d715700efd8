"""`edgenet simulate --streams`: plays the topology's own streams, each through its model, with events and crops."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from functools import partial
from statistics import median

from msgspec import Struct

from edgenet.bundle.inputs import InputSet
from edgenet.bundle.manifest import Bundle
from edgenet.errors import InputError
from edgenet.fabric.core import events as ev
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.topology.schema import Stream, model_name
from edgenet.fabric.topology.stream_models import Fitted, open_stream_models
from edgenet.fabric.topology.streams import expanded_url, kind_of
from edgenet.fabric.wire.events import CROPS, Event
from edgenet.fabric.wire.results import ANSWERED, Reason, Result
from edgenet.formats.files import expanded
from edgenet.research.lab.simulator.recorded import RecordedBoard, RecordedFleet
from edgenet.research.lab.simulator.recording import Recording
from edgenet.streams.actions import Action, Announcement, Answered, Crop, Frame, Preview, Skipped, Snapshot
from edgenet.streams.program import StreamProgram
from edgenet.streams.scene import Scene, draw
from edgenet.streams.thinning import Thinning

# The frame rate of a folder of frames, unless `max_fps` is set.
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
    # How many of the stream's stages each node ran.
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
    # The model's name. Empty for the fleet's model.
    model: str
    frames: int = 0
    skipped: int = 0
    results: list[Result] = field(default_factory=list)


@dataclass
class _Ticket:
    camera: _Camera
    program: StreamProgram
    read: Callable[[], bytes]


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
        # A function that reads each frame or crop. The key is NODE/STREAM/NUMBER.
        self._files: dict[str, Callable[[], bytes]] = {}
        by_id = {one.bundle.model_id: one for one in reversed(fitted.values())}
        self._recordings = {id: Recording(one.bundle, lambda key: self._files[key]()) for id, one in by_id.items()}
        models = [(by_id[id].topology, self._recordings[id]) for id in dict.fromkeys(self._ids.values())]
        self._cameras: dict[tuple[str, str], _Camera] = {}
        self._programs: dict[tuple[str, str], StreamProgram] = {}
        self._events, self._warnings, self._playing = list[Event](), list[str](), len(streams)
        super().__init__(models, seed, {name: id for name, id in self._ids.items() if name})
        for place, ((node, name, keys), frames) in enumerate(zip(streams, footage, strict=True)):
            camera = self._cameras[node, name] = _Camera(node, name, model_name(keys.model))
            scene = Scene(keys, f"{node}-{name}") if keys.events else None
            self._programs[node, name] = StreamProgram(name, keys, scene)
            if keys.crop_keys:
                self._cameras[node, name + CROPS] = _Camera(node, name + CROPS, model_name(keys.crop_keys.model))
            fps, thinning = frames.fps or keys.max_fps or FOLDER_FPS, Thinning(keys.max_fps)
            played = enumerate(itertools.islice(itertools.cycle(frames.in_order), count or len(frames.names)))
            timed = ((1000 * number / fps, one) for number, one in played)
            kept = itertools.filterfalse(partial(_is_thinned, thinning), timed)
            # Stagger the cameras, because real cameras are not synchronised.
            self._play(camera, frames, kept, self.start_ms + 1000 / fps * place / len(streams))

    def run(self) -> StreamsReport:
        programs = self._programs
        try:
            self.run_until(lambda: not (self._playing or any(one.open_frames for one in programs.values())))
        finally:
            for recording in self._recordings.values():
                recording.save()
        for (node, _), program in programs.items():
            self.drive(self.boards[node], program.close("stream_lost", self.now_ms))
        return StreamsReport(
            "simulated", list(map(self._figures, self._cameras.values())), self._events, self._warnings
        )

    def _play(self, camera: _Camera, frames: InputSet, rest: Iterator[tuple[float, str]], start_ms: float) -> None:
        def arrive(name: str) -> None:
            ticket = _Ticket(camera, self._programs[camera.node, camera.name], partial(frames.read, name))
            data, fault = self._stand_in_for(camera, ticket.read)
            time = (_EPOCH + timedelta(milliseconds=self.now_ms - self.start_ms)).isoformat(timespec="milliseconds")
            frame = Frame(name, data, self.now_ms, ticket, fault, is_live=True, clock_ms=self.now_ms, time=time)
            self.drive(self.boards[camera.node], ticket.program.take(frame))
            self._play(camera, frames, rest, start_ms)

        if following := next(rest, None):
            self.at(start_ms + following[0], arrive, following[1])
        else:
            self._playing -= 1

    def _stand_in_for(self, camera: _Camera, read: Callable[[], bytes]) -> tuple[bytes, tuple[Reason, str] | None]:
        self._files[key := f"{camera.node}/{camera.name}/{camera.frames}"] = read
        camera.frames += 1
        return self.input_of(self.enter(key, self._recordings[self._ids[camera.model]].record(key)))

    def observe(self, board: RecordedBoard, instruction: ev.Instruction | Action) -> None:
        match instruction:
            case Skipped(frame):
                own = frame.ticket.camera if isinstance(frame.ticket, _Ticket) else None
                (own or self._cameras[board.name, frame.camera]).skipped += 1
            case Answered(_, result):
                self._cameras[board.name, result.stream or ""].results.append(result)
            case Announcement(events):
                self._events += events
            case Crop(Frame(ticket=_Ticket() as ticket)):
                crop = draw(instruction, ticket.read())
                data, _ = self._stand_in_for(self._cameras[board.name, ticket.camera.name + CROPS], lambda: crop)
                self.drive(board, ticket.program.drawn(instruction, data, self.now_ms))
            case Snapshot(Frame(ticket=_Ticket() as ticket)) | Preview(Frame(ticket=_Ticket() as ticket)):
                ticket.program.drawn(instruction, None, self.now_ms)
            case ev.Tell(text, warning=True):
                self._warnings.append(f"{board.name}: {text}")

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


def _is_thinned(thinning: Thinning, timed: tuple[float, str]) -> bool:
    return thinning.is_too_soon("", timed[0])


def _footage(topology: Topology, node: str, name: str, keys: Stream) -> InputSet:
    if kind_of(keys, keys.url) != "path":
        remedy = (
            f"--set nodes.{node}.streams.{name}.url=clip.mp4"
            + f" --set nodes.{node}.streams.{name}.topic=" * bool(keys.topic)
        )
        raise InputError(f"--streams plays only video files and folders. Give {name} a recording: {remedy}")
    return InputSet(topology.folder / expanded(expanded_url(name, keys)))
