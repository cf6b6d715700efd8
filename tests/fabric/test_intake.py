"""Slow models and many cameras, with real cores on a fake clock."""

import random
from collections import Counter

import pytest
from paper_fleet import HARD, PaperFleet

from edgenet.fabric.core import events as ev

SURE = (1.0,) * 4


def fleet_of(first_ms, **settings):
    settings |= {"model": "demo", "policy__scheduler": "deadline", "policy__adapt": "none"}
    return PaperFleet("single", stage_ms=first_ms, **settings)


def film(fleet, cameras, fps, seconds, seed=0):
    chance = random.Random(seed)
    for camera in range(cameras):
        phase_ms = chance.uniform(0, 1000 / fps)
        for number in range(int(fps * seconds)):
            in_ms = phase_ms + 1000 * number / fps
            arrival = ev.InputArrived(camera, str(number), SURE, fleet.now_ms + in_ms, None, f"camera{camera}", True)
            fleet.tell("cam1", arrival, in_ms)


@pytest.mark.parametrize("first_ms", [560, 700, 5000])
def test_an_unset_deadline_follows_a_slow_model(first_ms):
    fleet = fleet_of(first_ms)
    film(fleet, 1, 10, 30)
    fleet.run_for(50_000)
    assert {result.status for _, result in fleet.results} == {"ok"}
    assert len(fleet.results) >= 0.95 * 30_000 / first_ms


def test_it_follows_a_board_that_throttles_too():
    fleet = fleet_of(300)
    fleet.stage_ms = 3000
    film(fleet, 1, 10, 120)
    fleet.run_for(130_000)
    assert [result.status for _, result in fleet.results[-25:]] == ["ok"] * 25


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fps", [1, 5, 25])
@pytest.mark.parametrize("settings", [{}, {"policy__deadline_ms": 500}], ids=["unset", "set"])
def test_four_cameras_share_a_slow_model_evenly(settings, fps, seed):
    fleet = fleet_of(380, **settings)
    film(fleet, 4, fps, 60, seed)
    fleet.run_for(65_000)
    assert {result.status for _, result in fleet.results} == {"ok"}
    answers = Counter(camera for camera, _ in fleet.results)
    assert min(answers[camera] for camera in range(4)) >= 0.8 * max(answers.values())
    # A frame may wait only 55 ms for a deadline of 500, so the node often has to wait for a new one.
    assert answers.total() >= (60 if settings else 0.95 * 60_000 / 380)


@pytest.mark.parametrize("settings", [{}, {"policy__deadline_ms": 500}], ids=["unset", "set"])
def test_inputs_that_can_wait_get_their_turn_beside_cameras(settings):
    fleet = fleet_of(380, **settings)
    film(fleet, 4, 5, 60)
    for _ in range(10):
        fleet.offer(SURE)
    fleet.run_for(60_000)
    assert [result.status for _, result in fleet.results if result.input == "offer"] == ["ok"] * 10


def pictures(fleet, count, gap_ms):
    """As a topic gives them."""
    for number in range(count):
        at_ms = fleet.now_ms + number * gap_ms
        fleet.tell("cam1", ev.InputArrived(number, "", HARD, at_ms, stream="door", has_deadline=False), number * gap_ms)


def test_a_picture_with_no_deadline_runs_to_its_end_and_is_not_starved():
    fleet = fleet_of(100, policy__deadline_ms=250)
    film(fleet, 2, 25, 60)
    pictures(fleet, 20, 1)
    fleet.run_for(50_000)
    assert [(result.status, result.exit) for _, result in fleet.results if not result.input] == [("ok", 3)] * 20


def test_a_topic_that_never_stops_falls_only_so_far_behind_and_each_picture_gets_a_result():
    fleet = fleet_of(100)
    pictures(fleet, 600, 100)
    fleet.run_for(90_000)
    assert sorted(number for number, _ in fleet.results) == list(range(600))
    assert max(result.latency_ms for number, result in fleet.results if number < 500) < 6000
