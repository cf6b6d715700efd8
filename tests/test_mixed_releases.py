"""The first release's own code, taken from git, beside today's."""

import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from programs import demo_pictures, results_in, save_pictures, until
from tiny_models import save_colour_bundle

import edgenet
from edgenet.bundle.manifest import open_bundle
from edgenet.bundle.pictures import open_picture
from edgenet.wire import messages, tensors

RELEASE = "0fa14a6"
SLOW_SOURCE = """
shape = "server"
policy = {{ share_inputs = true, adapt = "none", deadline_ms = 0, codec = "{}" }}
nodes.cam1 = {{ role = "source", emulate.model_ms = 2000 }}
nodes.server1.role = "server"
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
