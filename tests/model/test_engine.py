import os

import numpy as np
import pytest
from programs import demo_pictures

from edgenet.bundle.manifest import open_bundle
from edgenet.errors import EdgenetError
from edgenet.fabric.topology.schema import Emulate
from edgenet.model.engine import runtimes
from edgenet.model.engine.host import session_options
from edgenet.model.engine.process import RunFailed
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.stages import Engine
from edgenet.model.engine.tensorrt import EngineCache
from edgenet.model.engine.timings import Timings

without_gpu = pytest.mark.skipif(Processor().wanted != ["cpu"], reason="this ONNX Runtime has a GPU provider")


@pytest.fixture(scope="module")
def engine():
    return Engine(open_bundle("demo"), Processor(["cpu"], threads=1))


def test_the_demo_models_last_exit_is_right_on_most_of_its_sample(engine):
    labels, pictures = open_bundle("demo").manifest.labels, demo_pictures(1000)
    verdicts = {name: engine.infer(engine.prepare(data), [1, 1, 1])[1] for name, data in pictures.items()}
    assert {verdict.exit for verdict in verdicts.values()} == {3}
    assert sum(name.startswith(labels[verdict.label] + "/") for name, verdict in verdicts.items()) >= 900


def test_the_uint8_codec_keeps_the_answers(engine):
    same = 0
    for data in demo_pictures(100).values():
        exact = rounded = engine.prepare(data)
        for stage in range(4):
            rounded = engine.unpack(stage, engine.pack(stage, rounded, "uint8")) if stage else rounded
            (exact, one), (rounded, other) = engine.run(stage, exact), engine.run(stage, rounded)
        same += one.label == other.label
    assert same >= 98


def test_tensors_that_do_not_fit_fail_the_stage(engine):
    for tensors in ({}, {name: np.zeros(3) for name in engine.examples[1]}):
        with pytest.raises(RunFailed):
            engine.run(1, tensors)


def test_one_slowdown_makes_all_stages_together_take_model_ms(engine):
    real = Timings.of(engine, ["uint8"])
    slow, factor = real.emulated(Emulate(model_ms=102)), 102 / sum(engine.stage_ms)
    assert sum(slow.stage_ms) == pytest.approx(102)
    assert np.divide(slow.stage_ms, engine.stage_ms) == pytest.approx(factor)
    assert slow.codecs[1]["uint8"].pack_ms == pytest.approx(factor * real.codecs[1]["uint8"].pack_ms)


def test_sessions_are_tuned_and_quiet():
    options = session_options(3)
    assert options.intra_op_num_threads == 3
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


@without_gpu
def test_a_fall_back_to_the_cpu_is_a_warning_if_allowed_and_an_error_if_not():
    engine = Engine(open_bundle("demo"), Processor(["tensorrt", "cuda", "cpu"], "fp16"), held=[2])
    assert (engine.provider, engine.precision) == ("cpu", "fp32")
    assert [text.partition(":")[0] for text in engine.warnings] == ["Falling back to cpu", "Running in fp32"]
    with pytest.raises(EdgenetError, match="cuda is not in this build of ONNX Runtime"):
        Engine(open_bundle("demo"), Processor(["cuda"]))


@without_gpu
def test_a_jetson_with_no_gpu_runtime_is_warned_unasked(monkeypatch):
    monkeypatch.setattr(runtimes.platform, "release", lambda: "5.15.148-tegra")
    assert Engine(open_bundle("demo"), Processor(), held=[0]).warnings[0].startswith("Falling back to cpu: cuda")


def test_tensorrt_engines_are_cached_by_stage_hash_and_precision(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folders = set()
    for digest, precision in (("a" * 64, "fp16"), ("b" * 64, "fp16"), ("a" * 64, "fp32"), ("a" * 64, "auto")):
        options = EngineCache(digest, Processor(precision=precision)).options("", {}, 1, is_retry=False)
        assert options["trt_engine_cache_enable"]
        assert options["trt_fp16_enable"] == (precision != "fp32")
        folders.add(options["trt_engine_cache_path"])
    assert len(folders) == 3
