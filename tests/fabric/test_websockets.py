"""Brokers as other clients name them, and over WebSockets."""

import os
import signal

import pytest
from programs import Fleet, LastingBroker, is_listening, summary_in, until
from tiny_models import save_colour_bundle

from edgenet.errors import EdgenetError, InputError
from edgenet.fabric.topology.brokers import BrokerAddress
from edgenet.fabric.transport.brokers.local import free_port
from edgenet.fabric.transport.brokers.mosquitto import Members
from edgenet.fabric.transport.client.connection import Connection, connect, start_all
from edgenet.fabric.transport.security.setup import Setup


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("TCP://host", "mqtt://host:1883"),
        ("ssl://host:1", "mqtts://host:1"),
        ("ws://host", "ws://host:80/mqtt"),
        ("wss://[::1]/api/mqtt?site=1", "wss://[::1]:443/api/mqtt?site=1"),
        ("ws://host:9001/", "ws://host:9001/"),
    ],
)
def test_spellings(text, plain):
    assert BrokerAddress.parse(text) == BrokerAddress.parse(plain)
    assert str(BrokerAddress.parse(text)) == plain


@pytest.fixture
def both(programs, mosquitto):
    """One broker, and its address for WebSockets."""
    address = BrokerAddress.parse(f"ws://127.0.0.1:{free_port()}/mqtt")
    broker = LastingBroker(programs, f"listener {address.port} 127.0.0.1", "protocol websockets", "socket_domain ipv4")
    until(lambda: is_listening(address))
    return broker, address


@pytest.mark.slow
def test_a_fleet_shares_work_over_websockets(both, programs, tmp_path):
    fleet = Fleet(programs, both[1])
    save_colour_bundle(tmp_path / "colours")
    policy = 'policy = {deadline_ms = 0, adapt = "none"}\n'
    fleet.write(policy + 'model = "colours"\nnodes = {a = {role = "source", stages = [0]}, b = {}}')
    programs.run("run", fleet.file, "--count", 10, "--out", "out")
    assert summary_in(tmp_path / "out")["exits"] == [0, 10]


def test_messages_that_overfill_the_socket_arrive_whole_and_in_order(both):
    """The subscriber uses TCP, because Mosquitto 2.0 sends large messages very slowly over WebSockets."""
    (broker, address), payloads, heard = both, [os.urandom(size) for size in (6_000_000, 10, 3_000_000, 200_000)], []
    sender = Connection(address, [], lambda *_: None, int)
    receiver = Connection(broker.address, ["big"], lambda _, data, __: heard.append(data), int, max_bytes=1 << 24)
    start_all([sender, receiver])
    broker.process.send_signal(signal.SIGSTOP)
    assert all(sender.publish("big", payload) for payload in payloads)
    broker.process.send_signal(signal.SIGCONT)
    until(lambda: len(heard) == len(payloads))
    for connection in (sender, receiver):
        connection.close()
    assert heard == payloads


def test_a_port_that_has_no_websockets_is_told(both):
    with pytest.raises(EdgenetError, match="it opened no WebSocket"):
        connect([BrokerAddress.parse(f"ws://127.0.0.1:{both[0].address.port}")], [], lambda *_: None)


def test_no_acl_is_written_for_a_stream_topic_that_would_open_the_fleets_own(tmp_path):
    for topic in ("#", "+/+/+/+/standing", "$share/a/edgenet/#"):
        with pytest.raises(InputError, match="also matches the fleet's own topics"):
            Setup(tmp_path).write("yard", Members(["a"], ["mqtts://host"], {"a": [topic]}), [])
