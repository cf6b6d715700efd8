import random
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paper_fleet import HARD, PaperFleet, core_of, topology_of

from edgenet.fabric.core import events as ev
from edgenet.fabric.wire.envelopes import MessageArrived
from edgenet.fabric.wire.messages import Verdict
from edgenet.fabric.wire.results import Reason
from edgenet.fabric.wire.topics import Address


def only(kind, instructions):
    return [instruction for instruction in instructions if isinstance(instruction, kind)]


def ran(work, data, verdict):
    return ev.Done(work, (ev.Ran(data, verdict, 10),))


def outcomes(fleet):
    return Counter((result.status, result.reason) for _, result in fleet.results)


def mixed(count, seed=0):
    chance = random.Random(seed)
    return [tuple(chance.uniform(0.6, 1) for _ in range(4)) for _ in range(count)]


def first_confident(confidences):
    return next((exit for exit, confidence in enumerate(confidences) if confidence > 0.9), 3)


def test_an_input_leaves_at_the_first_confident_exit():
    core = core_of(topology_of("single"), "cam1")
    first = only(ev.Execute, core.handle(ev.InputArrived("t", "a.png", "picture", 0), 0))
    assert first == [ev.Execute(0, 0, "m1", "run", 0, (ev.Handle("picture"),))]
    second = core.handle(ran(0, "tensors", Verdict(0, 2, 0.9)), 10)
    assert second == [ev.Execute(1, 0, "m1", "run", 1, (ev.Handle("tensors"),))]
    (deliver,) = core.handle(ran(1, "more", Verdict(1, 3, 0.95)), 20)
    result = deliver.result
    assert (result.id, result.input, result.status, result.label) == ("cam1-b1-0", "a.png", "ok", "exit3")
    assert (result.exit, result.path, result.latency_ms) == (1, ("cam1", "cam1"), 20)


def test_a_deadline_yields_the_best_answer_so_far_and_only_once():
    core = core_of(topology_of("single", policy__deadline_ms=500), "cam1")
    core.handle(ev.InputArrived("t", "a", "picture", 0), 0)
    core.handle(ran(0, "tensors", Verdict(0, 2, 0.4)), 16)
    (deliver,) = only(ev.Deliver, core.handle(ev.TimerFired(), 500))
    assert (deliver.result.status, deliver.result.reason, deliver.result.label) == ("degraded", "deadline", "exit2")
    assert not only(ev.Deliver, core.handle(ran(1, "more", Verdict(1, 3, 0.99)), 616))


def test_a_bad_picture_is_an_error_and_the_next_input_runs():
    core = core_of(topology_of("single"), "cam1")
    core.handle(ev.InputArrived("t", "a", "bad", 0), 0)
    core.handle(ev.InputArrived("u", "b", "good", 0), 0)
    deliver, run = core.handle(ev.Done(0, (ev.Failed(Reason.BAD_INPUT, "not a picture"),)), 1)
    assert (deliver.result.status, deliver.result.detail) == ("error", "not a picture")
    assert run.handles == (ev.Handle("good"),)


def test_stopping_ends_open_waiting_and_later_inputs():
    core = core_of(topology_of("single", policy__queue__input_queue_size=1), "cam1")
    for ticket in "ab":
        core.handle(ev.InputArrived(ticket, ticket, "picture", None), 0)
    ends = core.handle(ev.Stopping(), 1) + core.handle(ev.InputArrived("c", "c", "picture", None), 2)
    assert [(end.ticket, end.result.reason) for end in ends] == [(ticket, "stopped") for ticket in "abc"]


def test_a_full_queue_drops_scheduled_inputs():
    fleet = PaperFleet("single")
    fleet.feed([HARD] * 100)
    fleet.run_for(5000)
    assert outcomes(fleet) == {("ok", None): 60, ("dropped", "queue_full"): 40}


def test_scheduled_inputs_that_come_too_soon_are_paced():
    fleet = PaperFleet("single", policy__adapt="interval", policy__interval_min_ms=50)
    fleet.feed([HARD] * 10, gap_ms=25)
    fleet.run_for(1000)
    assert outcomes(fleet) == {("ok", None): 5, ("dropped", "paced"): 5}


def test_a_light_load_stays_local():
    fleet = PaperFleet("mesh3")
    fleet.feed([HARD] * 5, gap_ms=100)
    fleet.run_for(1000)
    assert {result.path for _, result in fleet.results} == {("cam1",) * 4}


def test_the_local_scheduler_sends_no_work():
    fleet = PaperFleet("mesh3", policy__scheduler="local")
    fleet.feed([HARD] * 50)
    fleet.run_for(5000)
    assert outcomes(fleet) == {("ok", None): 50}
    assert {publish.kind for _, publish in fleet.sent} == {"state"}


def test_gossip_carries_measured_stage_and_link_times():
    fleet = PaperFleet("mesh3", link_ms=3)
    fleet.stage_ms = 20
    fleet.feed([HARD] * 60, gap_ms=100)
    fleet.run_for(7000)
    state = fleet.cores["cam1"].state(fleet.now_ms)
    assert state.link_ms == {"nano2": 6, "nano3": 6}
    assert state.stage_ms == pytest.approx([20] * 4, abs=0.1)


