"""int8 builds: rounding, ranges, 8-bit tokens, falling back to float32, and the bottlenecks' models."""

import itertools

import numpy as np
import pytest

pytest.importorskip("torch")
import onnx
import torch
from onnx import numpy_helper
from tiny_models import COLOURS, colour_picture, save_colour_model, save_colours, save_model

import edgenet
from edgenet.agent.control.store import Store
from edgenet.build.backbones.chain import step_of
from edgenet.build.backbones.survey import with_outputs
from edgenet.build.compression.autoencoder import Autoencoder, Moments, PatchGrid
from edgenet.build.compression.codec_models import decoder_of, encoder_of
from edgenet.build.compression.equalisation import equalise
from edgenet.build.compression.ranges import measure_ranges
from edgenet.build.compression.rounding import round_weights
from edgenet.build.pipeline import build_bundle
from edgenet.build.recipe import load_recipe
from edgenet.bundle.manifest import Scale
from edgenet.fabric.wire.tensors import Malformed
from edgenet.model.engine.quantise import WEIGHT_LEVELS, quantise
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.stages import Engine


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    save_colours(folder / "pictures" / "train", 60)
    save_colours(folder / "pictures" / "test", 20, seed=1)

    def run(backbone, *settings, **options):
        options |= {"backbone": str(backbone), "images": str(folder / "pictures"), "int8": True}
        recipe = load_recipe(None, options, ["training.batch=16", "training.epochs=5", *settings])
        return build_bundle(recipe, tmp_path_factory.mktemp("bundle") / "b")

    return run


