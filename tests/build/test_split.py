"""`model split`, on graphs written for each awkward case. Real networks are in test_split_networks.py."""

import json
import subprocess
import sys

import numpy as np
import pytest
from programs import results_in

pytest.importorskip("onnx")
from tiny_models import save_colour_model, save_colours, save_model

import edgenet
from edgenet.build.data.preprocessing import PictureOptions
from edgenet.build.split import PlainModel
from edgenet.errors import InputError
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.sessions import Session
from edgenet.model.engine.stages import Engine

W = {"w": np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)}
X = np.random.default_rng(1).normal(size=(3, 4)).astype(np.float32)

AWKWARD = {
    "old opset": ("(float[n,4] x) => (float[n,4] y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, w) }", 7),
    "new opset": ("(float[n,4] x) => (float[n,4] y) { a = MatMul(x, w) b = Gelu(a) y = MatMul(b, w) }", 20),
    "several inputs and outputs, and integers": (
        """(float[n,4] x, int64[m] ids) => (float[m,4] y, int64[n,1] best, float[n,4] a) {
            a = MatMul(x, w) picked = Gather(w, ids) best = ArgMax<axis=1>(a) b = Relu(picked) y = MatMul(b, w) }""",
        17,
    ),
    "a subgraph that reads outer tensors": (
        """(float[n,4] x) => (float[n,4] y) {
            a = MatMul(x, w) b = Relu(a) total = ReduceSum<keepdims=0>(b) c = Cast<to=9>(total)
            z = If(c) <then_branch = t () => (float[n,4] p) { p = Add(a, b) },
                       else_branch = e () => (float[n,4] q) { q = MatMul(b, w) }>
            y = Neg(z) }""",
        17,
    ),
    "a sequence inside": (
        """(float[n,4] x) => (float[k,4] y) {
            a = MatMul(x, w) s = SequenceConstruct(a, a) b = ConcatFromSequence<axis=0>(s) y = Relu(b) }""",
        17,
    ),
}


def plain(path):
    return PlainModel(path, PictureOptions(), [], None)


@pytest.mark.parametrize("case", AWKWARD)
def test_every_listed_cut_gives_the_original_outputs(tmp_path, case):
    text, opset = AWKWARD[case]
    path = save_model(tmp_path / "m.onnx", text, W, opset)
    model = plain(path)
    given = {"x": X, "ids": np.array([3, 0])} if "ids" in text else {"x": X}
    expected = Session(path, Processor(["cpu"])).run(given)
    assert len(model.cuts) >= 2
    for cuts in [*([cut] for cut in model.cuts), model.cuts]:
        bundle = model.write(cuts, tmp_path / "bundle")
        got, _ = Engine(bundle, Processor(["cpu"])).infer(given, bundle.manifest.thresholds)
        assert list(got) == list(expected)
        for name, array in expected.items():
            assert got[name].dtype == array.dtype
            np.testing.assert_allclose(got[name], array, atol=1e-5)


