"""The first release's own code, taken from git, beside today's."""

import io
import itertools
import json
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest
from cameras import jpeg
from programs import Listener, demo_pictures, results_in, save_pictures, until
from tiny_models import save_colour_bundle

import edgenet
from edgenet.bundle.manifest import open_bundle
from edgenet.bundle.pictures import open_picture
from edgenet.release import VERSION
from edgenet.wire import messages, tensors

RELEASE = "0fa14a6"
SLOW_SOURCE = """
shape = "server"
policy = {{ share_inputs = true, adapt = "none", deadline_ms = 0, codec = "{}" }}
nodes.cam1 = {{ role = "source", emulate.model_ms = 2000 }}
nodes.server1.role = "server"
"""
# Every input needs a peer, and at 20 inputs a second both peers get work.
BUSY_MESH = """
policy = { adapt = "none", deadline_ms = 0 }
nodes.cam1 = { role = "source", stages = [0] }
nodes.nano2.emulate.model_ms = 200
nodes.nano3.emulate.model_ms = 200
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The words that start Python with that release as `edgenet`."""
    command = ["git", "-C", Path(__file__).parent.parent, "archive", RELEASE, "edgenet", "models", "topologies"]
    if not shutil.which("git") or (done := subprocess.run(command, capture_output=True, check=False)).returncode:
        pytest.skip("the release's commit is not in this copy's history")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder)
    return "env", "-C", folder, sys.executable


def test_the_release_reads_compressed_integers_exactly(released):
    arrays = {"levels": np.arange(4096, dtype=np.uint8).reshape(1, 4, 32, 32), "ids": np.arange(900) % 200 - 70}
    packed = tensors.encode(arrays, "uint8")
    assert [one.codec for one in packed] == ["uint8", "uint8"]
    code = (
        "import json, sys; from edgenet.wire import messages as m, tensors as t; assert not hasattr(t, 'as_file');"
        "read = t.decode(m.unpack(sys.stdin.buffer.read(), m.OutputTensors).tensors);"
        "print(json.dumps({name: (one.dtype.name, one.tolist()) for name, one in read.items()}))"
    )
    data = messages.pack(messages.OutputTensors(packed))
    read = json.loads(subprocess.run([*released, "-c", code], input=data, capture_output=True, check=True).stdout)
    assert read == {name: [one.dtype.name, one.tolist()] for name, one in arrays.items()}


def test_the_release_opens_a_new_float_bundle_and_refuses_format_2_in_words(released, tmp_path):
    bundle = save_colour_bundle(tmp_path / "b")
    check = [*released, "-m", "edgenet", "check", tmp_path / "b", "--json"]
    assert json.loads(subprocess.run(check, capture_output=True, check=True).stdout)["model"] == bundle.model_id
    path = tmp_path / "b" / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    assert open_bundle(tmp_path / "b").model_id == bundle.model_id
    assert b"Upgrade edgenet" in subprocess.run(check, capture_output=True, check=False).stdout


def test_a_push_of_format_2_names_the_boards_to_upgrade(released, fleet, tmp_path):
    path = save_colour_bundle(tmp_path / "b").folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    fleet.write(SLOW_SOURCE.format("auto"))
    fleet.programs.start("agent", fleet.file, "--node", "server1", program=(*released, "-m", "edgenet"))
    fleet.state("server1")
    assert "Upgrade edgenet on server1" in fleet.programs.run("model", "push", fleet.file, "b", status=1).stderr


