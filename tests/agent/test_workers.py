"""Several workers, decoders and batches in the core; and real worker processes that crash, hang and hold the GIL."""

import ast
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from cameras import jpeg
from paper_fleet import core_of, topology_of
from programs import Listener, demo_pictures, until
from test_faults import load, world_of
from test_models import only
from test_rollout import Load
from tiny_models import COLOURS, save_colour_bundle, save_model

import edgenet
from edgenet.agent.workers.engines import ModelEngines, workers_and_decoders
from edgenet.bundle.manifest import Manifest, Stage, open_bundle, seal, write_manifest
from edgenet.bundle.pictures import Preprocess
from edgenet.errors import InputError
from edgenet.fabric.core import events as ev
from edgenet.fabric.core.execution.workers import KILL_MS
from edgenet.fabric.wire.messages import Verdict
from edgenet.model.engine import host
from edgenet.model.engine.batches import batch_costs
from edgenet.model.engine.process import ProcessEnded, ProcessGroup, RunFailed, WorkerProcess
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.sessions import Session
from edgenet.model.engine.stages import Engine
from edgenet.model.engine.timings import recorded_timings

LARGE = bytes(100_000)
SURE = ev.Ran("tensors", Verdict(0, 1, 0.99), 10)
SOURCE = '[policy]\ndeadline_ms = 0\n[nodes.cam1]\nrole = "source"\n'


def deadline_core(deadline_ms=500, **how):
    return core_of(topology_of("single", policy__scheduler="deadline", policy__deadline_ms=deadline_ms), "cam1", **how)


def offer(core, *inputs, now_ms=0):
    events = (
        ev.InputArrived(number, str(number), data, now_ms, size=len(data), is_encoded=True)
        for number, data in enumerate(inputs)
    )
    return only(ev.Execute, [order for event in events for order in core.handle(event, now_ms)])


# In the core


def test_two_workers_run_side_by_side_and_may_end_in_either_order():
    core = deadline_core(workers=2)
    first, second = offer(core, "a", "b", "c")
    assert {first.worker, second.worker} == {0, 1}
    deliver, third = core.handle(ev.Done(second.work, (SURE,)), 10)
    assert (deliver.ticket, third.worker, third.handles) == (1, second.worker, (ev.Handle("c"),))


def test_a_large_picture_is_decoded_beside_inference_and_a_small_one_is_not():
    core = deadline_core(decoders=1)
    running, decoding = offer(core, b"small", LARGE)
    assert [(one.worker, one.operation) for one in (running, decoding)] == [(0, "run"), (1, "prepare")]
    assert not core.handle(ev.Done(decoding.work, (ev.Prepared("pixels", 5),)), 5)
    _, following = core.handle(ev.Done(running.work, (SURE,)), 10)
    assert following.handles == (ev.Handle("pixels", is_prepared=True),)


def test_decoders_do_not_run_far_ahead_of_the_workers():
    core, decoded = deadline_core(0, decoders=1), 0
    orders = offer(core, b"small", *[LARGE] * 20)
    while prepare := [one for one in orders if one.operation == "prepare"]:
        orders, decoded = core.handle(ev.Done(prepare[0].work, (ev.Prepared("pixels", 0),)), 0), decoded + 1
    assert decoded == 2


@pytest.mark.parametrize(("deadline_ms", "sizes"), [(0, [4, 2]), (500, [4, 2]), (64, [2]), (40, [1])])
def test_a_batch_is_the_largest_that_pays_and_leaves_time_for_the_later_stages(deadline_ms, sizes):
    core = deadline_core(deadline_ms, batch_costs=[{2: 1.2, 4: 2.5}], stage_ms=10)
    core.models.current.costs.work_ms[0] = 1  # So that all are taken.
    (work,) = offer(core, *"abcdefg")
    for size in sizes:
        (work,) = only(ev.Execute, core.handle(ev.Done(work.work, (SURE,) * len(work.handles)), 5))
        assert len(work.handles) == size


def test_a_lost_worker_s_tokens_run_again_one_by_one_and_the_cause_fails_alone():
    core = deadline_core(0, batch_costs=[{2: 1.2}])
    (work,) = offer(core, "first", "poison", "innocent")
    orders, ends = core.handle(ev.Done(work.work, (SURE,)), 10), {}
    while works := only(ev.Execute, orders):
        (work,) = works
        if ev.Handle("poison") in work.handles:
            orders = core.handle(ev.WorkerLost(work.work, "ended with status 1"), 20)
            assert core.state(20).ailing
            assert not only(ev.Execute, orders)
            orders += core.handle(ev.WorkerReady(0, "m1"), 20)
        else:
            orders = core.handle(ev.Done(work.work, (SURE,)), 20)
        ends |= {one.ticket: (one.result.reason, one.result.detail) for one in only(ev.Deliver, orders)}
    why = "3 worker processes ended on this input; the last ended with status 1"
    assert ends == {1: ("stage_failed", why), 2: (None, None)}


