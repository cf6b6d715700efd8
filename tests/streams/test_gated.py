"""A stream's program with a gate, on a fake clock and with a scripted core."""

import itertools
import weakref

import av
import pytest
from msgspec.structs import replace
from shapes import as_jpeg
from yards import detect, painted, texture

from edgenet.bundle.manifest import Detector, Manifest, Stage
from edgenet.bundle.pictures import Preprocess
from edgenet.bundle.video_decoder import VideoFrame
from edgenet.fabric.core import events as ev
from edgenet.fabric.core.identity import LoadedModel, Outlook
from edgenet.fabric.topology.schema import Policy, Stream
from edgenet.fabric.wire.messages import Box
from edgenet.fabric.wire.results import Result
from edgenet.model.tasks.detection import Detection
from edgenet.streams.actions import Announcement, Answered, Frame, Skipped
from edgenet.streams.program import StreamProgram
from edgenet.streams.scene import Scene

GROUND = texture((320, 240), 0)
STAGE = Stage(file="a", detector=Detector(layout="corners", outputs=("y",), min_score=0.3), size_step=32)
TASK = Detection(
    Manifest(name="", labels=("red",), preprocess=Preprocess(width=320, height=320), stages=(STAGE,), thresholds=())
)


def walking(number):
    left = 20 + abs(5 * number % 480 - 240)
    return painted(GROUND, [(left, 100, left + 30, 160)])


class Camera:
    def __init__(self, policy=None, **keys):
        keys = Stream(**keys)
        self.program = StreamProgram("yard", keys, Scene(keys, "event") if keys.events else None, is_video=True)
        self.model, self.policy, self.pressure = LoadedModel("m", TASK, ()), policy or Policy(), 0.0
        self.number, self.runs, self.ends, self.events, self.ids = -1, [], [], [], map(str, itertools.count())

    def give(self, image):
        self.number += 1
        now_ms = 100.0 * self.number
        outlook = Outlook("cam1", now_ms, self.model, self.policy, self.pressure, self.ids.__next__)
        frame = Frame(str(self.number), image, now_ms, is_live=True, clock_ms=now_ms)
        self._carry_out(self.program.take(frame, outlook if self.program.has_gate else None))

    def _carry_out(self, actions):
        self.runs += [one for one in actions if isinstance(one, ev.InputArrived)]
        self.ends += [getattr(one, "result", None) for one in actions if isinstance(one, Answered | Skipped)]
        self.events += [event for one in actions if isinstance(one, Announcement) for event in one.events]

    def reply(self, make):
        runs, self.runs = self.runs, []
        for run in runs:
            self._carry_out(self.program.hear(make(run), 100.0 * self.number))

    def answer(self, detector=detect):
        def answered(run):
            verdict = detector(run.data.picture(None) if hasattr(run.data, "picture") else run.data)
            result = Result(id="", input=run.name, status="ok", model=self.model.id, **TASK.fields(verdict, None))
            return ev.Deliver(run.ticket, result, verdict, 100.0 * self.number)

        self.reply(answered)

    def play(self, images):
        for image in images:
            self.give(image)
            self.answer()
        return [one.seen_by for one in self.ends]


def test_results_say_which_step_answered():
    camera = Camera()
    steps = camera.play([painted(GROUND)] * 3 + [walking(number) for number in range(30)])
    assert (steps[:3], set(steps[3:])) == (["frame", "still", "still"], {"regions", "followed"})
    assert [one.reused for one in camera.ends] == [step == "still" for step in steps]
    assert len({one.id for one in camera.ends}) == 33
    assert Camera(detect="all").play(map(walking, range(3))) == ["frame"] * 3


def test_a_slow_detector_looks_less_often_and_no_frame_is_lost():
    camera, looks = Camera(), 0
    for number in range(60):
        camera.give(walking(number))
        if number % 6 == 5:
            assert [run.name for run in camera.runs] in ([], ["0"]) or int(camera.runs[0].name) >= number - 6
            looks += len(camera.runs)
            camera.answer()
    camera.answer()
    assert [(one.input, one.status, len(one.objects)) for one in camera.ends] == [
        (str(at), "ok", 1) for at in range(60)
    ]
    assert looks <= 10


