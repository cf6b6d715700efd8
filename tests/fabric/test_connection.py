"""What goes wrong with large messages on a slow link, where paho is used as it comes."""

import contextlib
import queue
import socket
import threading
import time
from types import SimpleNamespace

import pytest
from programs import PATIENCE_S, Listener

from edgenet.fabric.topology.brokers import BrokerAddress
from edgenet.fabric.transport.client import connection, paho_client
from edgenet.fabric.transport.client.connection import Connection, start_all

pytestmark = pytest.mark.usefixtures("mosquitto")


class SlowLink:
    """Carries one connection to the broker, each way at `bytes_per_s`; or at 0, not at all."""

    def __init__(self, broker):
        self.bytes_per_s, self._broker, self._sockets = 10**9, broker, contextlib.ExitStack()
        self._server = self._sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address = BrokerAddress(*self._server.getsockname())
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        ends = self._server.accept()[0], socket.create_connection((self._broker.host, self._broker.port))
        for end in ends:
            self._sockets.enter_context(end)
        threading.Thread(target=self._carry, args=ends, daemon=True).start()
        self._carry(*reversed(ends))

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(4096)) and self.bytes_per_s:
                time.sleep(len(data) / self.bytes_per_s)
                sink.sendall(data)

    def close(self):
        self._sockets.close()


@pytest.fixture
def slow(broker, monkeypatch):
    """A connection that listens to `slow/down`, its link, and each payload or change that it has reported."""
    monkeypatch.setattr(connection, "KEEPALIVE_S", 4)
    link, news = SlowLink(broker), queue.SimpleQueue()
    one = Connection(link.address, ["slow/down"], lambda _topic, data, _: news.put(data), lambda: news.put(one.up))
    with contextlib.closing(link), contextlib.closing(one):
        start_all([one])
        assert news.get(timeout=PATIENCE_S) is True
        yield one, link, news


@pytest.mark.slow
def test_a_download_may_take_longer_than_the_keepalive(broker, slow):
    _, link, news = slow
    link.bytes_per_s = 50_000
    with Listener(broker) as sender:
        sender.publish("slow/down", bytes(500_000))
        assert news.get(timeout=PATIENCE_S) == bytes(500_000)


def test_a_ping_whose_answer_waits_behind_a_download_does_not_end_the_connection(monkeypatch):
    """The clock is a fake, and bytes keep coming until the broker goes silent at 100 s."""
    clock, (near, far) = SimpleNamespace(now_s=0.0), socket.socketpair()
    monkeypatch.setattr(paho_client, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    monkeypatch.setattr(paho_client.Client, "_create_socket", lambda _: near)
    client = paho_client.Client("slow", 1 << 20)
    client.connect("unused", keepalive=20)
    with far:
        # CONNACK, and then the start of a PUBLISH of 16 KiB.
        far.sendall(b"\x20\x02\x00\x00\x30\x80\x80\x01")
        while client.socket() and clock.now_s < 200:
            clock.now_s += 2
            if clock.now_s <= 100:
                far.sendall(b"\x00")
            while not client.loop_read() and client.has_unread:
                pass
            client.keep_alive()
        assert clock.now_s == 142
        assert far.recv(4096).count(b"\xc0\x00") == 11


def test_a_stalled_link_holds_a_bounded_backlog(slow):
    one, link, _ = slow
    link.bytes_per_s = 0
    taken = sum(one.publish("slow/up", bytes(1 << 20)) for _ in range(200))
    # The kernel's buffers take some too.
    assert 40 < taken < 80


def test_closing_sends_what_was_published(broker, monkeypatch):
    monkeypatch.setattr(connection, "CLOSE_S", PATIENCE_S)
    with Listener(broker, "slow/last") as listener:
        with Listener(broker) as sender:
            assert all(sender.publish("slow/last", bytes([number]) * 900_000) for number in range(10))
        assert [listener.next()[0] for _ in range(10)] == list(range(10))
