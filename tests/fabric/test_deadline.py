"""The deadline scheduler and the accuracy floor: real cores on a fake clock, with the demo model's recorded answers."""

import csv
import dataclasses
import itertools
import json
from collections import Counter

import numpy as np
import pytest
from manual import ROOT
from msgspec.structs import replace
from paper_fleet import HARD, PaperFleet
from programs import demo_pictures, results_in, sets, summary_in
from tiny_models import save_colour_model

import edgenet
from edgenet.bundle.manifest import OperatingPoint
from edgenet.bundle.pictures import open_picture
from edgenet.fabric.core.scheduling.agreement import Agreement
from edgenet.fabric.core.scheduling.thresholds import ThresholdTable
from edgenet.fabric.core.scheduling.users import UsersScheduler
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.topology.load import load_topology
from edgenet.fabric.wire.experiments import Feed
from edgenet.fabric.wire.messages import Verdict
from edgenet.fabric.wire.tensors import CodecCost
from edgenet.model.engine.timings import Timings
from edgenet.model.tasks.classification import Classification
from edgenet.research.lab.feeds.schedule import schedule_at
from edgenet.research.lab.feeds.traces import arrival_times, shaped
from edgenet.research.lab.reports.recorder import Recorder
from edgenet.research.lab.simulator.recording import Recording
from edgenet.research.lab.simulator.simulation import Simulation

EXAMPLE = ROOT / "examples" / "scheduler" / "fleet.toml"
SHARED = {"policy__share_inputs": "true"}


@pytest.fixture
def simulate(monkeypatch):
    """Four stages of 10 ms, whatever this machine measures. A token has 20 KB raw, and 5 KB in uint8."""
    forms = {"raw": CodecCost(10_000, 0, 0), "resized": CodecCost(2400, 0.1, 0.1)}
    forms["resized_jpeg"] = CodecCost(1000, 0.2, 0.2)
    monkeypatch.setattr(Recording, "timings", property(lambda _: Timings([10.0] * 4, [forms, *[run.token] * 3])))
    records = Recording.records
    monkeypatch.setattr(
        Recording, "records", lambda *given: {name: replace(one, decode_ms=0) for name, one in records(*given).items()}
    )

    def run(name, rate, count=1000, trace=None, inputs=None, **settings):
        topology, bundle = load_topology(name, sets(**{"emulate__link_mbit": 50} | settings)[1::2])
        feed = Feed(rate=rate, count=count, trace=trace, inputs=inputs)
        recorder = Recorder(topology, bundle, schedule_at(None, topology, bundle, feed), None)
        run.results, add = [], recorder.add_result
        recorder.add_result = lambda result: (run.results.append(result), add(result))
        Simulation(bundle, recorder).run()
        run.states = recorder.states
        run.counts = sum((Counter(state.counts) for state in recorder.states.values()), Counter())
        assert len({result.id for result in run.results}) == len(run.results) == count
        assert not run.counts["malformed"]
        return recorder.finish()

    run.token = {"raw": CodecCost(20_000, 0, 0), "uint8": CodecCost(5000, 0.5, 0.5)}
    return run


@pytest.mark.parametrize(
    ("name", "rate"), [("single", 20), ("single", 70), ("single", 200), ("mesh3", 90), ("ring3", 90), ("server", 90)]
)
def test_it_answers_on_time_and_never_does_worse_than_the_thesis(simulate, name, rate):
    ours, theirs = simulate(name, rate), simulate(name, rate, policy__scheduler="queue")
    assert ours.latency_ms.max <= 500
    assert ours.on_time_accuracy >= theirs.on_time_accuracy - 0.003


def test_thresholds_fall_with_the_load_unless_frozen(simulate):
    idle, busy, frozen = simulate("single", 5), simulate("single", 80), simulate("single", 80, policy__adapt="none")
    assert busy.exits[0] > idle.exits[0] + 150
    assert busy.dropped < 20 < 150 < frozen.dropped
    assert all(one.confidence > 0.9 or one.exit == 3 for one in simulate.results if one.status == "ok")


