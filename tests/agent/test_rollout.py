import contextlib
import hashlib
import json
import queue
import shutil
import signal
import threading

import msgspec
import pytest
from cameras import jpeg
from programs import Fleet, Listener, until
from tiny_models import save_colour_bundle

import edgenet
from edgenet.agent.control.store import Store
from edgenet.agent.control.transfer import Transfers, Unavailable
from edgenet.agent.node import Node
from edgenet.bundle.manifest import Manifest, open_bundle, seal, write_manifest
from edgenet.errors import EdgenetError
from edgenet.fabric.transport.brokers.local import LocalBroker
from edgenet.fabric.wire.merging import amended
from edgenet.fabric.wire.messages import unpack
from edgenet.fabric.wire.order_envelope import Order, Reply
from edgenet.fabric.wire.orders import DesiredState, Models, Proposal, Pushed
from edgenet.fabric.wire.topics import ORDER
from edgenet.ops.changes import as_pushed, rolled_back, with_model
from edgenet.ops.rollout import Rollout

DEMO = open_bundle("demo").model_id
MESH = '[policy]\nthreshold = 0.9\n[nodes.cam1]\nrole = "source"\n[nodes.nano2]\n'


@pytest.fixture
def colours(tmp_path):
    return save_colour_bundle(tmp_path / "colours", padding_bytes=300_000)


class Load:
    """Keeps a few inputs under way until it is left."""

    def __init__(self, agent):
        self.results, self._agent, self._done = [], agent, threading.Event()
        self._threads = [threading.Thread(target=self._feed) for _ in range(3)]

    def _feed(self):
        while not self._done.is_set():
            self.results.append(self._agent.infer(jpeg("red")))

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()

    def wait_for(self, model):
        start = len(self.results)
        until(lambda: sum(one.model == model for one in self.results[start:]) > 10)


@pytest.mark.slow
def test_a_change_and_a_push_under_load_lose_nothing_even_if_the_source_needs_its_peer(fleet, colours):
    policy = '[policy]\nthreshold = 1\nadapt = "none"\ndeadline_ms = 0\n[emulate]\nmodel_ms = 30'
    fleet.write(f'{policy}\n[nodes.cam1]\nrole = "source"\nstages = [0]\n[nodes.nano2]')
    fleet.start("nano2")
    with edgenet.Agent(fleet.file) as agent:
        assert agent.wait_for_peers(60)
        with Load(agent) as load:
            load.wait_for(DEMO)
            assert fleet.ask("set", "policy.threshold=0.999")["confirmed"] == {"cam1": DEMO, "nano2": DEMO}
            refused = fleet.programs.run("model", "push", fleet.file, "colours", "--node", "cam1", status=2)
            assert "no peer with stage 1" in refused.stderr
            assert set(fleet.ask("model push", "colours")["confirmed"].values()) == {colours.model_id}
            load.wait_for(colours.model_id)
            fleet.state("nano2", lambda state: not state["models"])
            assert set(fleet.ask("model push", "--rollback")["confirmed"].values()) == {DEMO}
            load.wait_for(DEMO)
    assert [one for one in load.results if one.status != "ok"] == []
    assert len({one.id for one in load.results}) == len(load.results)
    assert {(one.label, one.path) for one in load.results if one.model != DEMO} == {("red", ("cam1", "nano2"))}
    assert "red" not in {one.label for one in load.results if one.model == DEMO}


@pytest.mark.slow
def test_settings_are_confirmed_refused_kept_caught_up_with_and_reset(fleet):
    fleet.write(MESH)
    (cam1,) = fleet.start("cam1")
    outcome = fleet.ask("set", "Threshold=0.7", "policy.gossip_ms=200")
    assert (list(outcome["confirmed"]), outcome["away"]) == (["cam1"], ["nano2"])
    for wrong, message in (("threshold=80", "Did you mean 0.8?"), ("share_inputs=true", "only in the node's file")):
        assert message in fleet.programs.run("set", fleet.file, wrong, status=2).stderr
    assert fleet.state("cam1")["threshold"] == 0.7
    fleet.start("nano2")
    fleet.state("nano2", lambda state: state["threshold"] == 0.7)
    cam1.kill()
    with edgenet.Agent(fleet.file, settings={"brokers": []}) as alone:
        assert alone._node.loop.state().threshold == 0.7
    assert fleet.ask("set", "--reset", "threshold")["standing"]["settings"] == ["policy.gossip_ms=200"]
    assert fleet.state("nano2")["threshold"] == 0.9
    assert fleet.ask("set", "--reset")["standing"]["settings"] == []


