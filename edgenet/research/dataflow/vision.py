"""The camera, the detector and the tracker of an agent, each as an actor."""

import io
import logging
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edgenet.agent.threads import Threads
from edgenet.bundle.manifest import open_bundle
from edgenet.bundle.pictures import open_picture
from edgenet.errors import InputError, needing
from edgenet.fabric.core import events as ev
from edgenet.fabric.topology.schema import Events, Stream
from edgenet.fabric.topology.streams import expanded_url, kind_of, url_mistake
from edgenet.fabric.wire.results import Result
from edgenet.formats import tomlfile
from edgenet.formats.files import expanded
from edgenet.inline import InlineStream, play
from edgenet.model.engine.stages import Engine
from edgenet.research.dataflow.behaviours import Behaviour, Faults, Instance, Ports, Setting, Values
from edgenet.research.dataflow.schema import CameraKeys
from edgenet.streams.actions import Announcement, Frame
from edgenet.streams.program import StreamProgram
from edgenet.streams.scene import Scene

JPEG_QUALITY = 90
PICTURE = "picture"
# The fields of a result that a detector actor passes on, in addition to its boxes or its `top` labels.
_ANSWER = ("status", "reason", "detail", "label", "confidence", "exit")

log = logging.getLogger("edgenet")


def _port_faults(inputs: Ports, outputs: Ports, takes: int) -> Faults:
    rates = {*inputs.values(), *outputs.values()}
    if len(inputs) != takes or len(outputs) > 1 or rates - {(1, 1)}:
        yield "has the wrong ports", f"Give it {'one' if takes else 'no'} input and at most one output, at rate 1."


@dataclass(frozen=True)
class CameraBehaviour(Behaviour):
    url: str
    keys: CameraKeys
    folder: Path = Path()

    @property
    def stream(self) -> Stream:
        keys = self.keys
        return Stream(url=self.url, max_fps=keys.max_fps, live=keys.live, loop=keys.loop, options=keys.options)

    def faults(self, inputs: Ports, outputs: Ports) -> Faults:
        yield from _port_faults(inputs, outputs, 0)
        if "${" not in self.url and (mistake := url_mistake(self.stream, self.url)):
            yield mistake.rstrip("."), "A camera takes the url of a stream."

    def initialise(self, setting: Setting) -> Instance:
        url = expanded_url(setting.name, self.stream)
        if kind_of(self.stream, url) == "path" and not os.path.isfile(url := str(self.folder / expanded(url))):
            raise InputError(f"{self.url} is no video file. Paths start from the graph's folder")
        return _Camera(self, url, setting)


class _Camera(Instance):
    """Plays the role of a node for the stream's reader. From a live stream, keeps only the newest frame."""

    node, is_draining, stands_by, default_fps = "graph", False, False, None

    def __init__(self, behaviour: CameraBehaviour, url: str, setting: Setting) -> None:
        with needing("video", "A camera"):
            from edgenet.agent.readers.video import VideoReader
        self._setting, self._encoding = setting, behaviour.keys.encoding
        self._changed, self._has_ended = threading.Condition(), False
        self._newest: Frame | None = None
        self._threads, self._has_started = Threads(setting.name, self.interrupt), False
        self._reader = VideoReader(setting.name, behaviour.stream, url, self, self, self._threads)

    def _read(self) -> None:
        self._reader.run()
        self.interrupt()

    def take(self, frame: Frame) -> None:
        with self._changed:
            self._newest = frame
            self._changed.notify_all()

    def take_in_turn(self, frame: Frame) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._newest or self._has_ended)
            self.take(frame)

    def fire(self, values: Values) -> Any:
        if not self._has_started:  # Start late, so that a video does not play while the node waits for its servers.
            self._has_started = True
            self._threads.spawn("stream", self._read, is_awaited=False)
        with self._changed:
            self._changed.wait_for(lambda: self._newest or self._has_ended)
            newest, self._newest = self._newest, None
            self._changed.notify_all()
        if not newest:
            raise self._threads.failure or StopIteration
        frame = {"input": newest.name, "frame_time": newest.time, PICTURE: self._encoded(newest.data)}
        return dict.fromkeys(self._setting.outputs, frame) or frame

    def _encoded(self, data: Any) -> Any:
        if self._encoding == "array":
            return np.asarray(open_picture(data).convert("RGB"))
        if not isinstance(data, bytes):
            open_picture(data).save(file := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
            return file.getvalue()
        return data

    def interrupt(self) -> None:
        self._reader.stop()
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def finish(self) -> None:
        self.interrupt()


@dataclass(frozen=True)
class DetectorBehaviour(Behaviour):
    model: str

    def faults(self, inputs: Ports, outputs: Ports) -> Faults:
        yield from _port_faults(inputs, outputs, 1)
        try:
            if not open_bundle(self.model).manifest.labels:
                yield "has a model that gives only raw tensors", "Make its bundle with `edgenet model import`."
        except InputError as error:
            yield f"has no model: {str(error).rstrip('.')}", "Paths start from the graph's folder."

    def initialise(self, setting: Setting) -> Instance:
        return _Detector(Engine(open_bundle(self.model), setting.processor), setting)


class _Detector(Instance):
    def __init__(self, engine: Engine, setting: Setting) -> None:
        self._engine, self._setting = engine, setting
        self._stream = InlineStream(engine, engine.manifest.thresholds)
        self._warn(engine.warnings)

    def _warn(self, texts: list[str]) -> None:
        for text in texts:
            log.warning("%s: %s", self._setting.name, text)

    def fire(self, values: Values) -> Any:
        given = values[self._setting.inputs[0]]
        answer = dict(given) if isinstance(given, Mapping) else {PICTURE: given}
        # One damaged frame must not end a server, so it only gives an answer with the status `error`.
        result = self._stream.infer(answer.pop(PICTURE, b""))
        keys = list(_ANSWER)
        if result.objects is not None:
            keys += ["frame_size", "objects", "reused"]
        elif result.top:
            keys.append("top")
        answer |= {key: value for key in keys if (value := getattr(result, key)) is not None}
        self._warn(self._stream.take_warnings())
        return dict.fromkeys(self._setting.outputs, answer) or answer

    def finish(self) -> None:
        self._engine.close()


class Tracker:
    """An actor that follows the objects in a detector's answers. It takes the keys of a stream's `events`."""

    def __init__(self, **keys: Any) -> None:
        events = tomlfile.convert(keys, Events, "Tracker")
        if events.crops or events.snapshots or events.snapshot_folder:
            raise InputError("a Tracker sees no pictures, so it takes no crops or snapshots")
        stream = Stream(events=events)
        self._program = StreamProgram(keys=stream, scene=Scene(stream, "track"))

    def fire(self, **inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the answer with a `track` on each object, and with the `events` that the answer caused."""
        (answer,) = inputs.values()
        if answer["status"] != "ok":
            return {**answer, "events": []}
        known = {key: answer[key] for key in answer.keys() & set(Result.__struct_fields__)}
        result = msgspec.convert({"id": "", "input": ""} | known, Result)
        clock_ms = 1000 * datetime.fromisoformat(result.frame_time).timestamp() if result.frame_time else 0.0
        frame = Frame(result.input, None, clock_ms, clock_ms=clock_ms, time=result.frame_time)
        result, actions = play(self._program, frame, lambda run: ev.Deliver(run.ticket, result, None, clock_ms))
        events = [event for one in actions if isinstance(one, Announcement) for event in one.events]
        objects = {} if result.objects is None else {"objects": list(result.objects)}
        return {**answer, **objects, "events": msgspec.to_builtins(events)}