def test_sharing_inputs_lifts_the_cap_of_the_sources_first_stage(simulate):
    alone = simulate("mesh3", 180)
    assert {result.path[0] for result in simulate.results if result.path} == {"cam1"}
    assert "cam1's first stage is the bottleneck" in alone.advice[0]
    shared = simulate("mesh3", 180, **SHARED)
    assert alone.on_time_accuracy < 0.55 < 0.88 < shared.on_time_accuracy
    assert shared.advice == []


@pytest.mark.parametrize("newcomer", ["model_ms=400", "link_mbit=1"])
@pytest.mark.parametrize("how", [{}, SHARED], ids=["unshared", "shared"])
def test_a_slow_or_distant_newcomer_costs_under_half_a_point(simulate, newcomer, how):
    key, value = newcomer.split("=")
    added = {"nodes__pi__role": "worker", f"nodes__pi__emulate__{key}": value}
    before, after = (
        simulate("mesh3", 160 if how else 85, 2000, **how, **more).on_time_accuracy for more in ({}, added)
    )
    assert after > before - 0.005


def test_the_codec_follows_the_link(simulate):
    simulate("server", 80, emulate__link_mbit=10_000)
    assert simulate.counts["sent_raw"] > 3 * simulate.counts["sent_uint8"]
    simulate("server", 80, emulate__link_mbit=5)
    assert simulate.counts["sent_uint8"] > 3 * simulate.counts["sent_raw"] + 20
    assert "link is the bottleneck" in simulate("server", 65, emulate__link_mbit=0.3).advice[0]


@pytest.mark.parametrize(
    ("name", "rate", "settings", "text"),
    [
        ("mesh3", 65, {"emulate__link_mbit": 0.3, "policy__adapt": "none"}, "link is the bottleneck"),
        ("mesh3", 50, {"emulate__link_mbit": 0.3, "policy__scheduler": "queue"}, "link is the bottleneck"),
        ("server", 30, {"emulate__link_mbit": 0.1, "nodes__cam1__stages": [0]}, "link is the bottleneck"),
        ("server", 150, {"nodes__server1__stages": [1, 2, 3], **SHARED}, "Give a peer stage 0"),
        ("single", 150, {"policy__min_agreement": 0.97}, "keeps policy.min_agreement by shedding"),
    ],
)
def test_the_summary_names_what_held_the_fleet_back(simulate, name, rate, settings, text):
    (said,) = simulate(name, rate, **settings).advice
    assert text in said


def test_a_fleet_that_copes_gets_no_advice(simulate):
    assert simulate("mesh3", 33).advice == []


def test_the_floor_sheds_nothing_that_peers_can_finish_for_a_slow_camera(simulate):
    slow = {"nodes__cam1__emulate__model_ms": 1000, "policy__min_agreement": 0.9}
    assert simulate("mesh3", 30, **slow, **SHARED).dropped < 10


def test_a_flood_from_one_source_does_not_starve_another(simulate, tmp_path):
    rows = sorted([(at / 400, "cam1") for at in range(2000)] + [(at / 20, "nano2") for at in range(100)])
    (tmp_path / "t.csv").write_text("time_s,node\n" + "".join(f"{at},{node}\n" for at, node in rows))
    simulate("mesh3", None, 2100, str(tmp_path / "t.csv"), nodes__nano2__role="source", **SHARED)
    answered = Counter(result.node for result in simulate.results if result.label)
    assert answered["nano2"] >= 98
    assert answered["cam1"] > 1200


@pytest.mark.slow
@pytest.mark.parametrize("adapt", ["none", "threshold", "interval"])
def test_a_feed_that_can_wait_runs_at_capacity_and_loses_nothing(simulate, adapt):
    """The link has no limit, or a few bytes more in a message would move the figures by chance."""
    summary = simulate("mesh3", None, 3000, policy__adapt=adapt, policy__threshold=1, emulate__link_mbit=0, **SHARED)
    assert summary.dropped == 0
    assert summary.exits[3] > 0.97 * 3000
    assert summary.throughput_per_s > 0.85 * 75


