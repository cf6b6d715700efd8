"""An order's life on a node, on a fake clock and with the control thread's jobs run by the test."""

import pytest

from edgenet.agent.control.experiments import Experiments
from edgenet.agent.control.leases import LeaseHolder
from edgenet.errors import EdgenetError
from edgenet.fabric.wire.experiments import Experiment
from edgenet.fabric.wire.order_envelope import Order


class FakeNode:
    def __init__(self):
        self.now_ms, self.settings, self.replies, self._jobs, self._timers = 0, [], [], [], {}
        self.experiments = Experiments("cam1", True, self.settings.append)
        self._holder = LeaseHolder(self.experiments, self, self.replies.append)
        self.run_soon = self._jobs.append

    def run_at(self, at_ms, job):
        self._timers[job] = at_ms

    def hear(self, id, lease_ms=5000):
        self._holder.hear(Order(id=id, lease_ms=lease_ms, body=Experiment(settings=[id])), 0)

    def work(self):
        """Returns the replies since the last call."""
        for job, at_ms in list(self._timers.items()):
            if at_ms <= self.now_ms:
                del self._timers[job]
                self._jobs.append(job)
        while self._jobs:
            self._jobs.pop(0)()
        replies = [(one.id, one.refused or one.phase) for one in self.replies]
        self.replies.clear()
        return replies


@pytest.fixture
def node(monkeypatch):
    fake = FakeNode()
    monkeypatch.setattr("edgenet.agent.control.leases.now_ms", lambda: fake.now_ms)
    return fake


def test_every_copy_is_answered_and_the_order_is_followed_once(node):
    node.hear("a")
    node.hear("a")
    assert node.work() == [("a", "working"), ("a", "working"), ("a", "done")]
    node.hear("a")
    assert (node.work(), node.settings) == ([("a", "done")], [["a"]])


def test_an_end_is_confirmed_once_it_is_carried_out_and_a_late_copy_starts_nothing(node):
    node.hear("a")
    node.work()
    node.hear("a", lease_ms=0)
    assert node.replies == []
    assert node.work() == [("a", "ended")]
    node.hear("a")
    node.hear("a", lease_ms=0)
    assert (node.work(), node.settings) == ([("a", "ended")], [["a"], []])


def test_a_second_operator_is_refused_until_the_first_lease_lapses(node):
    node.hear("a")
    node.work()
    with pytest.raises(EdgenetError, match="in another run"):
        node.hear("b")
    node.hear("b", lease_ms=0)
    node.now_ms = 5000
    node.hear("c")
    assert node.work() == [("b", "ended"), ("c", "working"), ("c", "done")]
    assert node.settings == [["a"], [], ["c"]]


def test_a_copy_renews_the_lease_and_a_run_that_lapsed_does_not_start_again(node):
    for node.now_ms in (0, 4000, 8000):
        node.hear("a")
        node.work()
    assert node.settings == [["a"]]
    node.now_ms = 13_000
    node.work()
    node.hear("a")
    assert "lost touch" in node.work()[-1][1]
    assert node.settings == [["a"], []]


def test_an_unforeseen_error_becomes_a_refusal(node, monkeypatch):
    monkeypatch.setattr(node.experiments, "follow", lambda *_: 1 / 0)
    node.hear("a")
    assert node.work()[-1] == ("a", "ZeroDivisionError: division by zero")