@pytest.mark.parametrize("codec", ["raw", "auto"])
def test_the_releases_agent_answers_todays_copies(released, fleet, codec):
    fleet.write(SLOW_SOURCE.format(codec))
    frames = [np.asarray(open_picture(one).resize((640, 480))) for one in demo_pictures(10).values()]
    with edgenet.Agent("single", settings={"policy.deadline_ms": 0}) as alone:
        expected = [alone.infer(frame) for frame in frames]
    fleet.programs.start("agent", fleet.file, "--node", "server1", program=(*released, "-m", "edgenet"))
    with edgenet.Agent(fleet.file) as camera:
        assert camera.wait_for_peers(60)
        results = [camera.infer(frame) for frame in frames]
        state = fleet.state("cam1", lambda state: state["counts"].get("tokens_out") == 10)
    assert {(one.path[0], one.model) for one in results} == {("server1", "e060b7395c9c")}
    assert [one.confidence for one in results] == pytest.approx([one.confidence for one in expected], abs=1e-5)
    assert state["sent"]["server1"][1] < 10 * (28 * 28 * 3 + 300), "a byte for each of the model's values"


def test_todays_agent_answers_the_releases_files(released, fleet, tmp_path):
    fleet.write(SLOW_SOURCE.format("auto"))
    fleet.start("server1")
    feed = ["--inputs", save_pictures(tmp_path / "in", 20), "--exit-when-done", "--out", tmp_path / "out"]
    old = fleet.programs.start("agent", fleet.file, "--node", "cam1", *feed, program=(*released, "-m", "edgenet"))
    until(lambda: old.poll() is not None)
    results = results_in(tmp_path / "out")
    assert [one["status"] for one in results] == ["ok"] * 20
    assert sum(one["path"][0] == "server1" for one in results) >= 15


def test_a_fleet_is_upgraded_node_by_node_under_load_and_keeps_its_orders(released, fleet, tmp_path):
    old, nodes = (*released, "-m", "edgenet"), ("nano2", "nano3", "cam1")
    fleet.write(BUSY_MESH)
    agents = {node: fleet.programs.start("agent", fleet.file, "--node", node, program=old) for node in nodes}
    for node in nodes:
        fleet.state(node)
    model = save_colour_bundle(tmp_path / "b").model_id
    for words in (["set", fleet.file, "policy.threshold=0.7"], ["model", "push", fleet.file, tmp_path / "b"]):
        assert (order := fleet.programs.start(*words, program=old)).wait() == 0, order.said()
    fleet.state("cam1", lambda state: state["model"] == model)
    names, picture, results = map(str, itertools.count()), jpeg("red"), {}

    with Listener(fleet.broker, f"{fleet.root}/cam1/results") as client:

        def feed_until(is_done):
            """Every input that is sent meanwhile must be answered."""
            sent = []
            while not is_done(sent):
                sent.append(next(names))
                client.publish(f"{fleet.root}/cam1/input/{sent[-1]}", picture)
                time.sleep(0.05)
            while not results.keys() >= set(sent):
                result = json.loads(client.next())
                assert result["input"] not in results
                results[result["input"]] = result
            return {node for name in sent for node in results[name]["path"]}

        def meet_peers():
            """A source that has just started has no route to its later stages until it has heard its peers."""
            before = set(results)
            until(lambda: feed_until(lambda sent: len(sent) == 10) == set(nodes))
            for name in results.keys() - before:
                one = results.pop(name)
                assert (one["status"], one["reason"]) in (("ok", None), ("degraded", "no_route"))
                assert (one["model"], one["label"]) == (model, "red")

        meet_peers()
        for node in nodes:
            agents[node].terminate()
            if node != "cam1":
                feed_until(lambda _, node=node: agents[node].poll() is not None)
            assert agents[node].wait() == 0
            agents[node] = fleet.programs.start("agent", fleet.file, "--node", node)
            if node != "cam1":
                feed_until(lambda _, node=node: "connected to" in agents[node].said())
            state = fleet.state(node, lambda state: state["release"] == VERSION)
            assert (state["model"], state["threshold"]) == (model, 0.7)
            if node == "cam1":
                meet_peers()
            until(lambda node=node: feed_until(lambda sent: len(sent) == 10) >= {node, nodes[0]})
    assert {(one["status"], one["model"], one["label"]) for one in results.values()} == {("ok", model, "red")}