@pytest.mark.parametrize("is_isolated", [False, True])
def test_only_a_process_is_ended_when_it_hangs_and_only_once(is_isolated):
    core = deadline_core(is_isolated=is_isolated)
    offer(core, "a")
    kills = [only(ev.KillWorker, core.handle(ev.TimerFired(), KILL_MS + ms)) for ms in (-500, 500, 1000)]
    assert kills == [[], [ev.KillWorker(0, 0, "m1")] * is_isolated, []]


@pytest.mark.parametrize("scheduler", ["deadline", "queue"])
@pytest.mark.parametrize("fate", ["crashes", "hangs"])
def test_a_fleet_works_around_a_worker_until_it_is_replaced(fate, scheduler):
    world = world_of(scheduler=scheduler)
    world.boards["n1"].fates.append(fate)
    assert load(world, 12)[0] > 0.98
    share, ran = load(world, 8)
    assert (share, world.boards["n1"].core.counts["worker_lost"]) == (1, 1)
    assert ran["n1"] > 20


@pytest.mark.parametrize(
    ("keys", "cores", "stage_ms", "workers", "threads", "decoders"),
    [
        ({}, 1, 5, 1, 1, 0),
        ({}, 4, 5, 4, 1, 4),
        ({}, 4, 0.1, 1, 4, 4),
        ({}, 4, 10, 1, 4, 4),
        ({"workers": 1}, 4, 5, 1, 4, 4),
        ({"workers": 2}, 4, 50, 2, 2, 4),
        ({"threads": 1}, 4, 5, 1, 1, 0),
        ({"threads": 1, "decoders": 3}, 4, 5, 1, 1, 3),
        ({"decoders": 0}, 4, 5, 4, 1, 0),
        ({"emulate__model_ms": 50}, 4, 5, 1, 4, 0),
    ],
)
def test_how_a_node_s_cores_are_shared_out(monkeypatch, keys, cores, stage_ms, workers, threads, decoders):
    demo = open_bundle("demo")
    recorded_timings(demo)
    monkeypatch.setattr("edgenet.model.engine.stages.least_ms", lambda *_: stage_ms)
    monkeypatch.setattr("edgenet.agent.workers.engines.batch_costs", lambda *_: [])
    keys = {f"nodes__cam1__{key}": value for key, value in (keys | {"providers": '["cpu"]'}).items()}
    topology = topology_of("single", **keys)
    model = ModelEngines(topology, demo, "cam1", cores, ProcessGroup(), is_online=False)
    most, found = workers_and_decoders(topology, "cam1", cores)
    assert (model.loaded.workers, model.processor.threads, found) == (workers, threads, decoders)
    assert most >= workers


# Batches of real models


MIXING = ("t = Softmax<axis=0>(wide)", "q, by, z = DynamicQuantizeLinear(wide) t = DequantizeLinear(q, by, z)")


def wide_bundle(folder, batch="n", middle="t = Relu(wide)"):
    """Its first stage reads 50 MB of weights for each run, whatever the batch, so a batch pays several times over."""
    folder.mkdir()
    chance = np.random.default_rng(0)
    weights = {"w": chance.normal(0, 0.02, (3072, 4096)), "head": chance.normal(0, 0.1, (4096, 3))}
    body = f"row = Flatten(image) wide = MatMul(row, w) {middle} s = MatMul(t, head)"
    text = f"(float[{batch},3,32,32] image) => (float[{batch},3] s) {{ {body} }}"
    save_model(folder / "stage0.onnx", text, {name: one.astype(np.float32) for name, one in weights.items()})
    stages, shape = (Stage(file="stage0.onnx", logits="s"),), Preprocess(height=32, width=32)
    bundle = seal(folder, Manifest(name="wide", labels=COLOURS, preprocess=shape, stages=stages, thresholds=()))
    write_manifest(bundle)
    return bundle


