"""The guard over a student, on scripted frames. The detector sees all objects; the student sees what it is told to."""

import numpy as np

from edgenet.fabric.wire.messages import Box, Verdict
from edgenet.model.tasks.detection import COLUMNS, ROWS
from edgenet.streams.guard import LASTING_CHECKS, WANTED, Guard

PERSON, DOG = 0, 1


def box(label, left, top=10, side=8):
    return Box(label, 0.9, left / COLUMNS, top / ROWS, (left + side) / COLUMNS, (top + side) / ROWS)


class Camera:
    def __init__(self, fps=10):
        self.guard, self.number, self.gap_ms, self.news = Guard(0.3, [PERSON], 1), 0, 1000 / fps, []

    def review(self, boxes, seen=None):
        cells = np.full((ROWS, COLUMNS, 3), 50, np.uint8)
        for one in boxes:
            cells[
                round(one.top * ROWS) : round(one.bottom * ROWS), round(one.left * COLUMNS) : round(one.right * COLUMNS)
            ] = 200
        seen = [one for one in boxes if one.label == PERSON] if seen is None else seen
        self.number += 1
        first = Verdict(0, 0, 0.9, boxes=tuple(seen), frame_size=(640, 480), thumbnail=cells.tobytes())
        return self.guard.review(first, self.number, self.number * self.gap_ms, is_timed=True)

    def show(self, *boxes, seen=None):
        answer = self.review(boxes, seen)
        answer = answer if answer.confidence > 0.5 else Verdict(1, 0, 1, boxes=boxes, frame_size=(640, 480))
        self.news += filter(None, [self.guard.learn(self.number, answer)])
        return answer


def checks_in(answers):
    return [number for number, answer in enumerate(answers) if answer.exit]


def test_a_moving_scene_is_checked_once_a_second_at_any_frame_rate():
    for fps, checks in ((10, [0, 10, 20]), (25, [0, 25]), (2.5, list(range(0, 30, 2)))):
        camera = Camera(fps)
        answers = [camera.show(box(PERSON, 3 + number % 16 * 3)) for number in range(30)]
        assert checks_in(answers) == checks
        assert answers[-1].boxes == (box(PERSON, 42),)
        assert not any(answer.thumbnail for answer in answers)


def test_a_still_scene_reuses_the_detectors_answer_and_says_so():
    camera = Camera()
    answers = [camera.show(box(DOG, 30), seen=[box(PERSON, 3)]) for _ in range(101)]
    assert checks_in(answers) == [0, 100]
    assert {(answer.boxes, answer.reused) for answer in answers[1:100]} == {((box(DOG, 30),), True)}


def test_what_the_student_never_saw_is_found_at_once_kept_while_it_rests_and_followed_when_it_moves():
    camera, dog_at = Camera(), [None, None, 40, 40, 40, 44, 48, None, None]
    scenes = [(box(PERSON, 2 * number), *([box(DOG, at, 30)] if at else [])) for number, at in enumerate(dog_at)]
    answers = [camera.show(*boxes) for boxes in scenes]
    assert checks_in(answers) == [0, 2, 5, 6, 7]
    assert [set(answer.boxes) for answer in answers] == list(map(set, scenes))


def test_only_one_frame_at_a_time_must_go_on_and_a_check_that_is_lost_is_made_again():
    camera = Camera()
    camera.show()
    assert [camera.review([box(DOG, at)]).confidence for at in (10, 14)] == [0, WANTED]
    camera.guard.learn(2, None)
    assert camera.review([box(DOG, 18)]).confidence == 0


def test_a_scene_that_changes_for_good_is_warned_of_and_left_to_the_detector_until_it_is_back():
    camera = Camera()
    for number in range(20):
        camera.show(box(PERSON, number))
    # The student's one huge box explains any movement.
    answers = [
        camera.show(box(PERSON, number), box(PERSON, 50 - number, 30), seen=[box(PERSON, 0, 0, 48)])
        for number in range(45)
    ]
    assert checks_in(answers)[-LASTING_CHECKS - 10 :] == list(range(35 - LASTING_CHECKS, 45))
    assert [is_warning for _, is_warning in camera.news] == [True]
    answers = [camera.show(box(PERSON, 2 * number)) for number in range(20)]
    assert ([is_warning for _, is_warning in camera.news], len(checks_in(answers[10:]))) == ([True, False], 1)