@pytest.mark.parametrize("deadline_ms", [0, 500])
def test_a_feed_that_can_wait_waits_for_a_slower_server_too(simulate, deadline_ms):
    apart = {"nodes__cam1__stages": [0], "nodes__cam1__emulate__model_ms": 2, "nodes__server1__stages": [1, 2, 3]}
    summary = simulate("server", None, policy__threshold=1, policy__deadline_ms=deadline_ms, **apart)
    assert summary.ok == 1000
    assert summary.exits[3] > 950
    assert summary.throughput_per_s > 0.9 * 1000 / 30


def test_one_long_pause_does_not_shut_a_node_for_good():
    fleet = PaperFleet("single", policy__scheduler="deadline")
    for stage_ms in (20_000, 10):
        fleet.stage_ms = stage_ms
        fleet.feed([HARD])
        fleet.run_for(30_000)
    assert [result.status for _, result in fleet.results] == ["dropped", "ok"]


def test_a_stage_that_would_end_too_late_is_not_started():
    fleet = PaperFleet("single", stage_ms=200, policy__scheduler="deadline", policy__deadline_ms=500)
    fleet.feed([HARD])
    fleet.run_for(1000)
    ((_, result),) = fleet.results
    assert (result.status, result.reason, result.exit, result.latency_ms) == ("degraded", "deadline", 1, 400)


@pytest.mark.parametrize("name", ["mesh3", "ring3", "server"])
def test_every_input_ends_once_and_on_time_when_messages_and_a_peer_are_lost(name):
    fleet, chance = PaperFleet(name, policy__scheduler="deadline", **SHARED), np.random.default_rng(0)
    fleet.copies = lambda *_: chance.choice([0, 1, 2], p=[0.05, 0.9, 0.05])
    fleet.feed([HARD] * 300, gap_ms=15)
    fleet.run_for(2000)
    fleet.kill(fleet.topology.nodes[1])
    fleet.run_for(4000)
    assert sorted(int(result.input) for _, result in fleet.results) == list(range(300))
    assert max(result.latency_ms for _, result in fleet.results) <= 500
    assert sum(result.label is not None for _, result in fleet.results) > 180


@pytest.mark.parametrize("last_held", [[0], [0, 3]], ids=["onward", "back"])
def test_a_token_lost_on_its_way_to_a_peer_with_some_stages_is_sent_again_in_time(last_held):
    split = {"nodes__cam1__stages": last_held, "nodes__nano2__stages": [1, 2], "nodes__nano3__stages": [3]}
    fleet, tokens = PaperFleet("mesh3", policy__scheduler="deadline", **split), itertools.count()
    fleet.copies = lambda sender, publish: (sender, publish.kind) != ("cam1", "work") or next(tokens) % 23 != 9
    if 3 in last_held:
        fleet.kill("nano3")
        fleet.run_for(3000)
    fleet.feed([HARD] * 200, gap_ms=50)
    fleet.run_for(11_000)
    assert [result.status for _, result in fleet.results] == ["ok"] * 200


def table_of(top, *points):
    topology, _ = load_topology("single", [f"policy.threshold={top}"])
    frontier = tuple(OperatingPoint(thresholds=(level,) * 3, accuracy=0, compute=compute) for compute, level in points)
    return ThresholdTable(Topology(topology.file, "", topology.model_thresholds, frontier))


def test_the_threshold_table_is_the_frontier_below_the_topologys_thresholds():
    table = table_of([0.9, 0.7, 0.9], (0.1, 0.0), (0.2, 0.8), (0.5, 0.95), (0.9, 1.0))
    assert [table.at(height) for height in (0, 0.24, 0.25, 1)] == [
        (0, 0, 0),
        (0, 0, 0),
        (0.8, 0.7, 0.8),
        (0.9, 0.7, 0.9),
    ]


def with_frontier(fleet, *points):
    """Gives the fleet's model a frontier, from each point's compute, threshold and accuracy."""
    frontier = tuple(OperatingPoint(thresholds=(t,) * 3, accuracy=right, compute=c) for c, t, right in points)
    return dataclasses.replace(fleet.topology, frontier=frontier)


