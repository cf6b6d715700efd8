"""`model import`: inputs, outputs and metadata as exporters make them. Each must answer as its plain twin does."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from programs import results_in, summary_in
from tiny_models import COLOURS, colour_picture, halved, quantised, save_colour_model, save_colours, save_model

from edgenet.build.data.labels import Labels
from edgenet.build.data.preprocessing import ImportOptions, PictureOptions
from edgenet.build.importing import import_model
from edgenet.build.split import PlainModel
from edgenet.bundle.pictures import Preprocess
from edgenet.errors import InputError
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.stages import Engine

PLAIN = {"mean": [0], "std": [1]}
PICTURES = [colour_picture(np.random.default_rng(1), colour) for colour in COLOURS]
# Each channel's mean, as a share of white, times 20. The last channel is the first class.
EXPECTED = [20 * np.asarray(picture).mean((0, 1))[::-1] / 255 for picture in PICTURES]
HEAD = {"head": 20 * np.eye(3, dtype=np.float32)[::-1]}
LOGITS = "p = GlobalAveragePool(f) row = Flatten(p) s = Gemm(row, head)"


@pytest.fixture
def imported(tmp_path):
    def run(model, labels=COLOURS, scores="", weights=None, **options):
        path = tmp_path / "m.onnx"
        save_model(path, model, HEAD | (weights or {})) if isinstance(model, str) else onnx.save(model, path)
        given = labels and Labels(list(labels), [])
        return import_model(path, tmp_path / "bundle", ImportOptions(scores=scores, **options), given)

    return run


@pytest.fixture
def twin(tmp_path):
    return onnx.load(save_colour_model(tmp_path / "twin.onnx"))


def verdicts(bundle):
    engine = Engine(bundle, Processor(["cpu"]))
    return [engine.infer(engine.prepare(picture), bundle.manifest.thresholds)[1] for picture in PICTURES]


def assert_as_its_twin(bundle, tolerance=0.01):
    for label, (verdict, logits) in enumerate(zip(verdicts(bundle), EXPECTED, strict=True)):
        assert verdict.label == label
        assert verdict.confidence == pytest.approx(np.exp(logits).max() / np.exp(logits).sum(), abs=tolerance)


def test_an_imported_model_gives_labels_in_a_fleet_and_needs_no_torch(programs, tmp_path):
    save_colour_model(tmp_path / "m.onnx", softmax=True)
    (tmp_path / "ids.txt").write_text("n003 blue\nn001 green\nn002 red, scarlet\n")
    folder = save_colours(tmp_path / "in", 3)
    for id, colour in zip(("n003", "n001", "n002"), COLOURS, strict=True):
        (folder / colour).rename(folder / id)
    code = "import sys; sys.modules['torch'] = None; from edgenet.cli import main; main()"
    words = "model import m.onnx --labels ids.txt --pixel-max 1 --stages 3 --out b"
    subprocess.run([sys.executable, "-c", code, *words.split()], cwd=tmp_path, check=True)
    programs.run("run", "mesh3", "--set", "model=b", "--set", "policy.deadline_ms=0", "--inputs", "in", "--out", "out")
    assert (summary_in(tmp_path / "out")["accuracy"], summary_in(tmp_path / "out")["labelled"]) == (1, 9)
    assert {len(one["path"]) for one in results_in(tmp_path / "out")} == {3}


# Inputs


@pytest.mark.parametrize(
    ("taken", "start", "options"),
    [
        ("float[n,c,h,w]", "f = Identity(x)", {"size": 16, **PLAIN}),
        ("float[n,h,w,c]", "f = Transpose<perm=[0,3,1,2]>(x)", {"size": 16, **PLAIN}),
        ("float[3,16,16]", "f = Unsqueeze(x, first)", PLAIN),
        ("float[16,16,3]", "t = Transpose<perm=[2,0,1]>(x) f = Unsqueeze(t, first)", PLAIN),
        ("double[1,3,16,16]", "f = Cast<to=1>(x)", PLAIN),
        ("uint8[1,3,16,16]", "f = DequantizeLinear(x, step)", {}),
        ("uint8[1,3,16,16]", "f = DequantizeLinear(x, step)", PLAIN),
        ("uint8[1,3,16,16]", "f = DequantizeLinear(x, step)", {"pixel_max": 255}),
        ("int8[1,3,16,16]", "f = DequantizeLinear(x, step, lowest)", {}),
        ("int8[1,3,16,16]", "f = DequantizeLinear(x, step, lowest)", PLAIN),
        ("int8[1,3,16,16]", "f = DequantizeLinear(x, step, lowest)", {"pixel_max": 255}),
        ("float[1,3,16,16]", "f = Mul(x, step)", {}),
    ],
)
def test_inputs(imported, taken, start, options):
    weights = {"first": np.array([0]), "step": np.array(1 / 255, np.float32), "lowest": np.array(-128, np.int8)}
    bundle = imported(f"({taken} x) => (float[1,3] s) {{ {start} {LOGITS} }}", weights=weights, **options)
    assert_as_its_twin(bundle)
    assert bundle.manifest.about["warnings"] == []


def test_a_grey_model_with_no_axis_for_its_channel(imported):
    text = "(float[n,4,4] x) => (float[n,3] s) { row = Flatten(x) s = Gemm(row, w) }"
    bundle = imported(text, weights={"w": np.ones((16, 3), np.float32)}, **PLAIN)
    assert (bundle.manifest.preprocess.channels, bundle.manifest.preprocess.width) == ("gray", 4)


@pytest.mark.parametrize("batch", [3, 6])
def test_a_fixed_batch_is_taken_out_of_shapes_and_weights(imported, batch):
    """As a transformer has it: beside the heads in one axis, behind the tokens in another, and in a class token."""
    text = f"""(float[{batch},3,16,16] x) => (float[{batch},3] s) {{
        a = Reshape(x, heads) b = Transpose<perm=[1,0]>(a) c = Reshape(b, tokens) d = Transpose<perm=[1,2,0]>(c)
        e = Concat<axis=2>(d, token) row = ReduceMean<axes=[2], keepdims=0>(e) s = Gemm(row, head) }}"""
    weights = {"heads": np.array([3 * batch, 256]), "tokens": np.array([256, batch, 3])}
    assert_as_its_twin(imported(text, weights=weights | {"token": np.zeros((batch, 3, 1), np.float32)}, **PLAIN))


@pytest.mark.parametrize("form", ["float16", "QDQ", "QOperator"])
def test_precisions(imported, twin, tmp_path, form):
    model = halved(twin) if form == "float16" else quantised(twin, form, tmp_path)
    assert_as_its_twin(imported(model, **PLAIN), 0.05)


@pytest.mark.parametrize("kind", ["float16", "uint8", "fixed batch"])
def test_a_split_model_takes_pictures_too(tmp_path, kind):
    path = save_colour_model(tmp_path / "m.onnx", 4 if kind == "fixed batch" else 1, nhwc_bytes=kind == "uint8")
    onnx.save(halved(onnx.load(path)) if kind == "float16" else onnx.load(path), path)
    model = PlainModel(path, PictureOptions(size=16 if kind == "fixed batch" else None), [], None)
    engine = Engine(model.write(model.choose(2, [], False), tmp_path / "bundle"), Processor(["cpu"]))
    scores = engine.infer(engine.prepare(PICTURES[1]), [1])[0]["y"]
    assert scores.ravel() == pytest.approx(EXPECTED[1] * (255 if kind == "uint8" else 1), rel=0.01)


# Outputs


@pytest.mark.parametrize(
    ("given", "end"),
    [
        ("float[1,3] y", "y = Softmax(s)"),
        ("float[1,3] y", "y = LogSoftmax(s)"),
        ("float[1,3] y", "y = Sigmoid(s)"),
        ("float[3] y", "y = Squeeze(s)"),
        ("float[1,3] y", "e = Exp(s) t = ReduceSum(e) y = Div(e, t)"),
        ("uint8[1,3] y", "e = Softmax(s) y = QuantizeLinear(e, step)"),
        ("int8[1,3] y", "y = QuantizeLinear(s, tenth, lowest)"),
        ("uint8[1,3] y", "e = Softmax(s) t = Div(e, step) r = Round(t) y = Cast<to=2>(r)"),
        ("float[1,3] s, float[1,3] y, int64[1,1] best", "y = Softmax(s) best = ArgMax<axis=1>(s)"),
        ("float[1,6] features, float[1,3] y", "features = Concat<axis=1>(s, s) y = Identity(s)"),
        ("float[1,3] aux_logits, float[1,3] logits", "aux_logits = Neg(s) logits = Identity(s)"),
    ],
)
def test_outputs(imported, given, end):
    weights = {"step": np.array(1 / 255, np.float32), "tenth": np.array(0.1, np.float32), "lowest": np.int8(-128)}
    text = f"(float[1,3,16,16] f) => ({given}) {{ {LOGITS} {end} }}"
    assert_as_its_twin(imported(text, weights={name: np.asarray(one) for name, one in weights.items()}, **PLAIN), 0.03)


@pytest.mark.parametrize("end", ["Sigmoid", "Identity"])
def test_one_score_is_for_the_second_of_two_classes(imported, end):
    text = f"(float[1,3,16,16] f) => (float[1,1] y) {{ {LOGITS} z = MatMul(s, w) y = {end}(z) }}"
    blue, green, _ = verdicts(imported(text, COLOURS[:2], weights={"w": np.float32([[-1], [1], [0]])}, **PLAIN))
    assert (blue.label, green.label) == (0, 1)
    assert green.confidence == pytest.approx(1 / (1 + np.exp(EXPECTED[1][0] - EXPECTED[1][1])), abs=1e-3)


def test_an_old_custom_vision_model_brings_its_names_its_channel_order_and_its_range(imported):
    nodes = [
        helper.make_node("ImageScaler", ["data"], ["f"], scale=1 / 255, bias=[0.0] * 3),
        helper.make_node("GlobalAveragePool", ["f"], ["p"]),
        helper.make_node("Flatten", ["p"], ["row"]),
        helper.make_node("MatMul", ["row", "head"], ["s"]),
        helper.make_node("Softmax", ["s"], ["y"]),
        helper.make_node("ArgMax", ["y"], ["best"], axis=1),
        helper.make_node("ArrayFeatureExtractor", ["names", "best"], ["classLabel"], domain="ai.onnx.ml"),
        helper.make_node("ZipMap", ["y"], ["loss"], classlabels_strings=COLOURS, domain="ai.onnx.ml"),
    ]
    table = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    outputs = [
        helper.make_tensor_value_info("classLabel", TensorProto.STRING, [1, 1]),
        helper.make_value_info("loss", helper.make_sequence_type_proto(table)),
    ]
    weights = [
        numpy_helper.from_array(20 * np.eye(3, dtype=np.float32), "head"),
        helper.make_tensor("names", TensorProto.STRING, [3], [name.encode() for name in COLOURS]),
    ]
    taken = helper.make_tensor_value_info("data", TensorProto.FLOAT, [None, 3, 16, 16])
    opsets = [helper.make_opsetid("", 7), helper.make_opsetid("ai.onnx.ml", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "g", [taken], outputs, weights), opset_imports=opsets, ir_version=4
    )
    helper.set_model_props(model, {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"})
    bundle = imported(model, None)
    assert (bundle.manifest.labels, bundle.manifest.preprocess.channels) == (COLOURS, "bgr")
    assert_as_its_twin(bundle)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[1,3,8,8] f) => (float[1,3,8,8] y) { y = Relu(f) }", "is no classifier: it gives y of float32"),
        ("(float[1,8] f) => (float[1,8] y) { y = Relu(f) }", "which is not one grey or colour picture"),
        (f"(float[1,3,8,8] f) => (int64[1,1] y) {{ {LOGITS} y = ArgMax<axis=1>(s) }}", "without its last ArgMax"),
        (f"(float[1,3,8,8] f) => (float[1,1] y) {{ {LOGITS} y = ReduceMax(s) }}", "gives only its best answers"),
        (f"(float[1,3,h,w] f) => (float[1,3] s) {{ {LOGITS} }}", "Give --size"),
        (
            f"(float[1,3,8,8] f) => (float[1,3] s, float[1,3] t) {{ {LOGITS} t = Neg(s) }}",
            "Give --scores, one of: s, t",
        ),
        (
            f"(float[2,3,8,8] x) => (float[2,3] s) {{ m = ReduceMean<axes=[0]>(x) f = Sub(x, m) {LOGITS} }}",
            "only on 2 pictures at a time. Export it with a batch of 1",
        ),
    ],
)
def test_a_refusal_names_its_cause_and_a_way_forward_that_works(imported, tmp_path, text, message):
    with pytest.raises(InputError, match=message) as caught:
        imported(text, **PLAIN)
    assert not (tmp_path / "bundle").exists()
    if "model split" in str(caught.value):
        assert PlainModel(tmp_path / "m.onnx", PictureOptions(), [], None).write([], tmp_path / "bundle")
    elif "Give --" in message:
        assert verdicts(imported(text, scores="s", size=8, **PLAIN))[2].label == 2


# What the files say

ULTRALYTICS = {"author": "Ultralytics", "task": "classify", "imgsz": "[16, 16]", "names": str(dict(enumerate(COLOURS)))}
CONVNEXT = {
    "crop_pct": 0.8,
    "size": {"shortest_edge": 16},
    "image_mean": [0.4] * 3,
    "image_std": [0.2] * 3,
    "resample": 3,
}
TIMM = {"input_size": [3, 16, 16], "mean": [0.4], "std": [0.2], "crop_pct": 0.8, "interpolation": "bicubic"}
CROPPED = {"resize": "crop", "crop_fraction": 0.8, "interpolation": "bicubic", "mean": 0.4, "std": 0.2}


@pytest.mark.parametrize(
    ("own", "beside", "fields"),
    [
        (ULTRALYTICS, {}, {"resize": "crop", "mean": 0, "std": 1}),
        (
            {"image.bitmappixelformat": "RGB8", "Image.NominalPixelRange": "Normalized_1_1"},
            {"labels.txt": "\n".join(COLOURS)},
            {"channels": "rgb", "mean": 0.5, "std": 0.5},
        ),
        (
            {
                "model_info labels": " ".join(COLOURS),
                "model_info mean_values": "51 51 51",
                "model_info scale_values": "102",
            },
            {},
            {"mean": 0.2, "std": 0.4},
        ),
        (
            {"classes": json.dumps(COLOURS), "mean": "[0.1, 0.2, 0.3]", "std": "0.5", "color_format": "BGR"},
            {},
            {"channels": "bgr", "mean": (0.1, 0.2, 0.3)},
        ),
        ({}, {"config.json": {"id2label": dict(enumerate(COLOURS))}, "preprocessor_config.json": CONVNEXT}, CROPPED),
        ({}, {"config.json": {"label_names": COLOURS, "pretrained_cfg": TIMM}}, CROPPED),
        (
            {"labels": ",".join(COLOURS)},
            {
                "preprocessor_config.json": {
                    "size": 32,
                    "crop_size": 16,
                    "do_center_crop": True,
                    "do_flip_channel_order": True,
                }
            },
            {"channels": "bgr", "crop_fraction": 0.5, "mean": 0, "std": 1},
        ),
    ],
)
def test_what_the_files_say_is_believed(imported, twin, tmp_path, own, beside, fields):
    helper.set_model_props(twin, own)
    for name, content in beside.items():
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    manifest = imported(twin, None).manifest
    assert (manifest.labels, manifest.about["warnings"]) == (COLOURS, [])
    assert set(manifest.about["taken"]) == {*beside, *["the model's metadata"] * bool(own)}
    for key, wanted in fields.items():
        got = getattr(manifest.preprocess, key)
        assert got == wanted if isinstance(wanted, str) else np.allclose(got, wanted), key


def test_options_win_and_what_is_not_understood_is_told(imported, twin, tmp_path):
    helper.set_model_props(twin, ULTRALYTICS)
    (tmp_path / "preprocessor_config.json").write_text('{"size": {"shortest_edge": -4}}')
    manifest = imported(twin, ("a", "b", "c"), mean=[0.5], std=[0.25], resize="stretch").manifest
    assert (manifest.labels, manifest.preprocess.std, manifest.preprocess.resize) == (
        ("a", "b", "c"),
        (0.25,),
        "stretch",
    )
    assert manifest.about["taken"] == {}
    assert "preprocessor_config.json says of pictures is not understood" in manifest.about["warnings"][0]


@pytest.mark.parametrize("size", [(640, 427), (333, 500), (100, 37), (480, 480)])
def test_pictures_are_resized_to_the_pixel_as_torchvision_does(tmp_path, size):
    transforms = pytest.importorskip("torchvision.transforms")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)).save(file := tmp_path / "a.jpg")
    wanted = np.asarray(transforms.CenterCrop(56)(transforms.Resize(67)(Image.open(file))), int)
    preprocess = Preprocess(height=56, width=56, resize="crop", crop_fraction=56 / 67, exactly_as="torchvision")
    assert np.abs(preprocess.pixels(file) - wanted).max() <= 1
    assert np.array_equal(
        preprocess.pixels(preprocess.as_copy(preprocess.fitted(file)[0], "resized")), preprocess.pixels(file)
    )
