"""The one thread for sockets and timers, which all nodes of a process share."""

import contextlib
import queue
import socket
import sys
import threading
from functools import partial

import pytest
from programs import PATIENCE_S, Listener, until

import edgenet
from edgenet.clock import now_ms
from edgenet.fabric.topology.brokers import BrokerAddress
from edgenet.fabric.transport.client.connection import Connection
from edgenet.io_loop import Timers


@pytest.fixture
def calls():
    return queue.SimpleQueue()


@pytest.fixture
def timers():
    yield (timers := Timers())
    timers.stop()


def test_timers_fire_in_order_and_a_key_replaces(timers, calls):
    at_ms = now_ms()
    for name, after_ms, key in [("c", 20, ""), ("replaced", 0, "k"), ("a", 10, "k"), ("b", 10, "")]:
        timers.add(at_ms + after_ms, partial(calls.put, name), key)
    timers.start()
    assert [calls.get(timeout=PATIENCE_S) for _ in range(3)] == ["a", "b", "c"]
    assert now_ms() >= at_ms + 20


def test_stopped_timers_never_fire_unless_they_are_flushed(timers, calls):
    for flush in (False, True):
        (stopped := Timers()).start()
        stopped.add(now_ms() + 600_000, partial(calls.put, f"flush={flush}"))
        stopped.stop(flush)
        stopped.add(0, partial(calls.put, "late"))
    timers.add(now_ms() + 20, partial(calls.put, "end"))
    timers.start()
    assert [calls.get(timeout=PATIENCE_S) for _ in range(2)] == ["flush=True", "end"]


def test_a_timer_that_keeps_setting_itself_starves_no_socket(timers, broker):
    def again():
        timers.add(0, again)

    again()
    timers.start()
    with Listener(broker, "busy") as listener:
        listener.publish("busy", b"heard")
        assert listener.next() == b"heard"


def test_a_failing_timer_stops_its_own_node_and_no_other():
    with edgenet.Agent("single") as failing, edgenet.Agent("single") as other:
        failing._node._timer.add(0, sys.exit)
        assert "SystemExit" in str(until(lambda: failing._node.failure))
        other._node._timer.add(0, (fired := threading.Event()).set)
        assert fired.wait(PATIENCE_S)
        assert other._node.failure is None


def test_a_handshake_that_hangs_delays_no_other_connection(broker):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE_S)
        stuck = Connection(BrokerAddress(*server.getsockname(), tls=True), [], print, int)
        stuck.start()
        with contextlib.closing(stuck), server.accept()[0], Listener(broker, "beside") as listener:
            listener.publish("beside", b"heard")
            assert (listener.next(), stuck.up, stuck.problem) == (b"heard", False, "")


def test_a_burst_of_small_messages_arrives_whole_and_in_order(broker):
    with Listener(broker, "burst") as listener:
        assert all(listener.publish("burst", b"%d" % number) for number in range(500))
        assert [int(listener.next()) for _ in range(500)] == list(range(500))