@pytest.mark.parametrize(
    ("settings", "is_scheduled", "exits"),
    [
        ({}, True, [1, 0]),
        ({}, False, [0, 0]),
        ({"policy__threshold": 0.9}, True, [0, 0]),
        ({"policy__adapt": "none"}, True, [0, 0]),
    ],
    ids=["idle", "a caller waits", "fixed threshold", "no adaptation"],
)
def test_idle_time_buys_accuracy_only_where_nobody_asked_otherwise(settings, is_scheduled, exits):
    fleet, nearly, sure = PaperFleet("single", policy__scheduler="deadline", **settings), 0.93, 0.99
    fleet.retune(with_frontier(fleet, (0.1, 0.0, 0.7), (0.4, 0.9, 0.89), (0.5, 0.96, 0.9), (1.0, 1.0, 0.9001)))
    for first in (nearly, sure):
        fleet.feed([(first, sure, sure, sure)]) if is_scheduled else fleet.offer((first, sure, sure, sure))
        fleet.run_for(1000)
    fleet.feed([(nearly, sure, sure, sure)] * 6)
    fleet.run_for(1000)
    assert [(result.status, result.exit) for _, result in fleet.results[:4]] == [("ok", one) for one in (*exits, 0, 0)]


@pytest.mark.slow
@pytest.mark.parametrize("pack_ms", [0.3, 8])
def test_a_saturated_source_encodes_only_what_pays(simulate, pack_ms):
    simulate.token = {"raw": CodecCost(10**6, 0, 0), "uint8": CodecCost(5000, pack_ms, 0.5)}
    alone, helped = (simulate(name, 130, 9000, policy__codec="uint8") for name in ("single", "mesh3"))
    assert helped.on_time_accuracy > alone.on_time_accuracy + (0.002 if pack_ms < 1 else -0.002)
    assert simulate.counts["tokens_out"] > 500 if pack_ms < 1 else simulate.counts["tokens_out"] < 100


def test_a_picture_is_shared_in_its_cheapest_form(simulate, tmp_path):
    for name, data in demo_pictures(20).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        open_picture(data).resize((640, 480)).save((tmp_path / name).with_suffix(".bmp"))
    small = simulate("mesh3", 150, **SHARED)
    assert simulate.counts["sent_raw"] > 500
    assert not simulate.counts["sent_resized"]
    large = simulate("mesh3", 100, inputs=str(tmp_path), **SHARED)
    assert simulate.counts["sent_resized"] > 500
    assert small.dropped == large.dropped == 0
    assert not simulate.counts["sent_resized_jpeg"]


def test_arrays_for_a_model_that_also_takes_pictures_are_shared_as_their_file(programs, tmp_path):
    save_colour_model(tmp_path / "m.onnx")
    programs.run("model", "split", "m.onnx", "--stages", 2, "--out", "net")
    (tmp_path / "in").mkdir()
    np.savez(tmp_path / "in" / "x.npz", x=np.ones((1, 3, 16, 16), np.float32))
    slow = sets(model="net", nodes__cam1__emulate__model_ms=300, emulate__link_mbit=5, **SHARED)
    programs.run("simulate", "server", "--inputs", "in", "--count", 5, *slow, "--out", "out")
    assert {(one["status"], one["path"][0]) for one in results_in(tmp_path / "out")} == {("ok", "server1")}


def test_a_users_scheduler_sees_one_exact_way_to_each_peer(simulate, tmp_path, monkeypatch):
    seen = set()

    class Watcher:
        def choose(self, step, choices):
            seen.add(tuple((one.node, one.codec) for one in choices)) if step.stage == 0 else None
            return choices[-1]

    monkeypatch.setattr(
        "edgenet.research.lab.simulator.recorded.own_scheduler", lambda *_: UsersScheduler("watcher", Watcher())
    )
    open_picture(next(iter(demo_pictures(1).values()))).resize((640, 480)).save(tmp_path / "large.bmp")
    simulate("server", 5, 20, inputs=str(tmp_path), emulate__link_mbit=1, **SHARED)
    assert seen == {(("cam1", None), ("server1", "raw"))}
    assert simulate.counts["sent_resized"] == 20