@pytest.mark.parametrize(
    ("how", "is_batched"),
    [({}, True), ({"batch": 1}, False), *(({"middle": one}, False) for one in MIXING)],
)
def test_a_stage_is_batched_only_if_it_takes_a_batch_and_keeps_its_rows_apart(tmp_path, monkeypatch, how, is_batched):
    monkeypatch.setattr("edgenet.model.engine.batches.LEAST_STAGE_MS", 0)
    monkeypatch.setattr("edgenet.model.engine.batches.GAINS", np.inf)
    monkeypatch.setattr("edgenet.model.engine.batches.PAYS", np.inf)
    engine = Engine(wide_bundle(tmp_path / "wide", **how), Processor(["cpu"], threads=1))
    assert [list(costs) for costs in batch_costs(engine, [0])] == [[2, 4, 8] * is_batched]


@pytest.mark.parametrize("worker_type", ["thread", "process"])
def test_an_agent_s_batches_give_each_input_its_own_answer(fleet, tmp_path, monkeypatch, worker_type):
    monkeypatch.setattr("edgenet.agent.workers.engines.batch_costs", lambda *_: [{2: 1.2, 4: 1.5}])
    wide_bundle(tmp_path / "wide")
    fleet.write(f'model = "wide"\n{SOURCE}workers = 1\nworker_type = "{worker_type}"')
    pictures = [*np.random.default_rng(0).integers(0, 256, (30, 32, 32, 3), np.uint8)]
    pictures[12] = b"no picture"
    with edgenet.Agent(fleet.file) as agent:
        alone = [agent.infer(picture) for picture in pictures]
        with agent._node.loop.lock:  # All of them are queued before the first has ended.
            futures = [agent.submit(picture, wait=False) for picture in pictures]
        together = [future.result() for future in futures]
        assert agent._node.loop.state().counts["batched"] > 20
    assert [one.status for one in together] == ["ok"] * 12 + ["error"] + ["ok"] * 17
    assert [one.confidence or 0 for one in together] == pytest.approx([one.confidence or 0 for one in alone], abs=1e-4)


# Real processes


def test_the_process_s_side_is_python_3_6_and_needs_nothing_of_edgenet():
    tree = ast.parse(Path(host.__file__).read_text(), feature_version=(3, 6))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    names = {getattr(node, "module", None) or node.names[0].name for node in imports}
    assert names - (sys.stdlib_module_names - {"__future__", "dataclasses"}) == {"numpy", "onnxruntime"}
    subscripted = {getattr(node.value, "id", "") for node in ast.walk(tree) if isinstance(node, ast.Subscript)}
    assert not subscripted & {"list", "dict", "tuple", "set"}


def test_tensors_of_every_shape_cross_to_a_process_and_back(tmp_path):
    text = "(float[n,m] a, bool b, int64[k] c) => (float[m,n] x, bool y, int64[k] z) "
    path = save_model(tmp_path / "m.onnx", text + "{ x = Transpose(a) y = Not(b) z = Neg(c) }")
    process = WorkerProcess()
    here, there = Session(path, Processor(["cpu"])), Session(path, Processor(["cpu"]), process=process)
    given = {
        "a": np.random.default_rng(0).random((3000, 900), np.float32).T,
        "b": np.array(True),
        "c": np.zeros(0, int),
    }
    np.testing.assert_equal(there.run(given), here.run(given))
    assert [array.shape for array in there.run(given).values()] == [(3000, 900), (), (0,)]
    with pytest.raises(RunFailed, match="Invalid rank"):
        there.run(given | {"a": np.zeros(3, np.float32)})
    with pytest.raises(InputError, match="cannot load it"):
        Session(Path(__file__), Processor(["cpu"]), process=process)
    os.kill(process.pid, signal.SIGSEGV)
    with pytest.raises(ProcessEnded, match="Segmentation fault"):
        there.run(given)
    process.close()


def test_workers_and_decoders_of_every_kind_give_the_same_answers(fleet):
    pictures, answers = [*demo_pictures(20).values(), jpeg("red", (3000, 2000)), b"?" * 100_000], []
    for keys in ("decoders = 0", "workers = 3\ndecoders = 2", 'workers = 2\nworker_type = "process"'):
        fleet.write(SOURCE.replace("deadline_ms = 0", 'deadline_ms = 0\nadapt = "none"') + keys)
        with edgenet.Agent(fleet.file) as agent:
            results = [future.result() for future in [agent.submit(picture) for picture in pictures]]
            pids = agent._node.workers.pids
        answers.append([(one.status, one.label, one.exit, one.confidence) for one in results])
    assert answers[0] == answers[1] == answers[2]
    assert [psutil.pid_exists(pid) for pid in pids] == [False, False]