@pytest.mark.slow
def test_nodes_give_their_orders_back_to_a_broker_that_lost_them(programs):
    with LocalBroker() as local:
        fleet = Fleet(programs, local.address)
        fleet.write(MESH)
        fleet.start("cam1")
        fleet.ask("set", "threshold=0.7")
        local.__exit__()
        local.__enter__()
        fleet.start("nano2")
        assert fleet.state("nano2", lambda state: state["revision"])["threshold"] == 0.7


def test_sighup_reloads_the_file_under_the_operators_settings(fleet, colours):
    fleet.write(MESH)
    (agent,) = fleet.start("cam1")
    fleet.ask("set", "gossip_ms=100")

    def reload(text):
        before = agent.said()
        fleet.write(text)
        agent.send_signal(signal.SIGHUP)
        return until(
            lambda: (said := agent.said()[len(before) :]) and ("reloaded" in said or ".toml:" in said) and said
        )

    assert "Did you mean 0.8?" in reload(MESH.replace("0.9", "80"))
    assert "needs a restart" in reload(MESH + "[nodes.nano3]")
    assert fleet.state("cam1", lambda state: "file_refused" in state["troubles"])["threshold"] == 0.9
    assert "reloaded" in reload('model = "colours"\n' + MESH.replace("0.9", "0.6\ngossip_ms = 900"))
    state = fleet.state("cam1", lambda state: not state["troubles"])
    assert (state["threshold"], state["gossip_ms"], state["model"]) == (0.6, 100, colours.model_id)


@pytest.fixture
def node(fleet):
    """cam1 in this process, with `reread(text)` for a SIGHUP, and `order(kind, message)` for an operator."""
    fleet.write(MESH)
    hangups = queue.SimpleQueue()
    one = Node.from_file(str(fleet.file), [], "cam1", hangups=hangups)
    with contextlib.closing(one), Listener(fleet.broker) as boss:
        one.reread = lambda text: fleet.write(text) or hangups.put(None)
        one.order = lambda kind, message: boss.publish(f"{fleet.root}/_control/{kind}", msgspec.json.encode(message))
        one.start()
        fleet.state("cam1")
        yield one


def test_a_change_that_fails_in_an_unforeseen_way_is_refused(fleet, node):
    node.order("standing", DesiredState(revision=1, settings=("policy.threshold=" + "[" * 5000,)))
    node.reread('model = "~nobody-at-all/model"\n' + MESH)
    state = fleet.state("cam1", lambda state: len(state["troubles"]) == 2 or state["draining"])
    assert (set(state["troubles"]), state["threshold"], node.failure) == (
        {"orders_not_followed", "file_refused"},
        0.9,
        None,
    )


def test_an_order_of_another_release_is_refused_with_the_nodes_release(fleet, node):
    with Listener(fleet.broker, f"{fleet.root}/cam1/control/_control") as replies:
        node.order(ORDER, {"id": "other", "node": "nano2", "body": {"type": "reboot"}})
        node.order(ORDER, {"id": "a", "body": {"type": "reboot"}})
        reply = unpack(replies.next(), Reply)
    assert (reply.id, reply.phase) == ("a", "done")
    assert f"it runs edgenet {edgenet.__version__}" in reply.refused


def test_an_operator_names_the_release_of_a_node_that_does_not_answer(fleet, node, monkeypatch):
    monkeypatch.setattr(node._orders, "hear", lambda _: None)
    for name, value in (("VERSION", "9.0"), ("ACKNOWLEDGE_MS", 0), ("END_MS", 0)):
        monkeypatch.setattr(f"edgenet.agent.control.sender.{name}", value)
    with Rollout(node.loop.topology) as rollout, pytest.raises(EdgenetError, match=r"runs edgenet .*this is 9\.0"):
        rollout.change(rollout.standing, ["policy.threshold"])


def test_a_refused_file_leaves_a_push_that_is_under_way_alone(fleet, node, colours, monkeypatch):
    monkeypatch.setattr("edgenet.fabric.core.models.RETIRE_MS", 0)
    pushed = as_pushed(colours)
    shutil.copytree(colours.folder, Store(fleet.name, "cam1").place_of(pushed.digest))
    standing = amended(DesiredState(), DesiredState(models=Models(fleet=pushed)), [], "a", 1)
    node.order(ORDER, Order(id="a", body=Proposal(standing=standing), lease_ms=600_000))
    fleet.state("cam1", lambda state: state["models"])
    node.reread("shape = 1\n" + MESH)
    fleet.state("cam1", lambda state: state["troubles"])
    node.order("standing", standing)
    assert fleet.state("cam1", lambda state: state["revision"] or state["draining"])["model"] == colours.model_id