def smooth(count, channels=8, side=12):
    """Examples whose neighbouring values are alike, as a picture's are."""
    noise = np.random.default_rng(0).normal(size=(count, 1, channels, side, side))
    return [{"x": one.astype(np.float32)} for one in noise.cumsum(2).cumsum(3).cumsum(4) / side]


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("per_channel", [True, False])
def test_rounding_makes_up_for_its_errors_and_the_quantiser_keeps_it(tmp_path, groups, per_channel):
    exact = np.random.default_rng(1).normal(size=(16, 8 // groups, 3, 3)).astype(np.float32)
    text = f"(float[1,8,12,12] x) => (float[1,16,10,10] y) {{ y = Conv<group={groups}>(x, w, b) }}"

    def model(weight):
        return onnx.load(save_model(tmp_path / "m.onnx", text, {"w": weight, "b": np.zeros(16, np.float32)}))

    *examples, unseen = smooth(40)
    step = np.abs(exact).max(axis=(1, 2, 3) if per_channel else None, keepdims=True) / WEIGHT_LEVELS
    rounded, nearest = round_weights(model(exact), examples, per_channel), model(np.rint(exact / step) * step)
    ours, plain = (step_of(one)(unseen)["y"] - step_of(model(exact))(unseen)["y"] for one in (rounded, nearest))
    assert ours.std() < plain.std() / 2
    stored = {
        one.name: numpy_helper.to_array(one) for one in quantise(rounded, unseen, {}, per_channel, []).graph.initializer
    }
    assert stored["w_quantized"] * step == pytest.approx(numpy_helper.to_array(rounded.graph.initializer[0]), abs=1e-4)


def test_a_range_leaves_out_what_a_relu_throws_away(tmp_path):
    text = "(float[1,2,1,1] x) => (float[1,2,1,1] y) { a = Mul(x, w) b = Neg(x) s = Add(a, b) y = Relu(s) }"
    model = onnx.load(save_model(tmp_path / "m.onnx", text, {"w": np.float32([[[3]], [[-100]]])}))
    ranges = measure_ranges(model, [{"x": np.ones((1, 2, 1, 1), np.float32)}])
    assert {name: (one.low, one.high) for name, one in ranges.items()} == {
        "x": (0, 1),
        "a": (0, 3),
        "b": (-1, 0),
        "y": (0, 2),
    }
    assert measure_ranges(model, [{"x": np.ones((1, 2, 1, 1), np.float32)}], tapped=["s"])["s"].low == -101


def test_equalising_changes_no_answer(tmp_path):
    model, examples = onnx.load(save_colour_model(tmp_path / "m.onnx")), smooth(9, 3, 16)
    equalised = equalise(model, examples[1:])
    before, after = (step_of(with_outputs(one, ["r3", "y"]))(examples[0]) for one in (model, equalised))
    assert after["y"] == pytest.approx(before["y"], rel=1e-4)
    assert after["r3"].max(axis=(2, 3)).min() > 2 * before["r3"].max(axis=(2, 3)).min()


@pytest.mark.slow
def test_tokens_are_uint8_with_their_scales_in_the_manifest(build, tmp_path):
    bundle = build(save_colour_model(tmp_path / "m.onnx"), exits=["r1", "c3"], max_accuracy_loss=10)
    manifest, engine = bundle.manifest, Engine(bundle, Processor(["cpu"]))
    assert (manifest.format, manifest.about["int8"]) == (2, [0, 1, 2])
    assert min(*manifest.about["test"]["exit_accuracy"], manifest.about["float_accuracy"]) > 0.9
    tensors = picture = engine.prepare(colour_picture(np.random.default_rng(7), "red"))
    for index, stage in enumerate(manifest.stages[:-1]):
        tensors, _ = engine.run(index, tensors)
        ((name, levels),) = tensors.items()
        scale = stage.scales[name]
        assert (levels.dtype, levels.shape, scale.channels_last) == (np.uint8, (1, 16, 16, 16), True)
        # The model passes the picture's positive part along in its first channels, each times a factor of its own.
        red, wanted = (levels[0, :, :, 0] - float(scale.zero_point)) * scale.scale, picture["image"][0, 0].clip(0)
        assert np.corrcoef(red.ravel(), wanted.ravel())[0, 1] > 0.99
        assert red.min() == 0
        packed = engine.pack(index + 1, tensors, "uint8")
        assert len(packed[0].data) < 0.9 * levels.nbytes
        assert np.array_equal(engine.unpack(index + 1, packed)[name], levels)


@pytest.mark.slow
def test_one_bundle_serves_cpus_and_gpus_and_each_node_fetches_its_own_kind(build, fleet, tmp_path):
    bundle = build(
        save_colour_model(tmp_path / "m.onnx"),
        "bottleneck_steps=2",
        exits=["r1", "c3"],
        bottleneck=True,
        max_accuracy_loss=10,
    )
    assert [one["accuracy"] > 0.85 for one in bundle.manifest.about["paths"].values()] == [True] * 5
    for name in bundle.manifest.files_of_kind(is_float=True):
        assert not any(
            "Quant" in node.op_type or "QLinear" in node.op_type for node in onnx.load(bundle.folder / name).graph.node
        )
    engines = [Engine(bundle, Processor(["cpu"], precision)) for precision in ("auto", "fp32")]
    picture = colour_picture(np.random.default_rng(7), "green")
    for path, codec in itertools.product(itertools.product(engines, repeat=3), ("raw", "bottleneck")):
        tensors, _ = path[0].run(0, path[0].prepare(picture))
        for stage in (1, 2):
            tensors, verdict = path[stage].run(
                stage, path[stage].unpack(stage, path[stage - 1].pack(stage, tensors, codec))
            )
        assert COLOURS[verdict.label] == "green"
    nodes = 'cam1 = {role = "source", stages = [0]}\ngpu = {precision = "fp32"}\nlate = {precision = "fp32"}'
    fleet.write(f'policy = {{threshold = 1, adapt = "none", deadline_ms = 0}}\n[nodes]\n{nodes}')

    def kinds(node):
        assert fleet.state(node, lambda state: state["model"] == bundle.model_id)
        return {path.stem[:-1] for path in Store(fleet.name, node).folder.glob("bundles/*/*[02].onnx")}

    with edgenet.Agent(fleet.file) as agent:
        with edgenet.Agent(fleet.file, "gpu"):
            fleet.programs.run("model", "push", fleet.file, bundle.folder)
            assert (kinds("cam1"), kinds("gpu")) == ({"stage"}, {"float"})
            result = agent.infer(picture)
            assert (result.label, result.path) == ("green", ("cam1", "gpu", "gpu"))
        with edgenet.Agent(fleet.file, "late"):  # No peer has its kind.
            assert kinds("late") == {"stage"}


@pytest.mark.slow
def test_the_layers_that_int8_harms_stay_in_float32(build, tmp_path):
    model = onnx.load(save_colour_model(tmp_path / "m.onnx"))
    weights = {one.name: numpy_helper.to_array(one).copy() for one in model.graph.initializer}
    # The third layer's output rides on a constant so large that eight bits hold nothing else.
    weights["b3"] += 3000
    weights["w4"][3:] = 0
    weights["b4"][:3] -= 3000
    for one in model.graph.initializer:
        one.CopyFrom(numpy_helper.from_array(weights[one.name], one.name))
    onnx.save(model, tmp_path / "m.onnx")
    bundle = build(tmp_path / "m.onnx", exits=["r1", "r2", "r4", "r5"], max_accuracy_loss=10)
    about, stages = bundle.manifest.about, map(onnx.load, bundle.folder.glob("stage*.onnx"))
    assert {one.name for stage in stages for one in stage.graph.initializer} & {*weights} >= {"w3", "w4"}
    assert about["test"]["exit_accuracy"][-1] > 0.9
    assert bundle.manifest.stages[0].scales
    assert any("of the layers stay in float32" in text for text in about["warnings"])


@pytest.mark.slow
def test_joint_training_in_int8_gives_both_bottlenecks(build):
    narrow = {"width_mult": 0.25, "inverted_residual_setting": [[1, 32, 1, 1], [2, 32, 2, 1], [2, 64, 1, 2]]}
    options = {"weights": "none", "size": 32, "backbone_options": narrow, "method": "joint", "exits": ["features.2"]}
    bundle = build("torchvision/mobilenet_v2", "bottleneck_steps=3", **options, bottleneck=True, max_accuracy_loss=10)
    about, engine = bundle.manifest.about, Engine(bundle, Processor(["cpu"]))
    assert (about["int8"], about["places"]) == ([0, 1], ["features.2", "the backbone's head"])
    token, _ = engine.run(0, engine.prepare(colour_picture(np.random.default_rng(7), "green")))
    for codec, size in (("bottleneck", 1024), ("bottleneck_small", 256)):
        assert about[codec]["exit_accuracy"][-1] > 0.9
        (code,) = engine.pack(1, token, codec)
        assert (code.codec, len(code.data), about[codec]["bytes"]) == (codec, size, size)
        assert COLOURS[engine.run(1, engine.unpack(1, (code,)))[1].label] == "green"
    with pytest.raises(Malformed, match="wrong shape"):
        engine.unpack(1, (type(code)(name="", dtype="uint8", shape=code.shape, codec="bottleneck", data=code.data),))


@pytest.mark.slow
def test_joint_training_in_int8_takes_an_exit_on_a_map_of_one_cell(build):
    narrow = {"width_mult": 0.25, "inverted_residual_setting": [[1, 32, 1, 2], [1, 32, 1, 2], [1, 64, 1, 1]]}
    options = {"weights": "none", "size": 8, "backbone_options": narrow, "method": "joint", "exits": ["features.2"]}
    about = build("torchvision/mobilenet_v2", "training.epochs=2", **options, max_accuracy_loss=50).manifest.about
    assert (about["int8"], about["places"]) == ([0, 1], ["features.2", "the backbone's head"])


@pytest.mark.parametrize("shape", [(1, 6, 9, 13), (1, 8, 8, 6), (1, 10, 6)], ids=["uneven", "nhwc", "sequence"])
@pytest.mark.parametrize("is_quick", [True, False], ids=["quick", "packed"])
@pytest.mark.parametrize("is_uint8", [False, True], ids=["float", "uint8"])
def test_a_bottlenecks_models_compute_what_was_trained(shape, is_quick, is_uint8):
    torch.manual_seed(0)
    batch = (torch.randn(200, *shape[1:]).cumsum(-1).cumsum(-2) / 4).relu().mul(20).round().clamp(max=255) / 20
    tokens, gradients = (Moments(PatchGrid(shape, 160 if is_quick else 70)) for _ in range(2))
    tokens.add(batch)
    gradients.add(torch.randn_like(batch))
    coder = Autoencoder(tokens, gradients, is_quick)
    coder.synthesise.data += 0.05 * torch.randn_like(coder.synthesise)
    scale = Scale(scale=0.05, zero_point=0, channels_last=len(shape) == 4) if is_uint8 else None
    given, wanted = batch[:8], coder(batch[:8]).detach()
    if scale and scale.channels_last:
        given, wanted = given.movedim(1, -1), wanted.movedim(1, -1)
    given = (given * 20).round().byte() if scale else given
    code = step_of(encoder_of(coder, scale))({"tensor": given.contiguous().numpy()})
    got = step_of(decoder_of(coder, scale))(code)["tensor"] * (0.05 if scale else 1)
    assert code["code"].shape[1:] == coder.code_shape[1:]
    assert (got - wanted.numpy()).std() < (0.1 if scale else 0.005) * wanted.std()