def test_the_floor_sheds_inputs_before_answers_fall_under_it(simulate):
    simulate("single", 1, policy__threshold=1, policy__adapt="none", policy__deadline_ms=0)
    last = {result.input: result.label for result in simulate.results}

    def agreement(**floor):
        simulate("single", 150, 9000, **floor)
        return np.mean([result.label == last[result.input] for result in simulate.results if result.label])

    assert agreement() < 0.92
    assert agreement(policy__min_agreement=0.97) >= 0.97
    assert simulate.counts["degraded"] < 0.01 * simulate.counts["ok"]


def test_the_floor_rises_soon_after_the_scene_changes():
    floor, chance = Agreement(table_of(0.9), 0.95, Classification((), ())), np.random.default_rng(0)

    def audit(wrong_below):
        confidence = chance.uniform(0.3, 1)
        return floor.add([Verdict(0, int(confidence < wrong_below), confidence), None, None, Verdict(3, 0, 1)])

    assert floor.floor == 1
    assert not any(audit(0.4) for _ in range(400))
    assert floor.floor < 0.3
    warned = [audit(0.8) for _ in range(15)]
    assert floor.floor > 0.7
    assert any([*warned, *(audit(0.8) for _ in range(15))])
    for _ in range(100):
        audit(0.8)
    assert floor.floor > 0.7


def test_one_seed_gives_one_simulation(programs, tmp_path):
    for out, seed in (("a", 1), ("b", 1), ("c", 2)):
        programs.run("simulate", "thesis-b", "--rate", 40, "--count", 200, "--seed", seed, "--out", out)
    assert results_in(tmp_path / "a") == results_in(tmp_path / "b") != results_in(tmp_path / "c")
    assert summary_in(tmp_path / "a")["mode"] == "simulated"


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["simulate", "run"])
def test_a_users_scheduler_in_a_sweep(programs, tmp_path, verb):
    sweep = ["--sweep", "policy.scheduler=round_robin:RoundRobin,deadline", "--repeat", 2]
    done = programs.run(
        verb, EXAMPLE, "--rate", 30, "--arrivals", "fixed", "--count", 30, *sweep, "--out", "out", "--json"
    )
    own = Counter(result["path"][0] for result in results_in(tmp_path / "out" / "case1-run1") if result["path"])
    assert min(own[node] for node in ("cam1", "nano2", "pi3")) >= 5
    rows = list(csv.DictReader((tmp_path / "out" / "sweep.csv").read_text().splitlines()))
    assert [(row["policy.scheduler"], row["runs"]) for row in rows] == [
        ("round_robin:RoundRobin", "2"),
        ("deadline", "2"),
    ]
    both = [summary_in(tmp_path / "out" / f"case2-run{turn}")["accuracy"] for turn in (1, 2)]
    assert [json.loads(done.stdout)[1][key] for key in ("accuracy", "accuracy_sd")] == pytest.approx(
        [np.mean(both), np.std(both, ddof=1)], abs=1e-5
    )


def test_a_sweep_over_topologies_replaces_an_earlier_sweeps_runs(programs, tmp_path):
    programs.run("simulate", "single", "--count", 5, "--repeat", 3, "--out", "out")
    (tmp_path / "out" / "case1-run3" / "notes.txt").touch()
    table = programs.run("simulate", "single", "--count", 5, "--sweep", "topology=server,ring3", "--out", "out").stdout
    rows = [(row["case"], row["topology"], float(row["ok"])) for row in csv.DictReader(table.splitlines())]
    assert rows == [("1", "server", 5), ("2", "ring3", 5)]
    runs = {path.parent.name: json.loads(path.read_text())["name"] for path in tmp_path.glob("out/*/summary.json")}
    assert runs == {"case1-run1": "server", "case2-run1": "ring3"}
    assert (tmp_path / "out" / "case1-run3" / "notes.txt").exists()


@pytest.mark.parametrize("verb", ["simulate", "run"])
def test_a_users_scheduler_that_fails_is_named(programs, tmp_path, verb):
    (tmp_path / "mine.py").write_text("class Broken:\n    def choose(self, step, choices):\n        return 1 / 0")
    done = programs.run(verb, "single", "--count", 3, "--set", "policy.scheduler=mine:Broken", status=2)
    assert "The scheduler mine:Broken failed: ZeroDivisionError" in done.stderr