def test_a_ring_moves_work_to_the_successor_and_closes_over_a_dead_one():
    fleet = PaperFleet("ring3")
    for moves in ({("cam1", "nano2"), ("nano2", "nano3"), ("nano3", "cam1")}, {("cam1", "nano3"), ("nano3", "cam1")}):
        fleet.results.clear()
        fleet.feed([HARD] * 50)
        fleet.run_for(5000)
        assert {move for _, result in fleet.results for move in pairwise(result.path) if move[0] != move[1]} == moves
        fleet.kill("nano2")
        fleet.run_for(2000)


def test_servers_pass_nothing_on():
    fleet = PaperFleet("dual-server")
    fleet.feed([HARD] * 50)
    fleet.run_for(5000)
    moves = {move for _, result in fleet.results for move in pairwise(result.path) if move[0] != move[1]}
    assert moves == {("cam1", "server1"), ("cam1", "server2")}


def test_a_source_left_alone_answers_from_the_deepest_exit_it_holds():
    fleet = PaperFleet("server", nodes__cam1__stages=[0, 1])
    fleet.feed([HARD] * 20)
    fleet.run_for(300)
    fleet.kill("server1")
    fleet.run_for(3000)
    assert set(outcomes(fleet)) <= {("ok", None), ("degraded", "no_route")}
    assert len(fleet.results) == 20
    assert fleet.results[-1][1].exit == 1
    fleet.boot("server1")
    fleet.run_for(1000)
    fleet.feed([HARD])
    fleet.run_for(1000)
    assert fleet.results[-1][1].path == ("cam1", "cam1", "server1", "server1")


def test_a_peer_on_another_model_is_named_and_not_used():
    fleet = PaperFleet("mesh3", models={"nano2": "m2"})
    fleet.feed([HARD] * 50)
    fleet.run_for(5000)
    assert {node for _, result in fleet.results for node in result.path} == {"cam1", "nano3"}
    assert any(text.startswith("nano2 is not used: it runs model m2, this node runs m1.") for text in fleet.told)


def test_a_silent_loss_is_tried_again_by_the_origin():
    fleet = PaperFleet("mesh3")
    fleet.copies = lambda sender, publish: publish.kind != "answer"
    fleet.feed([HARD] * 30)
    fleet.run_for(25_000)
    assert outcomes(fleet) == {("ok", None): 30}
    assert fleet.cores["cam1"].counts["retries"] > 0


@given(kind=st.sampled_from(["work", "answer", "state", "control"]), payload=st.binary(max_size=60))
def test_garbage_is_counted_and_changes_nothing(kind, payload):
    core = core_of(topology_of("mesh3"), "cam1")
    instructions = core.handle(MessageArrived(Address("nano2", kind, ""), payload), 0)
    assert instructions == only(ev.SetTimer, instructions)
    assert core.counts["malformed"] == 1


HOLDINGS = st.sampled_from([[0, 1, 2, 3], [1], [2], [1, 3], [2, 3]])


@settings(max_examples=25)
@given(
    shape=st.sampled_from(["mesh", "ring"]),
    own=st.sampled_from([[0], [0, 2], [0, 1, 2, 3]]),
    other=HOLDINGS,
    size=st.sampled_from([1, 3, 60]),
    two_sources=st.booleans(),
    seed=st.integers(0, 99),
)
def test_promise_3_holds_whoever_holds_which_stages(shape, own, other, size, two_sources, seed):
    fleet = PaperFleet(
        "mesh3",
        shape=shape,
        policy__adapt="none",
        policy__queue__input_queue_size=size,
        policy__queue__output_queue_size=size,
        nodes__cam1__stages=own,
        nodes__nano2__stages=other,
        nodes__nano3__role="source" if two_sources else "worker",
    )
    for node in fleet.topology.sources:
        for confidences in mixed(120, seed):
            fleet.offer(confidences, node)
    fleet.run_for(60_000)
    assert outcomes(fleet) == {("ok", None): 120 * len(fleet.topology.sources)}
    assert all(result.exit == first_confident(ticket) == len(result.path) - 1 for ticket, result in fleet.results)


@settings(max_examples=20)
@given(name=st.sampled_from(["mesh3", "ring3", "dual-server"]), loss=st.floats(0, 0.3), seed=st.integers(0, 99))
def test_each_input_has_one_outcome_by_its_deadline_under_loss_duplicates_and_a_crash(name, loss, seed):
    chance = random.Random(seed)
    fleet = PaperFleet(name, policy__deadline_ms=2000)
    fleet.copies = lambda *_: 0 if chance.random() < loss else chance.choice([1, 1, 1, 2])
    fleet.feed(mixed(200, seed), gap_ms=15)
    fleet.run_for(chance.uniform(0, 3000))
    fleet.kill(fleet.topology.nodes[-1])
    fleet.run_for(6000)
    assert sorted(int(result.input) for _, result in fleet.results) == list(range(200))
    assert max(result.latency_ms for _, result in fleet.results) <= 2000.001
    assert not any(core.inputs or core.outputs or core.requests for core in fleet.cores.values())


@pytest.mark.parametrize(("share_inputs", "is_too_slow"), [("false", True), ("true", False)])
def test_a_source_is_too_slow_only_if_no_peer_can_give_the_first_answer_in_time(share_inputs, is_too_slow):
    fleet = PaperFleet(
        "mesh3", policy__scheduler="deadline", policy__deadline_ms=500, policy__share_inputs=share_inputs
    )
    fleet.kill("cam1")
    fleet.stage_ms = 600
    fleet.boot("cam1")
    fleet.run_for(2500)
    assert ("too_slow" in fleet.cores["cam1"].state(fleet.now_ms).troubles) == is_too_slow