def test_followed_boxes_stand_in_for_a_look_that_is_late_but_not_for_ever():
    camera, late = Camera(), Result(id="", input="", status="dropped", reason="deadline", model="m")
    camera.play(map(walking, range(5)))
    for number in range(5, 90):
        camera.give(walking(number))
        camera.reply(lambda run: ev.Deliver(run.ticket, late, None, 0))
    degraded = [one for one in camera.ends if one.status == "degraded"]
    assert {(one.reason, one.seen_by, len(one.objects)) for one in degraded} == {("deadline", "followed", 1)}
    assert (len(degraded), camera.ends[-1].status) == (50, "dropped")
    assert camera.play([walking(90)])[-1] == "frame"


def test_a_camera_that_the_detector_has_never_seen_gives_no_empty_answers():
    camera = Camera()
    for _ in range(3):
        camera.give(painted(GROUND))
        camera.reply(lambda run: ev.Skip(run.ticket))
    assert camera.ends == [None] * 3


def test_load_lowers_the_threshold_unless_the_policy_forbids_it():
    def looks(pressure, **policy):
        camera = Camera(Policy(**policy))
        camera.pressure = pressure
        return sum(step in ("regions", "frame") for step in camera.play(map(walking, range(60))))

    idle = looks(0.0)
    assert looks(1.0) < 0.6 * idle
    assert looks(1.0, adapt="none") == looks(1.0, threshold_min=0.8) == idle
    assert looks(0.0, threshold=1.0) == 60


def test_a_bad_frame_a_new_size_and_a_new_model_each_get_what_they_need():
    camera = Camera()
    camera.play([painted(GROUND)] * 2)
    camera.give(b"no picture")
    assert [run.data for run in camera.runs] == [b"no picture"]
    camera.reply(lambda run: ev.Deliver(run.ticket, Result(id="", input="", status="error"), None, 0))
    assert camera.play([painted(GROUND), *[painted(GROUND).resize((200, 150))] * 2])[3:] == ["still", "frame", "still"]
    camera.model = LoadedModel("other", TASK, ())
    assert camera.play([painted(GROUND).resize((200, 150))])[-1] == "frame"


def test_a_box_that_one_look_gave_makes_no_event_however_long_it_is_carried_on():
    camera = Camera(events=True)
    camera.give(painted(GROUND))
    camera.answer(lambda image: replace(detect(image), boxes=(Box(0, 0.9, 0.1, 0.1, 0.3, 0.5),)))
    for _ in range(10):
        camera.give(painted(GROUND))
        camera.reply(lambda run: ev.Skip(run.ticket))
    assert (len(camera.ends[-1].objects), camera.events) == (1, [])
    camera.play(map(walking, range(10)))
    assert [(one.kind, one.box[1]) for one in camera.events] == [("start", 100)]


@pytest.mark.parametrize("size", [(320, 240), (1030, 578), (2048, 1200)])
def test_frames_may_be_files_or_change_their_format(size):
    camera, images = Camera(), [walking(number).resize(size) for number in range(9)]
    kinds = [as_jpeg, lambda one: VideoFrame(av.VideoFrame.from_image(one).reformat(format="yuv420p"))]
    camera.play(kinds[number // 3 % 2](image) for number, image in enumerate(images))
    assert [(one.status, one.frame_size, len(one.objects)) for one in camera.ends] == [("ok", size, 1)] * 9


def test_a_frame_whose_look_met_a_newly_pushed_model_is_run_whole():
    camera = Camera()
    camera.give(image := walking(0))
    camera.model = LoadedModel("other", TASK, ())
    camera.answer()
    assert [run.data for run in camera.runs] == [image]
    camera.answer()
    assert [(one.model, one.status) for one in camera.ends] == [("other", "ok")]


def test_a_gate_keeps_no_frame_that_has_its_result():
    camera, frame = Camera(), VideoFrame(av.VideoFrame.from_image(walking(0)))
    camera.play([frame])
    held, frame = weakref.ref(frame), None
    assert held() is None