@pytest.mark.slow
def test_a_push_goes_to_one_node_first_fails_safely_and_reaches_a_new_board(fleet, colours, tmp_path):
    fleet.write(MESH + "[nodes.nano3]")
    _, nano2 = fleet.start("cam1", "nano2")
    shutil.copytree(colours.folder, broken := tmp_path / "broken")
    (broken / "stage1.onnx").write_bytes(b"no model")
    write_manifest(seal(broken, colours.manifest))
    assert "cannot load it" in fleet.programs.run("model", "push", fleet.file, "broken", status=1).stderr
    assert fleet.ask("model push", "colours", "--node", "cam1")["confirmed"] == {
        "cam1": colours.model_id,
        "nano2": DEMO,
    }
    fleet.ask("model push", "colours")
    shutil.rmtree(colours.folder)
    (nano3,) = fleet.start("nano3", words=["--set", "model=colours"])
    assert "fetching model" in nano3.said()
    assert fleet.state("nano3")["model"] == colours.model_id
    nano2.kill()
    nano2.wait()
    store = Store(fleet.name, "nano2")
    (stored,) = store.folder.glob("bundles/*")
    (stored / "stage0.onnx").write_bytes(b"rot")
    (nano2,) = fleet.start("nano2")
    fleet.state("nano2", lambda state: state["model"] == colours.model_id)
    assert "cannot follow" not in nano2.said()
    with Listener(fleet.broker, f"{fleet.root}/cam1/results") as client:
        client.publish(f"{fleet.root}/cam1/input/x", jpeg("blue"))
        assert json.loads(client.next())["model"] == colours.model_id


def test_a_roll_back_undoes_every_step_of_a_staged_push():
    old, new = (Pushed(digest=digit * 64, model=digit, size=1) for digit in "01")
    standing = before = with_model(DesiredState(), old, [])
    for nodes in (["cam1"], ["nano2"], []):
        standing = with_model(standing, new, nodes)
        assert rolled_back(standing).models == before.models
    assert rolled_back(rolled_back(standing)).models == Models(fleet=new)
    assert rolled_back(with_model(standing, old, [])).models == Models(fleet=new)


def fetch(pushed, source, folder):
    def send(to, payload, broker):
        parties[to].hear("me" if to == "peer" else "peer", payload, broker)

    parties = {"me": Transfers(send, 1, lambda _: None), "peer": Transfers(send, 1, lambda one: source / one.file)}
    parties["me"].fetch(pushed, folder, ["peer"], lambda _: None, is_float=False)


@pytest.mark.parametrize("name", ["manifest.json", "stage1.onnx", "notes.txt"])
def test_a_peers_copy_is_held_to_the_operators_hash_and_size(colours, tmp_path, name):
    pushed, data = as_pushed(colours), (colours.folder / name).read_bytes()
    for forged, message in ((data[:-1] + b"?", "operator's hash"), (data + bytes(20 << 20), "too large")):
        (colours.folder / name).write_bytes(forged)
        with pytest.raises(Unavailable, match=message):
            fetch(pushed, colours.folder, tmp_path / "copy")
        assert not (tmp_path / "copy" / "manifest.json").exists()
    (colours.folder / name).write_bytes(data)
    fetch(pushed, colours.folder, tmp_path / "copy")
    assert open_bundle(tmp_path / "copy").model_id == colours.model_id


@pytest.mark.parametrize("name", ["../out", "/tmp/out", "..", "a/../../out", "a\\..\\out"])
def test_no_path_in_a_manifest_leaves_the_folder(colours, tmp_path, name):
    manifest: Manifest = msgspec.structs.replace(colours.manifest, files={name: hashlib.sha256(b"").hexdigest()})
    (colours.folder / "manifest.json").write_bytes(msgspec.json.encode(manifest))
    with pytest.raises(EdgenetError, match="manifest is refused"):
        fetch(as_pushed(colours), colours.folder, tmp_path / "copy" / "inner")
    assert not (tmp_path / "copy").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["set", "threshold"], 2, "expected KEY=VALUE"),
        (["set", "treshold=1"], 2, "Did you mean threshold?"),
        (["set", "nodes.cam1.threads=1"], 2, "SIGHUP"),
        (["set", "threshold=1"], 1, "No node of the fleet"),
        (["model push", "--rollback", "demo"], 2, "takes no bundle"),
        (["agent", "--node", "cam1", "--set", "model=gone"], 2, "know of no pushed model"),
    ],
)
def test_a_wrong_order_is_named(fleet, words, status, message):
    fleet.write(MESH)
    assert message in fleet.programs.run(*words[0].split(), fleet.file, *words[1:], status=status).stderr
