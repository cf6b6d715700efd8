"""An installation without extras: the product works, and each feature of an extra says what to install."""

import json
import os

import pytest
from programs import results_in, save_pictures, until
from shapes import finder_bundle, save_frames, walking


@pytest.fixture(autouse=True)
def without_extras(tmp_path, monkeypatch):
    """Each Python process that a test starts finds none of these modules."""
    (folder := tmp_path / "site").mkdir()
    blocked = dict.fromkeys(["networkx", "pycocotools", "yaml"])
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update({blocked})")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def test_an_agent_answers_and_the_doctor_finds_it_well(fleet, tmp_path):
    (tmp_path / "inbox").mkdir()
    fleet.write('model = "demo"\n[nodes.cam1]\nrole = "source"\nresults_log = "log.jsonl"\nstreams.door.url = "inbox"')
    (agent,) = fleet.start("cam1")
    until(lambda: "the stream door is up" in agent.said())
    save_pictures(tmp_path / "inbox", 1)
    log = tmp_path / "log.jsonl"
    until(lambda: log.exists() and log.read_text().endswith("\n"))
    assert json.loads(log.read_text())["status"] == "ok"
    assert "All is well" in fleet.programs.run("doctor", fleet.file, "--node", "cam1").stdout


# These commands start a broker. Without Mosquitto they start amqtt, which installs and imports pyyaml for itself.
@pytest.mark.usefixtures("mosquitto")
def test_run_plays_a_detector_whose_frames_have_no_true_boxes(programs, tmp_path):
    finder_bundle(tmp_path / "finder")
    save_frames(tmp_path / "frames", map(walking, range(3)))
    programs.run("run", "single", "--set", "model=finder", "--inputs", "frames", "--count", 3, "--out", "out")
    assert [result["label"] for result in results_in(tmp_path / "out")] == ["red"] * 3


@pytest.mark.slow
@pytest.mark.usefixtures("mosquitto")
def test_the_demo_runs(programs):
    assert json.loads(programs.run("demo", "--json").stdout).keys() == {"single", "mesh3"}


@pytest.mark.parametrize(("names_file", "package"), [("classes.txt", "pycocotools"), ("data.yaml", "yaml")])
def test_scoring_boxes_names_its_extra(programs, tmp_path, names_file, package):
    finder_bundle(tmp_path / "finder")
    frames = save_frames(tmp_path / "frames", [walking(0)])
    (frames / "0.txt").write_text("0 0.5 0.5 0.2 0.2")
    (frames / names_file).write_text("red")
    said = programs.run("model", "eval", "finder", "--inputs", frames, status=1).stderr
    assert f"needs the package {package}" in said
    assert '".[plan]"' in said


@pytest.mark.parametrize("verb", ["run", "explore"])
def test_a_graph_names_its_extra(programs, verb):
    assert '".[dataflow]"' in programs.run("graph", verb, "demo", status=1).stderr


def test_check_explains_a_topology_and_a_bundle(programs):
    assert "valid topology" in programs.run("check", "mesh3").stdout
    assert "valid bundle" in programs.run("check", "demo").stdout
    assert '".[dataflow]"' in programs.run("check", "demo", "--draw", "demo.svg", status=1).stderr
