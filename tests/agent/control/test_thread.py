from types import SimpleNamespace

import pytest

from edgenet.agent.control.thread import ControlThread


class FakeThreads:
    """Keeps each thread's function for the test to call."""

    def __init__(self):
        self.spawned, self.is_exhausted = [], False

    def start(self, name, job):
        if self.is_exhausted:
            raise RuntimeError("can't start new thread")
        self.spawned.append(job)


@pytest.fixture
def threads(monkeypatch):
    fake = FakeThreads()
    monkeypatch.setattr("edgenet.agent.threads.start_thread", fake.start)
    monkeypatch.setattr("edgenet.agent.threads.LINGER_S", 0)
    return fake


def test_one_thread_runs_each_waiting_job_once_and_then_ends(threads):
    done = []
    control = ControlThread(pytest.fail, None)
    first, second = (lambda: done.append(1)), (lambda: done.append(2))
    for job in (first, second, first):
        control.run_soon(job)
    (run,) = threads.spawned
    run()
    assert done == [1, 2]
    control.run_soon(first)
    assert len(threads.spawned) == 2
    control.stop()
    threads.spawned[1]()
    assert done == [1, 2]


def test_a_job_waits_while_the_system_has_no_thread(threads):
    done, retries = [], []
    control = ControlThread(pytest.fail, SimpleNamespace(add=lambda at_ms, call, key: retries.append(call)))
    threads.is_exhausted = True
    control.run_soon(lambda: done.append(1))
    threads.is_exhausted = False
    retries.pop()()
    threads.spawned.pop()()
    assert done == [1]
