"""How givers of frames wait for a node, with a core that the test scripts."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from paper_fleet import core_of, topology_of
from programs import until

from edgenet.agent.runner import AHEAD, LARGE_BYTES, Runner, Runners, Ticket
from edgenet.agent.threads import Threads
from edgenet.fabric.core import events as ev
from edgenet.fabric.core.requests.intake import MAX_HELD_BYTES
from edgenet.fabric.wire.results import Result
from edgenet.streams.actions import Frame
from edgenet.streams.program import StreamProgram


@pytest.fixture
def node():
    runs, results = [], []
    delivery = SimpleNamespace(put=lambda result, *_: results.append(result.input), flush=lambda: None)
    runners = Runners(
        SimpleNamespace(node="cam1", handle=runs.append, outlook=None), delivery, Threads("cam1", pytest.fail)
    )
    return SimpleNamespace(runs=runs, results=results, runners=runners, runner=Runner(StreamProgram(), runners))


def give(node, name, data=b""):
    frame = Frame(name, data, None, Ticket())
    (thread := threading.Thread(target=node.runner.take_in_turn, args=(frame,), daemon=True)).start()
    return thread


def accept(run):
    run.ticket.program.on_reply(ev.Accept(run.ticket, 0))


def answer(run):
    run.ticket.program.on_reply(ev.Deliver(run.ticket, Result(id="", input=run.name, status="ok"), None, 0))


def test_a_newcomer_does_not_pass_a_giver_that_waits(node):
    for _ in range(AHEAD):
        give(node, "ahead").join()
    waiting = give(node, "waiting")
    until(node.runner._door.locked)
    accept(node.runs[0])
    newcomer = give(node, "newcomer")
    newcomer.join(0.1)
    assert len(node.runs) == AHEAD
    for run in node.runs[1:AHEAD]:
        accept(run)
    waiting.join()
    newcomer.join()
    assert len(node.runs) == AHEAD + 2


def test_a_large_input_waits_alone(node):
    give(node, "first", large := np.broadcast_to(np.uint8(0), (LARGE_BYTES + 1,))).join()
    second = give(node, "second", large)
    until(node.runner._door.locked)
    assert len(node.runs) == 1
    accept(node.runs[0])
    second.join()
    assert [run.giver_waits for run in node.runs] == [True, True]


def test_the_core_never_drops_an_input_whose_giver_waits():
    core = core_of(topology_of("single"), "cam1")
    arrival = ev.InputArrived(None, "", b"", None, size=MAX_HELD_BYTES, giver_waits=True)
    assert not any(isinstance(one, ev.Deliver) for _ in range(AHEAD) for one in core.handle(arrival, 0))


def test_ctrl_c_before_the_core_has_the_frame_holds_up_no_later_frame(node):
    def interrupt(_):
        raise KeyboardInterrupt

    node.runners.in_order, node.runners.handle = True, interrupt
    for _ in range(AHEAD + 1):
        with pytest.raises(KeyboardInterrupt):
            node.runner.take_in_turn(Frame("lost", b"", None, Ticket()))
    node.runners.handle = answer
    node.runner.take_in_turn(Frame("later", b"", None, Ticket()))
    assert (node.results, node.runner.is_busy) == (["later"], False)


def test_an_offer_is_told_of_its_acceptance_even_if_its_result_came_first(node):
    accepted = []
    node.runner.take(Frame("offer", b"", None, Ticket(on_accept=accepted.append)))
    answer(node.runs[0])
    accept(node.runs[0])
    assert accepted == [0]
