"""Several models in one core: adding, switching and retiring them, on a fake clock."""

from collections import Counter

import pytest
from faults import World
from msgspec.structs import replace
from paper_fleet import core_of, model_of, topology_of
from test_faults import load, world_of

from edgenet.fabric.core import events as ev
from edgenet.fabric.core.models import RETIRE_MS
from edgenet.fabric.wire.envelopes import MessageArrived, Publish
from edgenet.fabric.wire.messages import Verdict, pack_state, unpack_state
from edgenet.fabric.wire.topics import Address


def only(kind, instructions):
    return [instruction for instruction in instructions if isinstance(instruction, kind)]


def states(instructions):
    return [unpack_state(one.payload) for one in only(Publish, instructions) if one.kind == "state"]


def test_a_request_keeps_the_model_that_it_started_on_and_the_old_model_then_goes():
    topology = topology_of("single")
    core = core_of(topology, "cam1")
    core.handle(ev.InputArrived("old", "a", "picture", 0), 0)
    told = states(core.handle(model_of(topology, "cam1", "m2", labels=("w", "x", "y", "z")), 1))
    assert [(one.model, one.models, one.spare) for one in told] == [
        ("m1", ("m1", "m2"), False),
        ("m2", ("m1", "m2"), True),
    ]
    core.handle(ev.ModelSwitched("m2"), 2)
    core.handle(ev.ModelRetired("m1"), 2)
    core.handle(ev.InputArrived("new", "b", "picture", 3), 3)
    assert core.state(3).backlog_ms == pytest.approx(2 * 18.75)
    assert not only(ev.Unload, core.handle(ev.TimerFired(), 2 * RETIRE_MS))
    sure = (ev.Ran("tensors", Verdict(0, 1, 0.99), 10),)
    old, work = core.handle(ev.Done(0, sure), 2 * RETIRE_MS)
    (new,) = core.handle(ev.Done(work.work, sure), 2 * RETIRE_MS)
    assert [(one.result.model, one.result.label) for one in (old, new)] == [("m1", "exit1"), ("m2", "x")]
    last = core.handle(ev.TimerFired(), 3 * RETIRE_MS + 1)
    assert only(ev.Unload, last) == [ev.Unload("m1")]
    assert [(one.model, one.models) for one in states(last)] == [("m2", ())]


def test_adding_a_retired_model_again_keeps_it_and_the_current_one_is_never_retired():
    topology = topology_of("single")
    core, spare = core_of(topology, "cam1"), model_of(topology, "cam1", "m2")
    for event in (spare, ev.ModelRetired("m2"), spare, ev.ModelRetired("m1"), ev.ModelRetired("unknown")):
        core.handle(event, 0)
    assert not only(ev.Unload, core.handle(ev.TimerFired(), 10 * RETIRE_MS))


def push(world: World, model):
    for turn, name in enumerate(world.boards):
        world.after(200 + 130 * turn, world.add, name, model)
        world.after(1000 + 170 * turn, world.switch, name, model)


@pytest.mark.parametrize("scheduler", ["deadline", "queue"])
def test_a_push_and_a_rollback_lose_nothing_although_the_source_needs_its_peers(scheduler):
    world = world_of(stages=[0], scheduler=scheduler)
    pings = Counter()
    transmit = world.transmit
    world.transmit = lambda sender, one: (pings.update([b"ping" in one.payload[:12]]), transmit(sender, one))
    load(world, 6)
    usual = pings.pop(True)
    for model in (1, 0):
        push(world, model)
        assert load(world, 6)[0] == 1
        assert world.inputs[-10].result.model == str(model)
        assert [board.loaded for board in world.boards.values()] == [{str(model)}] * 3
        assert pings.pop(True) <= 1.1 * usual
    assert not world.boards["n0"].core.counts["retries"]


def test_peers_that_stay_on_a_retired_model_are_in_the_end_asked_to_stop():
    world = world_of(2, stages=[0], give_up_s=5)
    world.switch("n1", 1)
    assert load(world, 4, gap_ms=50)[0] == 1
    load(world, 6, gap_ms=50)
    assert world.boards["n1"].loaded == {"1"}
    assert any(text.startswith("n0: n1 is not used: it runs model 1, this node runs 0.") for text in world.told)


def test_gossip_that_comes_late_does_not_take_a_peer_s_new_model_away():
    topology = topology_of("mesh3")
    core, peer = core_of(topology, "cam1"), core_of(topology, "nano2")
    early = peer.state(100)
    for state in (*states(peer.handle(model_of(topology, "nano2", "m2"), 200)), early):
        core.handle(MessageArrived(Address("nano2", "state", ""), pack_state(state)), 300)
    assert set(core.peers.get("nano2").routes) == {"m1", "m2"}


def test_an_agent_of_another_protocol_is_not_used_and_the_log_says_why():
    topology = topology_of("mesh3")
    core, state = core_of(topology, "cam1"), replace(core_of(topology, "nano2").state(0), protocol=1)
    gossip = MessageArrived(Address("nano2", "state", ""), pack_state(state))
    instructions = [one for event in (gossip, gossip, ev.TimerFired()) for one in core.handle(event, 0)]
    (told,) = only(ev.Tell, instructions)
    assert told.text.startswith("nano2 is not used: it speaks protocol 1, this node speaks 2.")
    assert (only(Publish, instructions), core.peers.hops("m1", 1), core.peers.missing("m1")) == ([], [], ["nano3"])
