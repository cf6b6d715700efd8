"""JetPack 4.6 and 5. OLD_PYTHONS names interpreters with their ONNX Runtime, as `make test-old-pythons` makes them."""

import os

import numpy as np
import onnx
import pytest
from programs import results_in, summary_in
from shapes import finder_bundle, save_frames, walking
from tiny_models import save_colour_model, save_colours

from edgenet.build.backbones.survey import session_of
from edgenet.bundle.manifest import open_bundle
from edgenet.bundle.opsets import opset_of
from edgenet.errors import InputError
from edgenet.model.engine.file_versions import versions_in
from edgenet.model.engine.old_runtimes import FOLDER, loadable_file
from edgenet.model.engine.opsets import lowered
from edgenet.model.engine.runtimes import Runtime
from edgenet.release import MODELS

on_old_pythons = pytest.mark.parametrize("python", list(filter(None, os.environ.get("OLD_PYTHONS", "").split(":"))))


def model_of(body, opset=18):
    text = f'<ir_version: 9, opset_import: ["": {opset}, "ai.onnx.ml": 3]> g (float[2,4,6,6] x) => (float[a,b,c,d] y) '
    weights = "<int64[2] axes = {2, 3}, int64[8] pads = {0,0,1,1,0,0,1,1}, "
    weights += "float[4] by = {1,1,2,2}, float[6] w = {1,2,3,4,5,6}>"
    return onnx.parser.parse_model(f"{text}{weights} {{ {body} }}")


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceMean<noop_with_empty_axes=0>(x, axes)",
        "a = Constant<value=int64[1] {1}>() y = ReduceMax(x, a)",
        'y = Pad<mode="reflect">(x, pads)',
        'y = Resize<mode="linear", antialias=0, keep_aspect_ratio_policy="stretch">(x, "", by)',
        'y = Resize<coordinate_transformation_mode="asymmetric">(x, "", by)',
        "a, y = Split<axis=1, num_outputs=2>(x)",
        "y = LayerNormalization<epsilon=0.1>(x, w, w)",
        "y = LayerNormalization<axis=3>(x, w)",
        "y = LayerNormalization<axis=2>(x, w)",
        "a = LeakyRelu(x) y = AveragePool<kernel_shape=[2, 2], dilations=[1, 1]>(a)",
    ],
)
def test_a_lowered_model_computes_the_same(body):
    (old, obstacles), x = lowered(new := model_of(body, 19)), np.random.default_rng(0).normal(size=(2, 4, 6, 6))
    onnx.checker.check_model(old)
    assert (obstacles, old.ir_version, [one.version for one in old.opset_import]) == ([], 8, [15])
    assert np.allclose(*(session_of(one).run({"x": x.astype(np.float32)})["y"] for one in (old, new)), atol=1e-5)


@pytest.mark.parametrize(
    ("body", "obstacle"),
    [
        ('y = Resize<mode="linear", antialias=1>(x, "", by)', "Resize"),
        ("y = Mish(x)", "Mish"),
        ("a, b, c, y = Split<axis=2, num_outputs=4>(x)", "Split"),
        ("y = SimplifiedLayerNormalization(x, w)", "SimplifiedLayerNormalization"),
        ("a, y = Split<axis=2, num_outputs=2>(x) s = Shape(x) m = ReduceMax(x, s)", "ReduceMax"),
    ],
)
def test_what_an_old_opset_cannot_say_stays_as_it_is(body, obstacle):
    model, obstacles = lowered(model_of(body))
    assert (opset_of(model), model.ir_version, obstacles) == (18, 8, [obstacle])


def test_a_type_that_the_old_operator_lacks_is_an_obstacle_too():
    body = "a = Greater(x, x) b = ReduceMax(a, axes) y = Cast<to=1>(b)"
    assert lowered(model_of(body, 20))[1] == ["a tensor's type"]


@pytest.mark.parametrize(
    ("body", "runtime", "versions"),
    [
        ("y = Relu(x)", "1.16.3", {"format": 9, "ai.onnx": 18, "ai.onnx.ml": 3}),
        ("y = Relu(x)", "1.10.0", {"format": 8, "ai.onnx": 15}),
        ("y = Mish(x)", "1.14.1", {"format": 8, "ai.onnx": 18, "ai.onnx.ml": 3}),
    ],
)
def test_a_file_is_converted_only_if_it_is_too_new_for_the_runtime(tmp_path, body, runtime, versions):
    onnx.save(model_of(body), path := tmp_path / "m.onnx")
    loadable = loadable_file(path, Runtime(runtime, ("cpu",), "3.8"))
    assert versions_in(loadable) == versions
    assert (loadable == path) == (runtime == "1.16.3")


def test_a_file_that_cannot_be_converted_is_refused_with_its_operator(tmp_path):
    onnx.save(model_of("y = Mish(x) z = Mish(y)"), path := tmp_path / "m.onnx")
    with pytest.raises(InputError, match=r"too new for ONNX Runtime 1\.10\.0\. It needs opset 18 for Mish"):
        loadable_file(path, Runtime("1.10.0", ("cpu",), "3.6"))


def test_the_demos_shipped_copies_are_its_stages():
    demo = open_bundle("demo")
    for name, digest in demo.manifest.files.items():
        assert onnx.load(MODELS / FOLDER / f"{digest[:16]}.onnx") == lowered(onnx.load(demo.folder / name))[0]


@on_old_pythons
def test_an_old_python_gives_the_demos_answers(programs, tmp_path, python):
    programs.run("model", "eval", "demo", "--count", 60, "--out", "here")
    exact = ["--set", "policy.adapt=none", "--set", "policy.deadline_ms=0", "--set", "policy.threshold=0.9"]
    programs.run("run", "single", "--set", f"nodes.cam1.python={python}", *exact, "--count", 60, "--out", "there")
    here, there = (
        {one["input"]: (one["label"], one["exit"]) for one in results_in(tmp_path / out)} for out in ("here", "there")
    )
    summary = summary_in(tmp_path / "there")
    assert (there, summary["model"]) == (here, "e060b7395c9c")
    assert summary["versions"]["onnxruntime"] < "1.17"


@on_old_pythons
def test_an_old_python_runs_new_bundles(programs, tmp_path, python):
    pytest.importorskip("torch")
    from edgenet.build.pipeline import build_bundle
    from edgenet.build.recipe import load_recipe

    options = {
        "backbone": str(save_colour_model(tmp_path / "m.onnx")),
        "images": str(save_colours(tmp_path / "photos", 30)),
    }
    options |= {"exits": ["r2"], "int8": True, "bottleneck": True, "bottleneck_steps": 2, "max_accuracy_loss": 10}
    assert build_bundle(load_recipe(None, options), tmp_path / "built").manifest.oldest_runtime == "1.10"
    finder_bundle(tmp_path / "finder")
    save_frames(tmp_path / "footage", map(walking, range(5)))
    for bundle, inputs in (("built", "photos"), ("finder", "footage")):
        said = programs.run("selftest", bundle, "--inputs", inputs, "--python", python, "--count", 9).stdout
        assert "| cpu | fp32 | 100.0% |" in said