def test_shared_files_and_arrays_are_answered_alike_on_a_peer(broker):
    pictures = list(demo_pictures(20).values())
    settings = {"name": "shared", "brokers": str(broker), "policy.share_inputs": True, "policy.adapt": "none"}
    settings |= {"policy.deadline_ms": 0, "policy.codec": "raw", "nodes.cam1.emulate.model_ms": 400}
    with edgenet.Agent("single", settings={"policy.deadline_ms": 0}) as alone:
        expected = [alone.infer(picture).confidence for picture in pictures]
    with edgenet.Agent("server", "server1", settings=settings), edgenet.Agent("server", settings=settings) as cam:
        assert cam.wait_for_peers()
        results = [cam.infer(picture) for picture in (*pictures, *map(open_picture, pictures), b"no picture")]
    assert [result.confidence for result in results[:-1]] == pytest.approx(expected * 2, abs=1e-5)
    assert {result.path[0] for result in results[:-1]} == {"server1"}
    assert (results[-1].status, results[-1].reason) == ("error", "bad_input")


def test_a_trace_with_steps_and_bursts():
    times = shaped(arrival_times(10, "fixed", 0), 10, ["4:0", "5:30"], "8:1:3")
    assert np.bincount(np.fromiter(times, float, 400).astype(int))[:11] == pytest.approx(
        [10] * 4 + [0, 30, 30, 30, 90, 30, 30], abs=1
    )


def test_a_placement_is_followed_while_it_is_in_time(simulate):
    placement = ["cam1", "nano3", "nano2", "nano3"]
    fixed = {"policy__placement": json.dumps(placement), "policy__threshold": 1, "policy__adapt": "none"}
    for rate in (10, None):
        assert simulate("mesh3", rate, 100, **fixed).ok == 100
        assert {result.path for result in simulate.results} == {tuple(placement)}
    assert simulate("mesh3", 10, 100, nodes__nano3__emulate__loss=1, **fixed).ok == 100
    assert not any("nano3" in result.path for result in simulate.results)


@pytest.mark.parametrize(
    ("name", "placement", "other", "words"),
    [
        ("mesh3", "cam1 nano2", {}, "one for each of 4 stages"),
        ("mesh3", "cam1 nano2 nano2 nanno3", {}, "Did you mean nano3"),
        ("mesh3", "nano2 nano2 nano2 nano2", {}, "share_inputs"),
        ("mesh3", "cam1 nano2 nano2 nano2", {"policy__scheduler": "queue"}, "needs scheduler"),
        ("mesh3", "cam1 nano2 nano2 nano2", {"nodes__nano2__stages": [1]}, "stage 2 on nano2, which does not hold"),
        ("server", "cam1 server1 cam1 cam1", {}, "from server1 to cam1"),
    ],
)
def test_a_placement_that_cannot_be_followed_is_refused(name, placement, other, words):
    with pytest.raises(edgenet.InputError, match=words):
        load_topology(name, sets(policy__placement=json.dumps(placement.split()), **other)[1::2])


def test_a_source_that_shares_no_inputs_keeps_its_peers_fed(simulate):
    settings = {"policy__adapt": "none", "policy__threshold": 1, "emulate__model_ms": 160}
    assert simulate("mesh3", None, 600, **settings).throughput_per_s > 0.85 * 3 * 1000 / 160


@pytest.mark.parametrize("min_confidence", [0, 0.9])
def test_the_floor_reports_the_agreement_of_the_answers_that_were_given(simulate, min_confidence):
    simulate("single", 1, policy__threshold=1, policy__adapt="none", policy__deadline_ms=0)
    last = {result.input: result.label for result in simulate.results}
    floor = {"policy__min_agreement": 0.97, "policy__min_confidence": min_confidence}
    simulate("single", 10, policy__threshold=0.3, **floor)
    given = [result.label == last[result.input] for result in simulate.results if result.label]
    assert simulate.states["cam1"].agreement == pytest.approx(np.mean(given[-400:]), abs=0.02)