def test_external_weights_are_taken_in_and_missing_ones_are_named(tmp_path):
    how = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    path = save_model(tmp_path / "m.onnx", AWKWARD["old opset"][0], W, **how)
    model = plain(path)
    bundle = model.write(model.choose(2, [], False), tmp_path / "bundle")
    (tmp_path / "w.bin").unlink()
    got, _ = Engine(bundle, Processor(["cpu"])).infer({"x": X}, [1.0])
    np.testing.assert_allclose(got["y"], np.maximum(X @ W["w"], 0) @ W["w"], atol=1e-5)
    with pytest.raises(InputError, match=r"w\.bin: cannot be read"):
        plain(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(string[1] x) => (string[1] y) { y = Identity(x) }", "The input x is not a tensor of numbers"),
        ("(float[1] x) => (seq(float[1]) y) { y = SequenceConstruct(x) }", "its output y is not a tensor of numbers"),
        ("(float[1] x) => (float[1] y) { y = Mystery(x) }", "cannot load it"),
        ("(float[n,k] x) => (float[n,4] y) { y = MatMul(x, w) }", "Give --shape or --example"),
        ("(float[1] x) => (float[1] y) { a = Relu(x) b = Neg(a) y = Add(b, x) }", "--share-inputs allows that"),
    ],
)
def test_what_cannot_be_cut_is_refused_with_the_reason(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        plain(save_model(tmp_path / "m.onnx", text, W)).choose(2, [], False)


def test_a_shape_sets_the_size_of_pictures(tmp_path):
    path = save_model(tmp_path / "m.onnx", "(float[n,3,h,w] x) => (float[n,3,h,w] y) { a = Relu(x) y = Neg(a) }")
    preprocess = PlainModel(path, PictureOptions(), ["x=1,3,48,64"], None).preprocess
    assert (preprocess.height, preprocess.width) == (48, 64)


def test_a_folder_that_is_no_bundle_is_never_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    model = plain(save_colour_model(tmp_path / "m.onnx"))
    with pytest.raises(InputError, match="exists and is not a bundle"):
        model.write(model.cuts[3:4], tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "notes.txt"]


@pytest.mark.slow
def test_the_commands_list_cut_run_and_score(programs, tmp_path):
    save_colour_model(tmp_path / "m.onnx")
    save_colours(tmp_path / "in", 2)
    cuts = json.loads(programs.run("model", "split", "m.onnx", "--list", "--json").stdout)["cuts"]
    assert {cut["bytes"] for cut in cuts if cut["after"] == "Relu"} == {16 * 16 * 16 * 4}
    programs.run("model", "split", "m.onnx", "--stages", 3, "--out", "bundle")
    fleet = ["--set", "model=bundle", "--set", "nodes.cam1.stages=[0]", "--set", "policy.deadline_ms=0"]
    programs.run("run", "server", *fleet, "--inputs", "in", "--out", "fleet")
    programs.run("model", "eval", "bundle", "--inputs", "in", "--out", "alone")
    shared, alone = ({r["input"]: r["outputs"]["y"] for r in results_in(tmp_path / out)} for out in ("fleet", "alone"))
    assert shared == alone
    assert [np.argmax(shared[f"{colour}/{colour}0.png"]) for colour in ("blue", "green", "red")] == [0, 1, 2]
    assert {tuple(result["path"]) for result in results_in(tmp_path / "fleet")} == {("cam1", "server1", "server1")}


def test_outputs_larger_than_a_packet_come_home_whole(tmp_path, broker):
    text = "(float[n,4] x) => (float[n,4] y) { a = MatMul(x, w) y = Relu(a) }"
    model = plain(save_model(tmp_path / "m.onnx", text, W))
    model.write(model.cuts, tmp_path / "bundle")
    settings = {"name": "large", "model": tmp_path / "bundle", "brokers": str(broker), "nodes.cam1.stages": [0]}
    settings["policy.deadline_ms"] = 0
    x = np.tile(X, (100_000, 1))
    with edgenet.Agent("server", "server1", settings=settings), edgenet.Agent("server", settings=settings) as cam:
        assert cam.wait_for_peers()
        np.testing.assert_allclose(cam.infer({"x": x}).outputs["y"], np.maximum(x @ W["w"], 0), atol=1e-5)
        assert "the model takes x: float32 [any, 4]" in cam.infer({"x": x.T}).detail


def test_a_token_that_holds_the_input_needs_share_inputs(tmp_path):
    model = plain(save_model(tmp_path / "m.onnx", "(float[1] x) => (float[1] y) { a = Relu(x) y = Add(a, x) }"))
    model.write(model.choose(2, [], share_inputs=True), tmp_path / "bundle")
    with pytest.raises(InputError, match="tokens carry its input x"):
        edgenet.Agent("mesh3", settings={"model": tmp_path / "bundle"})


def test_cutting_imports_no_torch():
    check = "import sys, edgenet.build.split; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
