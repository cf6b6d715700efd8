"""A stream's program under a core that replies late, out of order or with no answer, and a driver that lags."""

import heapq
import itertools
import random
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np
from msgspec.structs import replace
from PIL import Image

from edgenet.bundle.manifest import Detector, Manifest, Stage
from edgenet.bundle.pictures import Preprocess
from edgenet.fabric.core import events as ev
from edgenet.fabric.core.identity import LoadedModel, Outlook
from edgenet.fabric.topology.schema import Crops, Events, Policy, Stream
from edgenet.fabric.wire.messages import Box, Verdict
from edgenet.fabric.wire.results import Result
from edgenet.model.tasks.detection import COLUMNS, ROWS, Detection
from edgenet.streams import program as programs
from edgenet.streams.actions import Announcement, Answered, Drawing, Frame, Skipped, Taken
from edgenet.streams.scene import MAX_DRAWINGS, Scene

FRAMES, AHEAD, MOST_OBJECTS = 60, 4, 3
# Four of these frames reach the program's limit. None of them takes any real memory.
LARGE = np.broadcast_to(np.uint8(0), (programs.MAX_HELD_BYTES // 4,))
_STAGE = Stage(file="a", detector=Detector(layout="corners", outputs=("boxes",), min_score=0.3))
TASK = Detection(
    Manifest(
        name="", labels=("person",), preprocess=Preprocess(width=8, height=8), stages=(_STAGE,) * 2, thresholds=(0.5,)
    )
)
# For a stream with a gate, whose regions need a model of some size.
_LARGER = Preprocess(width=128, height=128)
PLAIN = Detection(replace(TASK.manifest, preprocess=_LARGER))
CASCADE = Detection(replace(TASK.manifest, stages=(_STAGE, replace(_STAGE, preprocess=_LARGER))))
VIEWS = [Image.new("RGB", (320, 64)) for _ in range(3)]
for _place, _view in enumerate(VIEWS):
    _view.paste("white", (100 * _place, 20, 100 * _place + 30, 50))


class StreamStorm:
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.kind, self.is_cascade = chance.choice(["live", "file", "topic"]), chance.random() < 0.3
        events = Events(min_stay_s=0, max_gap_s=0.2, snapshots=True, crops=chance.choice([None, Crops(model="second")]))
        self.keys = keys = Stream(events=chance.choice([events, events, False]), preview=chance.random() < 0.3)
        scene = Scene(keys, "event", self.kind == "topic") if keys.events or keys.preview else None
        self.program = programs.StreamProgram("gate", keys, scene)
        self.program.in_order = chance.random() < 0.3
        self.cameras = ["a", "b"] if self.kind == "topic" else [""]
        self.data = chance.choice([b"small", LARGE])
        # With a gate, something moves in most frames. A few cannot be read, and the model changes now and then.
        self.has_gate, self.model = chance.random() < 0.25, "a"
        # How long the driver needs for each reply, and for each picture that it makes.
        self.reply_ms, self.drawing_ms = chance.choice([0, 0, 30, 300]), chance.choice([1, 500])
        self.now_ms, self._due, self._order, self._free_ms = 0.0, [], itertools.count(), Counter()
        self.given, self.ahead, self.drawings = 0, set(), 0
        self.ends, self.answered, self.events = Counter(), defaultdict(list), defaultdict(list)

    def after(self, ms, call, *arguments):
        heapq.heappush(self._due, (self.now_ms + ms, next(self._order), call, arguments))

    def queue(self, thread, ms, call, *arguments):
        """As a thread does its jobs: one after the other."""
        self._free_ms[thread] = max(self._free_ms[thread], self.now_ms) + ms
        self.after(self._free_ms[thread] - self.now_ms, call, *arguments)

    def play(self):
        self.after(0, self.give)
        for turn in range(12):
            self.after(250 * turn, lambda: self.carry_out(self.program.sweep(self.chance.random() < 0.9, self.now_ms)))
        while self._due:
            self.now_ms, _, call, arguments = heapq.heappop(self._due)
            call(*arguments)
            most = programs.MAX_HELD_BYTES + (AHEAD + 1) * LARGE.nbytes + 3 * FRAMES * programs.LEAST_FRAME_BYTES
            assert self.program.held_bytes <= most, "the frames outgrew their limit"
            assert self.drawings <= MAX_DRAWINGS + MOST_OBJECTS + 1, "the pictures to make outgrew their limit"
        self.carry_out(self.program.close("stopped", self.now_ms))
        assert self.ends == Counter(range(FRAMES)), "a frame did not end exactly once"
        assert (self.program.open_frames, self.program.held_bytes) == (0, 0), "a frame is still held"
        if self.keys.events or self.program.in_order:
            assert all(own == sorted(own) for own in self.answered.values()), "results came out of order"
        for messages in self.events.values():
            assert [one.kind for one in messages] == ["start", *["update"] * (len(messages) - 2), "end"]

    def give(self):
        """A file's reader waits while it is ahead. A camera and a topic do not."""
        if self.given == FRAMES or len(self.ahead) >= AHEAD:
            return
        number, waits = self.given, self.kind == "file"
        self.given += 1
        self.ahead |= {number} if waits else set()
        frame = Frame(str(number), self.data, None if waits else self.now_ms, number, is_live=self.kind == "live")
        frame.camera, frame.clock_ms = self.chance.choice(self.cameras), 40.0 * number
        outlook = None
        if self.has_gate:
            frame.data = self.chance.choices([*VIEWS, self.data], [10, 3, 3, 1])[0]
            self.model = self.chance.choices([self.model, "a", "b"], [30, 1, 1])[0]
            model = LoadedModel(self.model, CASCADE if self.is_cascade else PLAIN, ())
            outlook = Outlook("cam1", self.now_ms, model, Policy(), self.chance.random(), str)
        self.carry_out(self.program.take(frame, outlook))
        self.after(0 if waits else 40, self.give)

    def carry_out(self, actions):
        for action in actions:
            if isinstance(action, ev.InputArrived):
                self.run(action)
            elif isinstance(action, Drawing):
                self.drawings += 1
                self.queue("pictures", self.drawing_ms, self.draw, action)
            elif isinstance(action, Announcement):
                for event in action.events:
                    self.events[event.id].append(event)
            elif isinstance(action, Taken | Skipped | Answered) and action.frame.ticket is not None:
                self.hear_of(action.frame, action)

    def hear_of(self, frame, action):
        if frame.ticket in self.ahead:
            self.ahead.remove(frame.ticket)
            self.after(0, self.give)
        if not isinstance(action, Taken):
            assert frame.data is None or isinstance(action, Skipped), "a result holds its frame"
            assert frame.is_live or isinstance(action, Answered), "a frame that is not live was skipped"
            self.ends[frame.ticket] += 1
        if isinstance(action, Answered):
            assert action.result.input == frame.name, "a frame got another's result"
            self.answered[frame.camera].append(frame.ticket)

    def draw(self, drawing):
        self.drawings -= 1
        self.carry_out(self.program.drawn(drawing, self.chance.choice([None, b"jpeg", b"jpeg"]), self.now_ms))

    # The core

    def run(self, run):
        chance, ms = self.chance, self.chance.choice([1, 1, 30, 600])
        if run.follows is None and run.is_live and chance.random() < 0.2:
            self.after(ms, self.reply, lambda: ev.Skip(run.ticket))
            return
        if run.follows is None and run.can_wait and not run.fault:
            self.after(chance.uniform(0, 1.1 * ms), self.reply, lambda: ev.Accept(run.ticket, self.now_ms))
        if self.is_cascade and run.follows is None and not (run.fault or run.model):
            verdict = self.verdict(0, thumbnail=bytes([chance.choice([0, 99])]) * (3 * ROWS * COLUMNS))
            model = SimpleNamespace(id=chance.choice("aaaaaaab"), task=TASK)
            self.after(ms, self.reply, lambda: ev.Interim(run.ticket, 0, verdict, model, self.now_ms))
            return
        verdict = None if run.fault or chance.random() < 0.1 else chance.choice([run.best, None]) or self.verdict(1)
        status = "ok" if verdict else "dropped"
        result = Result(id="", input=run.name, status=status, model=self.model, **TASK.fields(verdict, None))
        self.after(ms, self.reply, lambda: ev.Deliver(run.ticket, result, verdict, self.now_ms))

    def verdict(self, exit, **more):
        boxes = tuple(Box(0, 0.9, at / 4, 0.1, at / 4 + 0.2, 0.9) for at in range(self.chance.randint(0, MOST_OBJECTS)))
        return Verdict(exit, 0, 0.9, boxes=boxes, frame_size=(640, 480), **more)

    def reply(self, make):
        reply = make()
        self.queue("tracking", self.reply_ms, lambda: self.carry_out(self.program.hear(reply, self.now_ms)))
