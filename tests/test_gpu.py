"""The GPU's path, on a stand-in: a Python whose ONNX Runtime computes on the CPU, and fails as the real ones do."""

import contextlib
import json
import logging
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from programs import demo_pictures, summary_in

import edgenet
from edgenet.bundle.manifest import open_bundle
from edgenet.engine.process import ProcessGroup, Resident, RunFailed
from edgenet.engine.runtimes import Processor
from edgenet.engine.stages import Engine
from edgenet.errors import EdgenetError
from edgenet.ops.machine_checks import check_machine
from edgenet.topology.load import load_topology

TENSORRT, CUDA = "TensorrtExecutionProvider", "CUDAExecutionProvider"
PICTURE = next(iter(demo_pictures(1).values()))


class Gpu:
    def __init__(self, folder):
        self.folder, self.python, self.group = folder, folder / "python", ProcessGroup()
        folder.mkdir()
        shutil.copy(Path(__file__).with_name("stand_in_gpu.py"), folder / "sitecustomize.py")
        self.python.write_text(f'#!/bin/sh\nPYTHONPATH={folder} exec {sys.executable} "$@"\n')
        self.python.chmod(0o755)
        self.plan({})

    def plan(self, faults):
        (self.folder / "plan.json").write_text(json.dumps(faults))

    def engine(self, *providers, held=(0,), bundle="demo"):
        (self.folder / "opened.jsonl").write_text("")
        return Engine(open_bundle(bundle), Processor(providers, python=str(self.python)), held, group=self.group)

    @property
    def opened(self):
        return list(map(json.loads, (self.folder / "opened.jsonl").read_text().splitlines()))


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with contextlib.closing((made := Gpu(tmp_path / "gpu")).group):
        yield made


def test_providers_are_tried_in_order_with_their_warm_up_and_each_reason_is_kept(gpu):
    gpu.plan({TENSORRT: "build"})
    assert (gpu.engine().provider, gpu.opened[-1]["provider"]) == ("cuda", CUDA)
    gpu.plan({TENSORRT: "build", CUDA: "library"})
    (warning,) = gpu.engine().warnings
    assert all(words in warning for words in ("Falling back to cpu", "could not build engine", "libcudnn.so.8"))
    with pytest.raises(EdgenetError, match=r"cuda could not start.*libcudnn"):
        gpu.engine("cuda")


def test_an_engine_is_built_once_with_a_profile_and_again_if_it_is_torn(gpu, caplog):
    caplog.set_level(logging.INFO, "edgenet")
    assert gpu.engine("tensorrt").max_batch == 8
    (options,) = gpu.opened
    assert (options["trt_profile_min_shapes"], options["trt_profile_max_shapes"]) == (
        "image:1x3x28x28",
        "image:8x3x28x28",
    )
    assert (options["trt_timing_cache_enable"], options["trt_max_workspace_size"] <= 1 << 30) == (True, True)
    gpu.engine("tensorrt")
    assert caplog.text.count("Building a TensorRT engine") == 1
    Path(options["trt_engine_cache_path"], "a.engine").write_text("eng")
    engine = gpu.engine("tensorrt")
    assert (engine.precision, engine.max_batch, len(gpu.opened), caplog.text.count("Building")) == ("fp16", 8, 2, 2)
    # A build that was cut off is not even tried.
    Path(options["trt_engine_cache_path"], "a.engine").write_text("eng")
    Path(options["trt_engine_cache_path"], "whole").unlink()
    gpu.engine("tensorrt", held=[1])
    assert [one["trt_engine_cache_path"] for one in gpu.opened if one["provider"] == TENSORRT] != [
        options["trt_engine_cache_path"]
    ]
    gpu.engine("tensorrt")
    assert len(gpu.opened) == 1


def test_a_stage_that_cannot_be_built_costs_the_others_no_engine(gpu, caplog):
    caplog.set_level(logging.INFO, "edgenet")
    gpu.plan({TENSORRT: "build", "only": "stage1.onnx"})
    assert [gpu.engine(held=[0, 1]).provider for _ in range(2)] == ["cuda"] * 2
    assert caplog.text.count("engine for demo's stage0") == 1


