import json
import signal
import threading
import urllib.request

import pytest
from cameras import jpeg, save_video
from programs import Listener, demo_pictures, until
from prometheus_client.parser import text_string_to_metric_families

import edgenet
from edgenet.fabric.transport.brokers.local import free_port

SOURCE = '[nodes.cam1]\nrole = "source"\n'


@pytest.mark.parametrize(("top_k", "count"), [(1, 1), (3, 3), (100, 10)])
def test_top_labels_come_home_from_a_peer_best_first(fleet, top_k, count):
    exits_off = '[policy]\nthreshold = 1\nadapt = "none"\ndeadline_ms = 0'
    fleet.write(f"{exits_off}\n[outputs]\ntop_k = {top_k}\n{SOURCE}stages = 0\n[nodes.b]")
    with edgenet.Agent(fleet.file, "b"), edgenet.Agent(fleet.file) as agent:
        agent.wait_for_peers(60)
        result = agent.infer(*demo_pictures(1).values())
    confidences = [one["confidence"] for one in result.top]
    assert (result.path[-1], result.top[0]) == ("b", {"label": result.label, "confidence": result.confidence})
    assert (len({one["label"] for one in result.top}), confidences) == (count, sorted(confidences, reverse=True))
    assert count < 10 or sum(confidences) == pytest.approx(1, abs=1e-4)


def test_the_log_survives_rotation_and_a_folder_that_goes(fleet, tmp_path, caplog):
    fleet.write(f'{SOURCE}results_log = "log/results.jsonl"')
    with edgenet.Agent(fleet.file) as agent:
        agent.infer(jpeg("red"), name="a")
        (tmp_path / "log").rename(tmp_path / "old")
        assert agent.infer(jpeg("red")).label
        (tmp_path / "log").mkdir()
        agent.infer(jpeg("red"), name="b")
    assert "cannot be written" in caplog.text
    assert [json.loads((tmp_path / name / "results.jsonl").read_text())["input"] for name in ("old", "log")] == [
        "a",
        "b",
    ]


def test_metrics_and_json_logs(fleet, tmp_path):
    save_video(tmp_path / "clip.mp4", ["red"] * 6)
    port, stream = free_port(), "streams.clip = {url = 'clip.mp4', live = false}"
    fleet.write(f"model = 'demo'\n[policy]\ndeadline_ms = 0\n{SOURCE}metrics_listen = {port}\n{stream}")
    (agent,) = fleet.start("cam1", words=["--log-format", "json"])

    def read():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            families = text_string_to_metric_families(page.read().decode())
            return {(one.name, *sorted(one.labels.values())): one.value for each in families for one in each.samples}

    until(lambda: read()["edgenet_latency_seconds_count",] == 6)
    assert read()["edgenet_results_total", "", "clip", "ok"] == read()["edgenet_stream_frames_total", "clip"] == 6
    assert read()["edgenet_threshold",] == 0.9
    again = fleet.programs.run("agent", fleet.file, "--node", "cam1", "--log-format", "json", status=1)
    assert json.loads(again.stderr)["level"] == "error"
    assert "cannot listen" in again.stderr
    lines = [json.loads(line) for line in agent.said().splitlines()]
    assert {(line["node"], line["level"]) for line in lines} == {("cam1", "info")}


@pytest.mark.parametrize(("address", "message"), [("0.0.0.0:9464", "metrics_allow_anonymous"), ("a:b", "be a port")])
def test_metrics_stay_on_loopback_unless_allowed(fleet, address, message):
    fleet.write(f'{SOURCE}metrics_listen = "{address}"')
    assert message in fleet.programs.run("check", fleet.file, status=2).stderr


def test_home_assistant_finds_each_stream_and_forgets_one_that_goes(fleet, tmp_path):
    save_video(tmp_path / "clip.mp4", ["red"] * 6)
    text = f'model = "demo"\n[outputs]\nhome_assistant = true\ndiscovery_prefix = "{fleet.name}"\n{SOURCE}'
    fleet.write(text + """streams."tür" = {url = 'clip.mp4', loop = true}""")
    with Listener(fleet.broker, f"{fleet.name}/sensor/+/t-fc-r/config") as home:
        with Listener(fleet.broker, f"{fleet.root}/cam1/latest/tür") as values:
            (agent,) = fleet.start("cam1")
            config = json.loads(home.next())
            assert json.loads(values.next())["stream"] == config["name"] == "tür"
        assert (config["state_topic"], config["availability_topic"]) == tuple(
            f"{fleet.root}/cam1/{rest}" for rest in ("latest/tür", "status")
        )
        fleet.write(text)
        agent.send_signal(signal.SIGHUP)
        assert home.next(lambda _, payload: not payload) == b""


def test_home_assistant_is_told_while_a_change_is_being_prepared(fleet):
    told = threading.Event()
    fleet.write(f'[outputs]\nhome_assistant = true\ndiscovery_prefix = "{fleet.name}"\n{SOURCE}')
    with Listener(fleet.broker, f"{fleet.root}/cam1/latest/+") as values, edgenet.Agent(fleet.file) as agent:
        agent._node._control.run_soon(told.wait)
        fleet.state("cam1")
        label = until(lambda: agent.infer(jpeg("red")).label)
        assert json.loads(values.next())["label"] == label
        told.set()
