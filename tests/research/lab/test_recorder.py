import re
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace
from programs import results_in, summary_in
from scipy import stats

from edgenet.fabric.topology.load import load_topology
from edgenet.fabric.wire.experiments import Feed
from edgenet.fabric.wire.messages import State
from edgenet.fabric.wire.results import Result
from edgenet.research.lab.feeds.schedule import schedule_at
from edgenet.research.lab.reports.intervals import half_width, wilson
from edgenet.research.lab.reports.recorder import MAX_READINGS, Recorder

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


def test_the_report_holds_its_plots_and_keeps_text_as_text(recorder, tmp_path):
    record(recorder)
    recorder.warn("<script>alert(1)</script>")
    recorder.finish()
    page = (tmp_path / "report.html").read_text()
    assert re.findall(r'<figure id="([a-z]+)', page) == ["accuracy", "latency", "exits", "queues", "thresholds"]
    assert all(len(ElementTree.fromstring(svg)) > 10 for svg in re.findall("<svg.*?</svg>", page))
    assert not re.search('<script|src=|href="(?!data:)', page)


def test_usage_counts_from_the_start_of_the_run_and_across_a_restart(tmp_path):
    power = ["emulate.idle_w=2", "emulate.work_w=6", "emulate.radio_w=1", "emulate.link_mbit=8"]
    changes = "emulate.changes=[{at_s=2, online=false}, {at_s=6, online=true, link_mbit=4}]"
    topology, bundle = load_topology("single", [*power, changes])
    recorder = Recorder(topology, bundle, schedule_at(None, topology, bundle, Feed(count=1)), None)
    for at_s, boot, uptime_ms, busy_ms, sent_bytes in [
        (-1, "a", 50_000, 7000, 5_000_000),
        (2, "a", 53_000, 8000, 6_000_000),
        (2.1, "a", 52_000, 7500, 5_500_000),  # By way of a slower broker.
        (6, "b", 0, 0, 0),
        (10, "b", 4000, 2000, 1_000_000),
    ]:
        state = replace(STATE, boot=boot, uptime_ms=uptime_ms, busy_ms=busy_ms, sent_bytes=sent_bytes)
        recorder.add_state("cam1", state, at_s)
    recorder.add_result(Result(id="1", input="x", status="ok", exit=0, arrival_s=0, latency_ms=10_000))
    summary = recorder.finish()
    assert (summary.busy_s, summary.sent_bytes) == ({"cam1": 3}, {"cam1": 2_000_000})
    # Online for 6 s, of which 3 at work; and a megabyte at each of the two rates.
    assert summary.joules_per_answer == pytest.approx(2 * 6 + 4 * 3 + 1 * (1 + 2))


@pytest.mark.parametrize("count", [2, 3, 5, 30, 5000])
def test_intervals_are_scipys(count):
    values = [number**2 % 7 for number in range(count)]
    assert half_width(values) == pytest.approx(stats.t.ppf(0.975, count - 1) * stats.sem(values), rel=1e-4)
    for hits in (0, count // 2, count):
        assert wilson(hits, count) == pytest.approx(
            stats.binomtest(hits, count).proportion_ci(method="wilson"), abs=1e-6
        )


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
