import re
from xml.etree import ElementTree

import pytest
from programs import results_in, summary_in

from edgenet.lab.feeds.schedule import schedule_at
from edgenet.lab.reports.recorder import MAX_READINGS, Recorder
from edgenet.topology.load import load_topology
from edgenet.wire.experiments import Feed
from edgenet.wire.messages import State
from edgenet.wire.results import Result

STATE = State(boot="b", sequence=1, model="m", stages=(0,), input_queue=4, provider="cpu", precision="fp32")


@pytest.fixture
def recorder(tmp_path):
    topology, bundle = load_topology("single")
    return Recorder(topology, bundle, schedule_at(None, topology, bundle, Feed(count=4)), tmp_path)


def record(recorder):
    for at_s, status, reason, label, exit, latency_ms in [
        (0, "ok", None, "bag", 0, 100),
        (1, "ok", None, "coat", 3, 200),
        (2, "dropped", "queue_full", None, None, 0),
        (3, "degraded", "gave_up", "bag", 0, 1000),
    ]:
        fields = {"status": status, "reason": reason, "label": label, "exit": exit, "latency_ms": latency_ms}
        recorder.add_result(Result(id=str(at_s), input="x", truth="bag", arrival_s=at_s, **fields))
        recorder.add_state("cam1", STATE, at_s)


def test_dropped_inputs_count_as_wrong_and_late_ones_as_not_on_time(recorder, tmp_path):
    record(recorder)
    recorder.finish()
    summary = summary_in(tmp_path)
    expected = {"inputs": 4, "ok": 2, "degraded": 1, "dropped": 1, "error": 0, "accuracy": 0.5, "mode": "real"}
    expected |= {"on_time_accuracy": 0.25, "throughput_per_s": 0.75, "interval_ms": 1500, "exits": [2, 0, 0, 1]}
    assert {key: summary[key] for key in expected} == expected
    assert (summary["latency_ms"]["p50"], summary["providers"]) == (200, {"cam1": "cpu fp32"})
    assert len(results_in(tmp_path)) == 4


def test_the_report_holds_its_four_plots_and_keeps_text_as_text(recorder, tmp_path):
    record(recorder)
    recorder.warn("<script>alert(1)</script>")
    recorder.finish()
    page = (tmp_path / "report.html").read_text()
    assert re.findall(r"<h2>(\w+)[^<]*</h2><svg", page) == ["Latency", "Queues", "Thresholds", "Exits"]
    assert all(len(ElementTree.fromstring(svg)) > 10 for svg in re.findall("<svg.*?</svg>", page))
    assert not re.search("<script|src=|href=", page)


def test_a_run_with_no_results_leaves_the_last_runs_files(recorder, tmp_path):
    (tmp_path / "results.jsonl").write_text("kept")
    recorder.finish()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_a_long_run_plots_a_bounded_number_of_readings(recorder, tmp_path):
    recorder.add_result(Result(id="1", input="x", status="ok", exit=0, arrival_s=2000))
    for step in range(20_000):
        recorder.add_state("cam1", STATE, step / 10)
    recorder.finish()
    longest = max(re.findall('points="([^"]*)"', (tmp_path / "report.html").read_text()), key=len)
    assert MAX_READINGS / 4 < len(longest.split()) <= MAX_READINGS