@pytest.mark.parametrize(("harm", "words"), [(signal.SIGKILL, "on a signal"), (signal.SIGSTOP, "hung and was ended")])
def test_a_process_that_crashes_or_hangs_is_replaced_and_no_input_is_lost(fleet, monkeypatch, caplog, harm, words):
    monkeypatch.setattr("edgenet.fabric.core.execution.workers.KILL_MS", 1500)
    fleet.write(f'{SOURCE}workers = 1\nworker_type = "process"')
    with edgenet.Agent(fleet.file) as agent, Load(agent) as running:
        (pid,) = agent._node.workers.pids
        os.kill(pid, harm)
        until(lambda: agent._node.workers.pids != (pid,))
        running.wait_for(agent._node.bundle.model_id)
    assert {result.status for result in running.results} == {"ok"}
    assert words in caplog.text
    assert not psutil.pid_exists(pid)


def test_an_input_is_not_blamed_for_processes_that_ended_while_idle(fleet):
    fleet.write(f'{SOURCE}workers = 3\nworker_type = "process"')
    with edgenet.Agent(fleet.file) as agent:
        for process in map(psutil.Process, agent._node.workers.pids):
            process.kill()
            until(lambda one=process: one.status() == psutil.STATUS_ZOMBIE and one.num_threads() == 1)
        assert agent.infer(jpeg("red")).status == "ok"


def test_a_worker_whose_bundle_has_gone_keeps_trying(fleet, tmp_path, caplog):
    save_colour_bundle(tmp_path / "colours")
    fleet.write(f'model = "colours"\n{SOURCE}workers = 1\nworker_type = "process"')
    with edgenet.Agent(fleet.file) as agent:
        (tmp_path / "colours").rename(tmp_path / "away")
        os.kill(*agent._node.workers.pids, signal.SIGKILL)
        future = agent.submit(jpeg("red"))
        until(lambda: "worker 0 cannot start" in caplog.text)
        assert fleet.state("cam1")["ailing"]
        (tmp_path / "away").rename(tmp_path / "colours")
        assert future.result().label == "red"


def test_a_worker_process_outlasts_a_signal_to_the_whole_service_but_not_its_agent(fleet):
    fleet.write(f'{SOURCE}workers = 1\nworker_type = "process"')
    (agent,) = fleet.start("cam1")
    (worker,) = psutil.Process(agent.pid).children()
    worker.terminate()
    with Listener(fleet.broker, f"{fleet.root}/cam1/results") as results:
        results.publish(f"{fleet.root}/cam1/input/a", jpeg("red"))
        assert b'"ok"' in results.next()
    assert "Starting another" not in agent.said()
    agent.kill()
    until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


# As ONNX Runtime 1.23 does while it builds a TensorRT engine. PyDLL keeps the GIL for the whole call.
HOLDS_THE_GIL = """
import ctypes, os, onnxruntime
class Slow(onnxruntime.InferenceSession):
    def __init__(self, path, *given, **named):
        if "bundles" in str(path) and str(path).endswith("stage0.onnx"):
            ctypes.PyDLL(None).sleep(int(os.environ["HOLD_S"]))
        super().__init__(path, *given, **named)
onnxruntime.InferenceSession = Slow
"""


def test_a_new_model_that_loads_without_holding_the_gil_leaves_no_process(monkeypatch):
    monkeypatch.setattr("edgenet.agent.workers.engines.HARMLESS_GIL_MS", 60_000)
    before, topology = psutil.Process().children(), topology_of("single", nodes__cam1__providers='["cpu"]')
    model = ModelEngines(topology, open_bundle("demo"), "cam1", 1, ProcessGroup(), is_online=True)
    assert (model.loaded.is_isolated, psutil.Process().children()) == (False, before)


@pytest.mark.slow
def test_a_load_that_holds_the_gil_leaves_the_node_online(fleet, tmp_path):
    """EDGENET_TEST_HOLD_S sets for how long. A node is taken for gone after one second of silence."""
    hold_s = os.environ.get("EDGENET_TEST_HOLD_S", "4")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(HOLDS_THE_GIL)
    colours = save_colour_bundle(tmp_path / "colours")
    frozen = SOURCE.replace("deadline_ms = 0", "deadline_ms = 0\nthreshold = 1\nadapt = 'none'")
    fleet.write(frozen + "stages = [0]\n[nodes.nano2]")
    fleet.start("nano2", env={"PYTHONPATH": str(tmp_path / "site"), "HOLD_S": hold_s})
    with edgenet.Agent(fleet.file) as agent:
        agent.wait_for_peers(60)
        with Load(agent) as running:
            started = time.monotonic()
            fleet.ask("model push", colours.folder)
            assert time.monotonic() - started > int(hold_s)
            running.wait_for(colours.model_id)
    assert {(result.status, result.path[-1]) for result in running.results} == {("ok", "nano2")}