@pytest.mark.parametrize("plan", [{"version": "1.11.0"}, {TENSORRT: "profiles"}], ids=["old runtime", "refused"])
def test_without_a_profile_tensorrt_takes_no_batch(gpu, plan):
    gpu.plan(plan)
    assert [gpu.engine("tensorrt").max_batch for _ in range(2)] == [1, 1]
    (options,) = gpu.opened
    assert ("trt_profile_min_shapes" in options, "trt_timing_cache_enable" in options) == (False, "version" not in plan)


def test_tensors_stay_on_the_device_until_they_leave_and_are_freed(gpu):
    engine, plain = gpu.engine("cuda", held=range(4)), Engine(open_bundle("demo"), Processor(["cpu"]))
    first, _ = engine.run(0, picture := engine.prepare(PICTURE), may_stay=True)
    second, verdict = engine.run(1, first, may_stay=True)
    ((name, tensor),) = second.items()
    wanted, expected = plain.run(1, plain.run(0, picture)[0])
    assert (type(tensor), verdict.label) == (Resident, expected.label)
    assert np.allclose(engine.unpack(2, engine.pack(2, second, "raw"))[name], wanted[name], atol=1e-5)
    assert {"exit0 cpu", f"{name} cuda"} < set((gpu.folder / "bound").read_text().splitlines())
    ghost = Resident(engine.process, next(iter(first.values())).number)
    del first
    with pytest.raises(RunFailed, match="lost"):
        ghost.numpy()
    engine.close()
    with pytest.raises(RunFailed, match="lost with a worker process"):
        plain.run(2, second)


def test_a_fleet_on_another_python_names_its_runtime_and_keeps_its_json_clean(gpu, programs, tmp_path):
    gpu.plan({"version": "1.23.2", TENSORRT: "library"})
    words = ["--set", "nodes.cam1.python=gpu/python", "--set", "policy.threshold=1", "--set", "policy.adapt=none"]
    json.loads(programs.run("run", "single", *words, "--count", 20, "--out", "out", "--json").stdout)
    summary = summary_in(tmp_path / "out")
    assert (summary["versions"]["onnxruntime"], summary["runtimes"]) == ("1.23.2", {"cam1": "1.23.2"})
    assert (summary["providers"], summary["exits"]) == ({"cam1": "cuda fp32"}, [0, 0, 0, 20])
    assert "libcudnn" in summary["warnings"][0]


@pytest.mark.parametrize(
    ("script", "message"), [(None, "cannot be started"), ("echo Illegal >&2; exit 3", "status 3; Illegal")]
)
def test_a_python_that_does_not_work_is_named(tmp_path, script, message):
    if script:
        (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "python").chmod(0o755)
    with pytest.raises(EdgenetError, match=message):
        edgenet.Agent("single", settings={"nodes.cam1.python": tmp_path / "python"})


def test_the_agent_itself_needs_no_runtime(gpu, programs, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['onnxruntime'] = None")
    words = ["agent", "single", "--node", "cam1", "--count", 3, "--set", "nodes.cam1.providers=cuda"]
    agent = programs.start(*words, "--set", f"nodes.cam1.python={gpu.python}", env={"PYTHONPATH": str(tmp_path)})
    assert (agent.wait(), "3 ok" in agent.said()) == (0, True), agent.said()


def test_the_doctor_opens_a_real_session(gpu):
    topology, _ = load_topology("single", [f"nodes.cam1.python={gpu.python}", 'nodes.cam1.providers=["cuda", "cpu"]'])
    assert list(check_machine(topology, "cam1")) == []
    gpu.plan({CUDA: "library"})
    (finding,) = check_machine(topology, "cam1")
    assert (finding.kind, finding.remedy.partition(" is missing")[0]) == ("cpu_fall_back", "libcudnn.so.8")


def test_selftest_tells_a_good_provider_from_a_failing_and_a_wrong_one(gpu, programs):
    said = programs.run("selftest", "--python", gpu.python, "--count", 20).stdout
    assert all(f"| {row} | 100.0% |" in said for row in ("cpu | fp32", "cuda | fp32", "tensorrt | fp16"))
    gpu.plan({TENSORRT: "build", "wrong": True})
    report = programs.run("selftest", "--python", gpu.python, "--count", 20, "--json", status=1).stdout
    cpu, cuda, tensorrt = (one["problem"] for one in json.loads(report)["trials"])
    assert (cpu, "differ" in cuda, "could not build" in tensorrt, str(Path.cwd()) in report) == ("", True, True, False)
