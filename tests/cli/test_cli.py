import json
import shutil

import pytest
from manual import ROOT

from edgenet.fabric.transport.brokers.local import free_port
from edgenet.release import DEMO_BUNDLE

GRAPH = ROOT / "examples" / "dataflow" / "detect_recognise.toml"


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("run mesh3 --set policy.treshold=0.8", 2, "policy.treshold is not a known key. Did you mean threshold?"),
        ("run mesh3 --set threshold=0.8", 2, "threshold is not a known key. Did you mean policy.threshold?"),
        ("check mesh3 --set format=2 --set novel=1", 2, "has format 2, but this release reads format 1. Upgrade"),
        ("check mesh3 --set policy.threshold=80", 2, "Did you mean 0.8?"),
        ("agent mesh3 --node nano", 2, "has no node nano. Did you mean"),
        ("agent mesh3 --node nano2", 2, "names no broker"),
        ("agent mesh3 --node nano2 --rate 5", 2, "nano2 is a worker and takes no inputs"),
        ("run yard.toml", 2, "yard.toml: is neither a file nor a built-in topology"),
        ("run single --inputs nowhere", 2, "nowhere: no such folder or file"),
        ("run single --trace nowhere.csv", 2, "nowhere.csv: cannot be read"),
        ("run single --rate 0", 2, "--rate is 0"),
        ("run single --out damaged/manifest.json", 2, "cannot be a folder for results"),
        ("run single --set nodes.cam1.stages=[0,1]", 2, "stage 2 cannot be reached from cam1"),
        ("run single --set model=damaged", 2, "is damaged: stage1.onnx does not match its SHA-256"),
        ("run single --set brokers=127.0.0.1:{port}", 1, "Cannot reach the broker mqtt://127.0.0.1:{port}: Connection"),
        ("replay single --set brokers=127.0.0.1:{port}", 1, "with `edgenet broker run --port {port}`"),
        ("set single --set policy.threshold=0.6", 2, "Give policy.threshold=0.6 without it"),
        ("profile {graph}", 2, "is a dataflow graph, and not a topology"),
        ("check {graph} --set mapping.fork.threads=2", 2, "fork runs no model, so it takes no providers"),
        ("check {graph} --set network.cut=camera --set network.servers=device1", 2, "names a node twice"),
        ("model eval demo --threshold 90", 2, "--threshold is 90"),
        ("broker run --host 0.0.0.0", 2, "Pass --allow-anonymous"),
    ],
)
def test_a_mistake_gives_one_line(programs, tmp_path, command, status, message):
    port = free_port()
    shutil.copytree(DEMO_BUNDLE, tmp_path / "damaged")
    (tmp_path / "damaged" / "stage1.onnx").write_bytes(b"")
    (line,) = programs.run(*command.format(port=port, graph=GRAPH).split(), status=status).stderr.splitlines()
    assert message.format(port=port) in line


def test_a_port_in_use_is_named(programs, broker):
    assert "Address already in use" in programs.run("broker", "run", "--port", broker.port, status=1).stderr


def test_check_explains_topologies_and_bundles(programs):
    assert "source; stages 0, 1, 2, 3; passes work to nano2\n" in programs.run("check", "ring3").stdout
    assert len(json.loads(programs.run("check", "demo", "--json").stdout)["stages"]) == 4
    refusal = json.loads(programs.run("check", "ring3", "--set", "shape=star", "--json", status=2).stdout)
    assert (refusal["valid"], len(refusal["errors"])) == (False, 1)


def test_text_from_a_file_cannot_steer_the_terminal(programs, tmp_path):
    (tmp_path / "t.toml").write_text('"\\u001b[2J" = 1\n[nodes.a]\nrole = "source"')
    assert "\\x1b[2J is not a known key" in programs.run("check", "t.toml", status=2).stderr
