"""The camera, the detector and the tracker of an agent, each as an actor."""

import io
import itertools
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

from edgenet.agent.sinks.delivery import Ticket
from edgenet.agent.threads import Threads
from edgenet.bundle.manifest import open_bundle
from edgenet.bundle.pictures import open_picture
from edgenet.errors import EdgenetError, InputError, needing
from edgenet.fabric.topology.schema import Events, Stream
from edgenet.fabric.topology.streams import expanded_url, kind_of, url_mistake
from edgenet.fabric.wire.results import Result
from edgenet.formats import tomlfile
from edgenet.formats.files import expanded
from edgenet.model.engine.footage import FootagePlayer
from edgenet.model.engine.stages import Engine
from edgenet.research.dataflow.behaviours import Behaviour, Faults, Instance, Ports, Setting, Values
from edgenet.research.dataflow.schema import CameraKeys
from edgenet.streams.tracking.events import EventMaker

JPEG_QUALITY = 90
PICTURE = "picture"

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
    """It stands in for a node to the stream's reader. Of a live stream, it keeps only the newest frame."""

    node, is_draining, stands_by = "graph", False, False

    def __init__(self, behaviour: CameraBehaviour, url: str, setting: Setting) -> None:
        with needing("video", "A camera"):
            from edgenet.agent.readers.video import VideoReader
        self._setting, self._encoding = setting, behaviour.keys.encoding
        self._changed, self._has_ended = threading.Condition(), False
        self._newest: tuple[str, Any, Ticket] | None = None
        self.threads = Threads(setting.name, self.interrupt)
        self._reader, self._has_started = VideoReader(setting.name, behaviour.stream, url, self, Path()), False

    def _read(self) -> None:
        self._reader.run()
        self.interrupt()

    def take(
        self,
        name: str,
        data: object,
        ticket: Ticket,
        scheduled_ms: float | None,
        fault: EdgenetError | None = None,
        is_live: bool = False,
    ) -> None:
        with self._changed:
            self._newest = name, data, ticket
            self._changed.notify()
            if self._has_ended and ticket.on_accept:
                ticket.on_accept()

    def fire(self, values: Values) -> Any:
        if not self._has_started:  # Only now, so that a video does not play while the node waits for its servers.
            self._has_started = True
            self.threads.spawn("stream", self._read, is_awaited=False)
        with self._changed:
            self._changed.wait_for(lambda: self._newest or self._has_ended)
            newest, self._newest = self._newest, None
        if not newest:
            raise self.threads.failure or StopIteration
        name, data, ticket = newest
        if ticket.on_accept:
            ticket.on_accept()
        frame = {"input": name, "frame_time": ticket.frame_time, PICTURE: self._encoded(data)}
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
            self._changed.notify()

    def finish(self) -> None:
        self.interrupt()
        if self._newest and (release := self._newest[2].on_accept):
            release()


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
        self._player = FootagePlayer(engine, engine.manifest.thresholds)
        self._warn(engine.warnings)

    def _warn(self, texts: list[str]) -> None:
        for text in texts:
            log.warning("%s: %s", self._setting.name, text)

    def fire(self, values: Values) -> Any:
        given = values[self._setting.inputs[0]]
        answer = dict(given) if isinstance(given, Mapping) else {PICTURE: given}
        try:
            tensors, verdict = self._player.infer(self._engine.prepare(answer.pop(PICTURE, b"")))
            answer |= {"status": "ok", **self._engine.task.fields(verdict, tensors)}
        except InputError as error:  # One damaged frame must not end a server.
            answer |= {"status": "error", "detail": str(error)}
        self._warn(self._player.take_warnings())
        return dict.fromkeys(self._setting.outputs, answer) or answer

    def finish(self) -> None:
        self._engine.close()


class Tracker:
    """An actor that follows the objects in a detector's answers. It takes the keys of a stream's `events`."""

    def __init__(self, **keys: Any) -> None:
        events = tomlfile.convert(keys, Events, "Tracker")
        if events.crops or events.snapshots or events.snapshot_folder:
            raise InputError("a Tracker sees no pictures, so it takes no crops or snapshots")
        self._maker = EventMaker(events, "track", itertools.count(1))

    def fire(self, **inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The answer, with a `track` on each object, and the `events` that it has led to."""
        (answer,) = inputs.values()
        if answer["status"] != "ok":
            return {**answer, "events": []}
        known = {key: answer[key] for key in answer.keys() & set(Result.__struct_fields__)}
        result = msgspec.convert({"id": "", "input": ""} | known, Result)
        clock_ms = 1000 * datetime.fromisoformat(result.frame_time).timestamp() if result.frame_time else 0.0
        news = self._maker.observe(result, clock_ms)
        objects = {} if news.result.objects is None else {"objects": list(news.result.objects)}
        return {**answer, **objects, "events": msgspec.to_builtins(news.events)}
