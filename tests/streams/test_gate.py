"""A camera's early exits, on drawn scenes with a detector that finds red patches."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from PIL import Image, ImageDraw
from yards import FIXED, OPEN, Watch, detect, fit, painted, texture

from edgenet.bundle.mosaic import GUTTER, extent
from edgenet.fabric.wire.messages import Verdict

SIZE = (320, 240)
GROUND = texture(SIZE, 0)


def noise(number):
    return GROUND + np.random.default_rng(number).normal(0, 6, GROUND.shape)


def clock(number):
    image = Image.fromarray(GROUND.astype(np.uint8))
    ImageDraw.Draw(image).text((5, 5), f"03:14:{number // 10:02}", 255, font_size=20)
    return np.asarray(image, float)


def cloud(number):
    return GROUND * (1 - 0.35 / (1 + np.exp((np.arange(SIZE[0]) - 8 * number + 200) / 40)))


def exposure(number):
    return GROUND * (1.35 if number // 25 % 2 else 1.0)


def leaves(number):
    grey = GROUND.copy()
    grey[:90] += texture((SIZE[0], 90), number + 1, 0, 50, 4) - 25
    return grey


def shake(number):
    return np.roll(GROUND, np.random.default_rng(number).integers(-2, 3, 2), (0, 1))


def walker(step):
    return 10 + 4 * step, 130, 34 + 4 * step, 190


@pytest.mark.parametrize("scene", [noise, clock, cloud, exposure, leaves, shake])
def test_a_restless_scene_rests_the_detector_and_a_visitor_is_still_found_at_once(scene):
    watch = Watch()
    for number in range(120):
        assert not len(watch.see(painted(scene(number))))
    assert watch.inputs < 0.06 * 120
    fits = [fit(watch.see(painted(scene(120 + step), [walker(step)])), walker(step)) for step in range(20)]
    assert min(fits[3:]) > 0.6


@pytest.mark.parametrize("shape", [OPEN, FIXED])
def test_a_box_follows_its_object_between_looks_and_goes_when_it_leaves(shape):
    watch = Watch(shape)
    boxes = [watch.see(painted(GROUND, [walker(step)])) for step in range(90)]
    assert all(len(own) == 1 and fit(own, walker(step)) > 0.7 for step, own in enumerate(boxes[:70]))
    assert not any(map(len, boxes[82:]))
    assert watch.steps["followed"] > 45
    assert watch.inputs < 0.25 * 90


def test_an_object_that_comes_nearer_keeps_a_box_of_its_size():
    watch = Watch(FIXED)
    for step in range(40):
        half = 12 * 1.04**step
        edges = (160 - half, 60 + 2 * step - half, 160 + half, 60 + 2 * step + half)
        assert fit(watch.see(painted(GROUND, [edges])), edges) > 0.65


def test_a_parked_object_costs_less_and_less_and_is_noticed_when_it_goes():
    watch, parked = Watch(), (100, 100, 160, 140)
    for _ in range(300):
        assert fit(watch.see(painted(GROUND, [parked])), parked) > 0.9
    assert (watch.steps["still"] > 280, watch.steps["frame"]) == (True, 4)
    assert [len(watch.see(painted(GROUND))) for _ in range(10)][5:] == [0] * 5


@pytest.mark.parametrize("shape", [OPEN, FIXED])
def test_far_objects_are_found_whether_they_creep_or_were_there_from_the_start(shape):
    ground, watch = texture((960, 540), 1), Watch(shape)
    # The second lies where the sweep's regions meet.
    parked = [(100, 60, 116, 84), (344, 258, 360, 282)]
    assert not detect(painted(ground, parked).resize((320, 180))).boxes
    for _ in range(45):
        boxes = watch.see(painted(ground, parked))
    assert [fit(boxes, one) > 0.7 for one in parked] + [len(boxes)] == [True, True, 2]
    for step in range(12):
        creeping = (800 + step / 4, 400, 814 + step / 4, 424)
        boxes = watch.see(painted(ground, [*parked, creeping]))
        assert step < 3 or (fit(boxes, creeping) > 0.6 and len(boxes) == 3)


def test_a_large_object_is_not_lost_to_the_small_regions_of_its_moving_parts():
    ground, watch, lorry = texture((960, 540), 1), Watch(), (200, 100, 800, 460)
    for number in range(60):
        image = painted(ground, [lorry])
        ImageDraw.Draw(image).rectangle((300, 200, 320, 220), (255, 150 * (number // 3 % 2), 0))
        boxes = watch.see(image)
        assert (len(boxes), fit(boxes, lorry) > 0.9) == (1, True)
    assert watch.steps["regions"] > 5


def test_a_crowd_has_one_box_for_each():
    watch = Watch()
    for step in range(30):
        crowd = [
            (20 + 60 * at + 2 * step, top, 44 + 60 * at + 2 * step, top + 50) for at in range(4) for top in (30, 130)
        ]
        boxes = watch.see(painted(GROUND, crowd))
        assert (len(boxes), min(fit(boxes, one) for one in crowd) > 0.6) == (8, True)


def test_a_detector_that_blinks_loses_no_box_and_its_one_false_box_goes():
    looks = []

    def blinking(image):
        looks.append(image)
        return Verdict(0, 0, 1.0, frame_size=image.size) if len(looks) % 4 == 0 else detect(image)

    watch = Watch(detector=blinking)
    assert all(fit(watch.see(painted(GROUND, [walker(step)])), walker(step)) > 0.6 for step in range(60))
    answers = iter([detect(painted(GROUND, [walker(0)]))])
    watch = Watch(detector=lambda image: next(answers, None) or detect(image))
    assert [len(watch.see(painted(GROUND))) for _ in range(25)][::24] == [1, 0]


def test_no_movement_counts_within_a_mask():
    watches = Watch(), Watch(masks=[[(0, 0.5), (1, 0.5), (1, 1), (0, 1)]])
    for step in range(-3, 12):
        found = [len(one.see(painted(GROUND, [walker(step)] if step >= 0 else []))) for one in watches]
    assert (found, watches[1].steps["still"]) == ([1, 0], 14)


def test_a_lower_threshold_looks_less_and_one_of_1_looks_at_every_whole_frame():
    watches = [Watch(threshold=one) for one in (0.3, 0.8, 1.0)]
    for step in range(60):
        for watch in watches:
            watch.see(painted(GROUND, [walker(step)]))
    assert watches[0].inputs < 0.75 * watches[1].inputs
    assert watches[2].steps == {"frame": 60}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 320), st.integers(1, 200)), min_size=1, max_size=8),
    st.sampled_from([OPEN, FIXED]),
)
def test_packed_regions_lie_apart_and_within_the_input(sizes, shape):
    if (corners := shape.pack(sizes)) is None:
        assert len(sizes) > 1
        return
    taken = np.zeros((320 + GUTTER, 320 + GUTTER), int)
    for (left, top), (width, height) in zip(corners, sizes, strict=True):
        taken[top : top + height + GUTTER, left : left + width + GUTTER] += 1
    assert (taken.max(), max(extent(corners, sizes)) <= 320) == (1, True)


@pytest.mark.parametrize("flickers", [False, True])
def test_a_visitor_who_stands_still_is_looked_at_however_loaded_the_node_is(flickers):
    watch = Watch()
    for number in range(320):
        watch.see(painted(GROUND + 60 * (flickers and number % 10 == 0) * (np.indices(GROUND.shape)[1] < 60)))
    # So low a threshold puts off every look for as long as it may.
    watch.threshold = 0.0
    assert [len(watch.see(painted(GROUND, [walker(0)]))) for _ in range(65)][-1] == 1


def test_a_student_renews_confirmed_boxes_and_confirms_none():
    watch = Watch(FIXED)
    watch.see(painted(GROUND))
    watch.gate._has_student = True
    for step in range(40):
        boxes = watch.see(painted(GROUND, [walker(step)]))
    (box,) = watch.gate.view.boxes
    assert (fit(boxes, walker(39)) > 0.7, watch.steps["student"] > 0) == (True, True)
    assert 2 <= box.hits < watch.steps["frame"] + watch.steps["regions"]


def test_an_object_that_passes_behind_another_keeps_its_box():
    watch = Watch()
    for step in range(45):
        behind, before = (60 + 4 * step, 110, 84 + 4 * step, 170), (250 - 4 * step, 100, 286 - 4 * step, 180)
        assert fit(watch.see(painted(GROUND, [behind, before])), behind) > 0.4


def test_a_detector_that_knows_only_one_scale_is_given_whole_frames():
    def one_scale(image):
        verdict = detect(image)
        return replace(verdict, boxes=tuple(one for one in verdict.boxes if (one.right - one.left) * image.width < 20))

    ground, watch, fits = texture((960, 540), 1), Watch(detector=one_scale), []
    for step in range(70):
        edges = (40 + 10 * step, 300, 82 + 10 * step, 390)
        fits.append(fit(watch.see(painted(ground, [edges])), edges))
    assert min(fits[25:]) > 0.6


def test_the_false_boxes_of_regions_go_once_regions_are_given_up():
    def one_scale(image):
        """An object that is too large gets a box around a corner of it."""
        verdict = detect(image)
        is_small = all((one.right - one.left) * image.width < 20 for one in verdict.boxes)
        corners = (
            replace(one, right=(one.left + one.right) / 2, bottom=(2 * one.top + one.bottom) / 3)
            for one in verdict.boxes
        )
        return verdict if is_small else replace(verdict, boxes=tuple(corners))

    ground, watch = texture((960, 540), 1), Watch(detector=one_scale)
    for step in range(50):
        boxes = watch.see(painted(ground, [edges := (40 + 10 * step, 300, 82 + 10 * step, 390)]))
    assert (len(boxes), fit(boxes, edges) > 0.6) == (1, True)
