"""What an order cannot do without the word of the node's own file."""

import json
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from cameras import jpeg
from programs import Listener, save_pictures
from tiny_models import save_colour_bundle, save_model

import edgenet
from edgenet.agent.control.store import Store
from edgenet.fabric.topology.brokers import BrokerAddress

SOURCE = '[nodes.cam1]\nrole = "source"\n'


@pytest.mark.slow
@pytest.mark.parametrize("words", [(), ("--replace", "colours")], ids=["fleet", "stream"])
def test_a_pushed_model_that_returns_its_input_needs_the_files_consent(fleet, tmp_path, words):
    text = "(float[1,3,16,16] x) => (float[1,3,16,16] y) { a = Mul(x, one) y = Mul(a, one) }"
    save_model(tmp_path / "mirror.onnx", text, {"one": np.float32([1])})
    fleet.programs.run("model", "split", "mirror.onnx", "--stages", 1, "--out", "mirror")
    save_colour_bundle(tmp_path / "colours")
    nodes = f"{SOURCE}streams.door = {{topic = 'door', model = 'colours'}}"
    fleet.write(nodes)
    with edgenet.Agent(fleet.file):
        refused = fleet.programs.run("model", "push", fleet.file, "mirror", *words, status=1)
    assert "outputs.allow_pushed_tensors" in refused.stderr
    if not words:
        fleet.write(f"outputs.allow_pushed_tensors = true\n{nodes}")
        with edgenet.Agent(fleet.file) as agent:
            fleet.programs.run("model", "push", fleet.file, "mirror")
            assert agent.infer(jpeg("red")).outputs
        fleet.write(nodes)
        with edgenet.Agent(fleet.file) as agent:  # The stored orders need that consent too.
            assert agent.infer(jpeg("red")).outputs is None


@pytest.fixture
def open_broker(fleet, monkeypatch):
    """To this process, the tests' broker seems to have a second port, on every network."""
    addresses = SimpleNamespace(ip="127.0.0.1", port=fleet.broker.port), SimpleNamespace(ip="0.0.0.0", port=9001)
    sockets = [SimpleNamespace(laddr=one, status=psutil.CONN_LISTEN, pid=77) for one in addresses]
    monkeypatch.setattr(psutil, "net_connections", lambda *_: sockets)


def test_no_order_is_taken_through_a_broker_that_anyone_can_use(fleet, open_broker, tmp_path):
    save_colour_bundle(tmp_path / "colours")
    save_pictures(tmp_path / "pictures", 2)
    fleet.write(SOURCE)
    with Listener(fleet.broker, f"{fleet.root}/cam1/results") as stranger:
        planted = {"revision": 7, "settings": ["policy.threshold=0.01"]}
        stranger.publish(f"{fleet.root}/_control/standing", json.dumps(planted).encode(), retain=True)
        with edgenet.Agent(fleet.file):
            push = fleet.programs.run("model", "push", fleet.file, "colours", status=1)
            play = fleet.programs.run("replay", fleet.file, "--inputs", "pictures", "--on-node", status=2)
            assert all("allow_anonymous_orders" in one.stderr for one in (push, play))
            assert fleet.state("cam1")["revision"] == 0
            stranger.publish(f"{fleet.root}/cam1/input/a", jpeg("red"))
            assert json.loads(stranger.next())["status"] == "ok"
    assert not {"standing.json", "bundles"} & {one.name for one in Store(fleet.name, "cam1").folder.iterdir()}
    fleet.write(f"allow_anonymous_orders = true\n{SOURCE}")
    with edgenet.Agent(fleet.file):
        fleet.state("cam1", lambda state: state["revision"] >= 7)


def test_which_brokers_are_trusted():
    from edgenet.fabric.transport.security.credentials import Credentials
    from edgenet.fabric.transport.security.trust import is_trusted

    plain, tls = BrokerAddress("192.0.2.1", 1), BrokerAddress("192.0.2.1", 1, tls=True)
    password, only_authority = Credentials(None, ("me", "secret"), None), Credentials(None, None, None)
    certificate = Credentials(None, None, "node", has_certificate=True)
    trusted = [(plain, password), (tls, certificate), (BrokerAddress("localhost", 1), None)]
    assert all(is_trusted(*pair) for pair in trusted)
    assert not any(is_trusted(*pair) for pair in [(plain, None), (tls, only_authority), (plain, certificate)])
