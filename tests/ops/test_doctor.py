"""Each finding, with its fault staged. What a board cannot be made to do here is staged in its own process."""

import json
import signal
import subprocess

import pytest
from programs import Fleet, Listener, is_listening, until
from shapes import finder_bundle
from tiny_models import save_colour_bundle

import edgenet
from edgenet.agent import vitals
from edgenet.fabric.topology.brokers import BrokerAddress
from edgenet.fabric.transport.brokers.local import find_mosquitto, free_port

ALONE = '[nodes.cam1]\nrole = "source"\n'
HOT = """
from edgenet.agent import vitals
vitals.temperature_c = lambda: 84.0
"""
OLD = 'import edgenet.release\nedgenet.release.VERSION = "0.0.1"\n'
FAILING = """
from edgenet.fabric.core.peers.circuit_breaker import CircuitBreaker
CircuitBreaker.is_open = lambda *_: True
"""


def found(fleet, *words, status=1):
    findings = fleet.ask("doctor", *words, status=status)["findings"]
    assert all(one["problem"] and one["remedy"] for one in findings)
    return {(one["kind"], one["where"]) for one in findings}


def board(folder, code="", packages=()):
    """The environment of a process that runs this code first, and sees these packages as installed."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(code)
    for name in packages:
        (info := folder / f"{name.replace('-', '_')}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    return {"PYTHONPATH": str(folder)}


def own_broker(programs, *lines):
    port = free_port()
    (path := programs.folder / "mosquitto.conf").write_text(
        "\n".join(["user root", f"listener {port} 127.0.0.1", *lines])
    )
    programs.start("-c", path, program=[find_mosquitto()])
    fleet = Fleet(programs, BrokerAddress("127.0.0.1", port))
    until(lambda: is_listening(fleet.broker))
    fleet.write(ALONE)
    return fleet


def test_a_sound_fleet_has_none(fleet, mosquitto):
    fleet.write(ALONE + "[nodes.nano2]")
    fleet.start("cam1", "nano2")
    assert "All is well. 2 of 2" in fleet.programs.run("doctor", fleet.file, "--node", "cam1").stdout


def test_a_broker_that_is_not_there(programs):
    fleet = Fleet(programs, BrokerAddress("127.0.0.1", free_port()))
    fleet.write(ALONE)
    assert found(fleet) == {("broker_unreachable", str(fleet.broker))}


OPEN = ["allow_anonymous true", "set_tcp_nodelay true"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lines", "kind", "words"),
    [
        (["allow_anonymous false"], "broker_refuses", "refused the login"),
        ([*OPEN, "acl_file acl"], "broker_refuses", "its ACL denies"),
        (["allow_anonymous true", "max_packet_size 40000000"], "nagle", "holds small messages"),
        ([*OPEN, "max_packet_size 2000000"], "packet_limit", "large pictures"),
        ([*OPEN, "message_size_limit 65000"], "packet_limit", "cannot pass work"),
    ],
)
def test_a_broker_that_is_set_up_wrongly(programs, mosquitto, lines, kind, words):
    (programs.folder / "acl").write_text("topic other/#\n")
    findings = own_broker(programs, *lines).ask("doctor", status=1)["findings"]
    (finding,) = [one for one in findings if one["kind"] != "node_missing"]
    assert (finding["kind"], words in finding["problem"]) == (kind, True)


@pytest.mark.slow
def test_nodes_that_are_missing_doubled_or_unlike(fleet, tmp_path):
    save_colour_bundle(tmp_path / "colours")
    fleet.write(ALONE + "[nodes.nano2]\n[nodes.nano3]\n[nodes.nano4]")
    first, _ = fleet.start("cam1", "cam1")
    fleet.start("nano2", words=["--set", "model=colours", "--set", "policy.threshold=0.5"])
    fleet.start("nano3", env=board(tmp_path / "old", OLD))
    fleet.start("extra", words=["--set", "nodes.extra.role=worker"])
    until(lambda: "same name" in first.said())
    fleet.state("cam1", lambda state: state["has_twin"])
    assert found(fleet) >= {
        ("node_missing", "nano4"),
        ("node_duplicate", "cam1"),
        ("model_mismatch", "the fleet"),
        ("release_mismatch", "the fleet"),
        ("topology_mismatch", "nano2"),
        ("topology_mismatch", "extra"),
    }


@pytest.mark.slow
def test_a_board_that_is_hot_on_its_cpu_and_has_two_runtimes(fleet, tmp_path, monkeypatch):
    fleet.write(ALONE + 'providers = ["cuda", "cpu"]')
    env = board(tmp_path / "board", HOT, ["onnxruntime-gpu"])
    fleet.start("cam1", env=env)
    kinds = ("heat", "cpu_fall_back", "runtime_clash")
    assert found(fleet) >= {(kind, "cam1") for kind in kinds}
    monkeypatch.setenv("PYTHONPATH", env["PYTHONPATH"])
    assert found(fleet, "--node", "cam1") >= {(kind, "this machine") for kind in kinds}


def test_the_temperature_is_the_hottest_zone_that_can_be_read(tmp_path, monkeypatch):
    zones = {"cpu-thermal": "51250", "gpu-thermal": "48000", "PMIC-Die": "100000", "cv0": None, "cv1": "-256000"}
    for number, (kind, reading) in enumerate(zones.items()):
        (zone := tmp_path / f"thermal_zone{number}").mkdir()
        (zone / "type").write_text(f"{kind}\n")
        (zone / "temp").write_text(f"{reading}\n") if reading else (zone / "temp").mkdir()
    monkeypatch.setattr(vitals, "THERMAL", tmp_path)
    assert vitals.temperature_c() == 51.2


def test_a_runtime_that_crashes_as_it_loads(fleet, tmp_path, monkeypatch):
    fleet.write(ALONE)
    (tmp_path / "onnxruntime.py").write_text("import signal\nsignal.raise_signal(signal.SIGILL)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert ("runtime_missing", "this machine") in found(fleet)


def test_a_machine_that_cannot_start_its_agent(fleet, tmp_path, monkeypatch):
    fleet.write('model = "gone"\n' + ALONE)
    monkeypatch.setenv(
        "PYTHONPATH", board(tmp_path / "board", 'import sys\nsys.modules["onnxruntime"] = None')["PYTHONPATH"]
    )
    assert found(fleet, "--node", "cam1") >= {("runtime_missing", "this machine"), ("cannot_start", "this machine")}


@pytest.mark.slow
def test_a_link_that_is_too_slow_and_a_node_whose_stages_fail(fleet, tmp_path):
    fleet.write(ALONE + "[nodes.nano2]\nemulate.link_mbit = 0.3\n[nodes.nano3]")
    fleet.start("cam1", "nano2")
    fleet.start("nano3", env=board(tmp_path / "board", FAILING))
    fleet.state("cam1", lambda state: state["hops_ms"].get("nano2", 0) > 60)
    findings = fleet.ask("doctor", status=1)["findings"]
    assert any(one["kind"] == "link_too_slow" and "to nano2" in one["problem"] for one in findings)
    assert any((one["kind"], one["where"]) == ("stages_failing", "nano3") for one in findings)


@pytest.mark.slow
def test_what_a_node_says_of_its_stream_log_file_and_orders(fleet, tmp_path):
    text = f'model = "demo"\n{ALONE}results_log = "log/a"\nstreams.gate.url = "http://127.0.0.1:{free_port()}/"\n'
    fleet.write(text)
    (agent,) = fleet.start("cam1")
    (tmp_path / "log").rename(tmp_path / "moved")
    fleet.write("shape = 1\n" + text)
    agent.send_signal(signal.SIGHUP)
    with Listener(fleet.broker) as operator:
        orders = {"revision": 1, "settings": ["policy.threshold=[1, 1]"]}
        operator.publish(f"{fleet.root}/_control/standing", json.dumps(orders).encode())
        operator.publish(f"{fleet.root}/cam1/input/x", b"?")
        fleet.state("cam1", lambda state: len(state["troubles"]) == 3)
    fleet.write(text)
    kinds = ("stream_down", "results_log", "file_refused", "orders_not_followed")
    assert found(fleet) >= {(kind, "cam1") for kind in kinds}


@pytest.mark.slow
def test_the_remedy_for_a_wrong_password_or_a_stranger_s_acl_is_not_broker_init(programs, mosquitto, tmp_path):
    subprocess.run(["mosquitto_passwd", "-c", "-b", tmp_path / "passwords", "ann", "right"], check=True)
    (tmp_path / "acl").write_text("user ann\ntopic other/#\n")
    fleet = own_broker(programs, "password_file passwords", "acl_file acl")
    (login := tmp_path / "login").mkdir()
    (login / "username").write_text("ann")
    for password, words in (
        ("wrong", "files username and password"),
        ("right", f"ann publish and subscribe to {fleet.root}/#"),
    ):
        (login / "password").write_text(password)
        findings = fleet.ask("doctor", "--credentials", login, status=1)["findings"]
        (remedy,) = [one["remedy"] for one in findings if one["kind"] == "broker_refuses"]
        assert words in remedy
        assert "broker init" not in remedy


@pytest.mark.slow
def test_a_deadline_that_the_model_cannot_meet_is_told_to_the_operator_the_log_and_the_doctor(fleet):
    fleet.write(ALONE + "emulate.model_ms = 400")
    (agent,) = fleet.start("cam1")
    assert (
        "for its first answer, and the deadline is 20 ms"
        in fleet.programs.run("set", fleet.file, "deadline_ms=20").stderr
    )
    assert agent.said().count("Inputs will be dropped") == 1
    assert ("too_slow", "cam1") in found(fleet)
    assert fleet.ask("set", "--reset")["warnings"] == []


@pytest.mark.slow
def test_a_node_that_answers_nothing_is_not_called_well(fleet, tmp_path, monkeypatch):
    monkeypatch.setattr("edgenet.agent.sinks.outcomes.STARVED_MS", 0)
    fleet.write(f"model = 'demo'\n{ALONE}streams.door.topic = '{fleet.name}'")
    with Listener(fleet.broker, f"{fleet.root}/cam1/results") as camera, edgenet.Agent(fleet.file):
        fleet.state("cam1", lambda state: not state["streams"]["door"]["problem"])
        for _ in range(8):
            camera.publish(fleet.name, b"no picture")
            camera.next()
        fleet.state("cam1", lambda state: "stream_unanswered" in state["troubles"])
        assert {("inputs_unanswered", "cam1"), ("stream_unanswered", "cam1")} <= found(fleet)


@pytest.mark.slow
@pytest.mark.parametrize("share_inputs", ["false", "true"])
def test_check_and_doctor_name_share_inputs_if_peers_can_never_get_work(fleet, tmp_path, share_inputs):
    finder_bundle(tmp_path / "finder")
    stream = "streams.door = {topic = 'door', model = 'finder'}"
    fleet.write(f"policy.share_inputs = {share_inputs}\n{ALONE}{stream}\n[nodes.nano2]")
    with edgenet.Agent(fleet.file):
        findings = fleet.ask("doctor", status=1)["findings"]
    said = [*fleet.ask("check")["warnings"], *(one["problem"] for one in findings if one["kind"] == "peers_unused")]
    assert ["policy.share_inputs is false" in text for text in said] == (
        [True, True] if share_inputs == "false" else []
    )
