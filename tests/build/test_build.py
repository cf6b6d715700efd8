"""`model build` on tiny networks and ResNet-18."""

import argparse
import json
import math
import tracemalloc
from collections import defaultdict

import numpy as np
import pytest

pytest.importorskip("torch")
import onnx
import torch
import torchvision
from cameras import save_video
from PIL import Image
from programs import results_in, summary_in
from safetensors.torch import save_file
from tiny_models import COLOURS, colour_picture, halved, quantised, save_colour_model, save_colours

import edgenet
from edgenet.build.backbones.catalogue import load_backbone
from edgenet.build.backbones.chain import step_of
from edgenet.build.backbones.survey import survey
from edgenet.build.backbones.timing import Stopwatch
from edgenet.build.data.listing import list_pictures
from edgenet.build.data.pictures import load_data
from edgenet.build.exits import features, frozen, training
from edgenet.build.exits.frozen import FEW_PICTURES
from edgenet.build.exits.taps import Tap, candidates
from edgenet.build.pipeline import build_bundle
from edgenet.build.progress import Notes
from edgenet.build.recipe import load_recipe
from edgenet.bundle.manifest import open_bundle
from edgenet.bundle.pictures import Preprocess
from edgenet.errors import InputError
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.stages import Engine
from edgenet.ops.check.bundle import build_facts

TINY = {
    "backbone": "torchvision/mobilenet_v2",
    "weights": "none",
    "size": 16,
    "backbone_options": {
        "width_mult": 0.25,
        "inverted_residual_setting": [[1, 32, 1, 1], [2, 32, 2, 1], [2, 64, 1, 2]],
    },
}


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    save_colours(folder / "train", 100)
    save_colours(folder / "test", 20, seed=1)
    return folder


@pytest.fixture
def build(tmp_path, colours, monkeypatch):
    """These networks take microseconds, so their multiply-adds stand in for the times that a build measures."""

    def counted(stopwatch, models):
        known, counts = dict(stopwatch.example), []
        for model in models:
            flow, costs = survey(model, {one.name: known[one.name] for one in model.graph.input})
            counts.append(float(costs.up_to(flow.outputs)))
            known.update(step_of(model)(known))
        return counts

    monkeypatch.setattr(Stopwatch, "_measure", counted)
    # Cross-validation takes five times as long, and has a test of its own.
    monkeypatch.setattr(frozen, "FEW_PICTURES", 0)

    def run(*settings, out="bundle", **options):
        options.setdefault("backbone", str(save_colour_model(tmp_path / "m.onnx")))
        recipe = load_recipe(None, {"images": str(colours), **options}, ["training.batch=32", *settings])
        return build_bundle(recipe, tmp_path / out)

    return run


def answers(bundle, pictures, threshold=1.0):
    engine = Engine(bundle, Processor(["cpu"]))
    return [engine.infer(engine.prepare(one), [threshold] * (bundle.stage_count - 1))[1] for one in pictures]


def one_of_each():
    return [colour_picture(np.random.default_rng(5), colour) for colour in COLOURS]


def test_a_build_that_fails_leaves_the_callers_arithmetic_as_it_was(build, tmp_path):
    with pytest.raises(InputError):
        build(images=str(tmp_path / "missing"))
    assert math.ulp(0.0) * 2 > 0


@pytest.mark.slow
def test_one_command_gives_a_bundle_that_a_fleet_runs_through_its_bottleneck(programs, tmp_path, colours):
    save_colour_model(tmp_path / "m.onnx", batch=1)
    options = ["--exits", "r2,r4", "--int8", "--bottleneck", "--set", "bottleneck_steps=5", "--max-accuracy-loss", 10]
    options += ["--set", "training.epochs=5", "--set", "training.batch=32"]
    done = programs.run("model", "build", "--backbone", "m.onnx", "--images", colours, "--out", "b", *options, "--json")
    about = json.loads(done.stdout)
    assert "The original model is right on 100.0%" in done.stderr
    assert (about["int8"], about["test"]["pictures"], about["test"]["exit_accuracy"][-1]) == ([0, 1, 2], 60, 1)
    assert about["test"]["exit_share"][0] > 0.8
    assert about["bottleneck"]["bytes"] <= 256
    assert about["bottleneck"]["exit_accuracy"][-1] > 0.95
    assert "<svg" in (tmp_path / "b" / "frontier.svg").read_text()
    assert not (tmp_path / "b.work").exists()
    for path in (tmp_path / "b").glob("*.onnx"):
        model = onnx.load(path)
        assert model.ir_version <= 9
        assert max(entry.version for entry in model.opset_import) <= 19

    feed = ["--inputs", colours / "test", "--out", "out"]
    programs.run("model", "eval", "b", *feed)
    assert summary_in(tmp_path / "out")["accuracy"] == pytest.approx(about["test"]["accuracy"], abs=1e-4)
    programs.run("model", "eval", "b", "--threshold", 1, *feed)
    exact = {result["input"]: result["confidence"] for result in results_in(tmp_path / "out")}
    fleet = ["--set", "model=b", "--set", "policy.codec=bottleneck", "--set", "policy.threshold=1"]
    for where, is_encoded in ((["server", "--set", "nodes.cam1.stages=[0]"], True), (["single"], False)):
        programs.run("run", *where, *fleet, "--set", "policy.adapt=none", *feed)
        assert summary_in(tmp_path / "out")["accuracy"] > 0.95
        assert (
            {result["input"]: result["confidence"] for result in results_in(tmp_path / "out")} != exact
        ) == is_encoded


@pytest.mark.slow
def test_without_labels_it_learns_the_models_own_answers(build, tmp_path):
    save_colours(tmp_path / "flat", 100, flat=True)
    path = save_colour_model(tmp_path / "keras.onnx", softmax=True, nhwc_bytes=True)
    bundle = build(backbone=str(path), images=str(tmp_path / "flat"), labels="b,g,r", max_accuracy_loss=10)
    about = bundle.manifest.about
    assert (about["method"], about["measure"], bundle.manifest.labels) == ("distill", "agreement", ("b", "g", "r"))
    assert about["validation"]["exit_accuracy"][-1] == 1
    assert about["validation"]["accuracy"] >= 0.9
    assert about["validation"]["compute"] < 0.6
    # A softmax taken twice could not pass 0.58.
    assert [(one.label, one.confidence > 0.99) for one in answers(bundle, one_of_each())] == [(0, 1), (1, 1), (2, 1)]


def test_exits_are_tried_by_the_measured_times_which_a_resumed_build_keeps(tmp_path):
    model, readings = onnx.load(save_colour_model(tmp_path / "m.onnx")), []
    for _ in range(2):
        readings.append(Stopwatch({"x": np.zeros((1, 3, 16, 16), np.float32)}, tmp_path).ms([model]))
    assert readings[0] == readings[1] > [0]
    taps = [Tap(str(number), ()) for number in range(20)]
    late_start = [0.5 + number / 40 for number in range(20)]
    assert [tap.tensor for tap in candidates(taps, late_start)] == ["0", "4", "9", "14", "19"]


def test_heads_that_were_kept_from_one_method_are_not_taken_for_another(tmp_path, colours):
    options = {"backbone": str(save_colour_model(tmp_path / "m.onnx")), "images": str(colours), "exits": ["r2"]}
    frozen, distilled = (
        build_bundle(load_recipe(None, options | {"method": method}, ["training.epochs=2"]), tmp_path / "b", True)
        for method in ("frozen", "distill")
    )
    assert frozen.manifest.files["stage0.onnx"] != distilled.manifest.files["stage0.onnx"]


def test_stages_that_buy_nothing_are_dropped(build):
    about = build("training.epochs=6", head="new").manifest.about
    assert about["test"]["exit_accuracy"][-1] > 0.95
    assert about["places"][-1] in ("r1", "r2", "r3")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": "green,red,blue"}, "near chance. With its labels in another order it would score about 100%"),
        ({"mean": [0.5], "std": [-0.2]}, "near chance"),
        ({"labels": "blue,green"}, "has 2 names, .* but the backbone has 3 outputs"),
        ({"labels": "blue,green,rede"}, "The class folder red is no label. Did you mean rede"),
        ({"mean": [123.7, 116.3, 103.5], "std": [58]}, "add --pixel-max 255"),
        ({"mean": [0.5]}, "Give --mean and --std together"),
        ({**TINY, "backbone_options": {"num_classes": 1}, "method": "distill"}, "has one output"),
        ({"size": 32}, "takes only 16 x 16"),
        ({"method": "joint"}, "needs a torchvision or timm backbone"),
        ({"exits": ["r9"]}, "r9 is not a feature map"),
        ({"backbone": "timm/resnet_18"}, "Did you mean timm/resnet18"),
        ({**TINY, "exits": ["feature.1"]}, "no module feature.1. Did you mean features.1"),
    ],
)
def test_a_build_that_would_be_wrong_is_refused(build, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        build(**options)
    assert not (tmp_path / "bundle").exists()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["float16", "QDQ", "signed QDQ", "QOperator"])
def test_a_narrow_model_gets_exits_along_the_network_as_its_float_twin_does(build, tmp_path, form):
    twin = onnx.load(save_colour_model(tmp_path / "twin.onnx"))
    model = halved(twin) if form == "float16" else quantised(twin, form.split()[-1], tmp_path, "signed" in form)
    onnx.save(model, path := tmp_path / "narrow.onnx")
    bundle = build(
        "training.epochs=4", backbone=str(path), mean=[0], std=[1], int8=form == "QDQ", max_accuracy_loss=0.5
    )
    about = bundle.manifest.about
    assert 0.01 < about["compute"][0] < 0.6
    assert min(about["test"]["exit_accuracy"]) > 0.9
    assert about["int8"] == ([] if form == "float16" else list(range(bundle.stage_count)))


def test_folders_named_by_id_get_the_names(build, tmp_path):
    (tmp_path / "index.json").write_text(json.dumps({at: [f"n{9 - at}", name] for at, name in enumerate(COLOURS)}))
    folder = save_colours(tmp_path / "ids", 8)
    for at, colour in enumerate(COLOURS):
        (folder / colour).rename(folder / f"n{9 - at}")
    manifest = build(images=str(tmp_path / "ids"), labels=str(tmp_path / "index.json"), exits=["r1"]).manifest
    assert (manifest.labels, manifest.label_ids, manifest.about["original_accuracy"]) == (
        COLOURS,
        ("n9", "n8", "n7"),
        1,
    )


def test_a_few_hundred_pictures_vouch_for_an_early_exit_by_cross_validation(build, tmp_path, monkeypatch):
    options = {"images": str(save_colours(tmp_path / "few", 80)), "exits": ["r1"]}
    assert build("training.epochs=6", **options).manifest.thresholds == (1,)
    monkeypatch.setattr(frozen, "FEW_PICTURES", FEW_PICTURES)
    crossed = build("training.epochs=6", **options).manifest
    assert (crossed.about["validation"]["pictures"], crossed.about["validation"]["cross_validated"]) == (48, 192)
    assert crossed.about["validation"]["exit_share"][0] > 0.5
    facts = build_facts(crossed)
    assert "on 48 validation pictures" in facts["Measured"]
    assert "192 training pictures" in facts["Validated"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"exits": ["r2"]}, {"exits": ["r2"], "int8": True}, {**TINY, "method": "joint"}])
def test_a_picture_unlike_the_training_set_gets_no_label(build, tmp_path, colours, options):
    bundle = build("training.epochs=4", "max_accuracy_loss=0.5", "max_exits=1", ood_check=True, **options)
    assert (bundle.manifest.format, bundle.manifest.about["test"]["refused"] <= 0.15) == (2, True)
    strangers = [Image.new("RGB", (16, 16), colour) for colour in ("white", "yellow")]
    (tmp_path / "one.toml").write_text(
        'model = "bundle"\n[policy]\nthreshold = 0\ndeadline_ms = 0\n[nodes.a]\nrole = "source"'
    )
    refused = {("unknown", "unfamiliar", None, bundle.stage_count - 1)}
    for precision in ("int8", "fp32") if options.get("int8") else ("auto",):
        with edgenet.Agent(tmp_path / "one.toml", settings={"nodes.a.precision": precision}) as agent:
            results = list(map(agent.infer, strangers))
            own = [agent.infer(path) for path in (colours / "test" / "red").iterdir()]
        assert {(one.status, one.reason, one.label, one.exit) for one in results} == refused
        assert sum(one.status == "ok" and one.exit == 0 for one in own) > 12


class Callback:
    def __reduce__(self):
        return print, ("the pickle's code ran",)


@pytest.mark.parametrize("script", ["timm", "old timm", "Lightning"])
def test_a_training_scripts_checkpoint_gives_its_weights_and_runs_no_code(tmp_path, capsys, monkeypatch, script):
    monkeypatch.setattr(argparse, "AttributeDict", type("AttributeDict", (dict,), {"__module__": "argparse"}), False)
    state = torchvision.models.mobilenet_v2(num_classes=3, **TINY["backbone_options"]).state_dict()
    saved = {"state_dict": {name: 0 * one for name, one in state.items()}, "state_dict_ema": state}
    saved["args"] = argparse.Namespace(lr=0.1)
    if script == "Lightning":
        saved = {
            "state_dict": {"loss.weight": torch.ones(3)} | {f"model.{name}": one for name, one in state.items()},
            "hyper_parameters": argparse.AttributeDict(
                root=tmp_path, lr=np.float64(0.1), seen=defaultdict(list, a=[1])
            ),
            "callbacks": {"best": Callback(), "mean": np.ones(3)},
        }
    torch.save(saved, path := tmp_path / "last.ckpt", _use_new_zipfile_serialization=script != "old timm")
    loaded = load_backbone(load_recipe(None, TINY | {"images": "x", "weights": str(path)})).network.state_dict()
    assert all(torch.equal(loaded[name], one) for name, one in state.items())
    assert "ran" not in capsys.readouterr().out


@pytest.mark.slow
def test_a_users_own_resnet_keeps_its_head(build, tmp_path, colours):
    torch.manual_seed(0)
    network, chance = torchvision.models.resnet18(num_classes=3), np.random.default_rng(2)
    preprocess = Preprocess(height=32, width=32, mean=(0.4,), std=(0.2,))
    images = torch.from_numpy(np.concatenate([preprocess.tensor(colour_picture(chance, one)) for one in COLOURS * 8]))
    optimiser = torch.optim.Adam(network.requires_grad_(False).fc.requires_grad_().parameters(), 0.01)
    for _ in range(30):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(images), torch.arange(24) % 3).backward()
        optimiser.step()
    torch.save(
        {"state_dict": {f"module.{key}": value for key, value in network.state_dict().items()}}, tmp_path / "w.pt"
    )
    own = {"backbone": "resnet18", "size": 32, "mean": [0.4], "std": [0.2], "resize": "stretch", "exits": ["layer1"]}
    bundle = build("training.epochs=3", weights=str(tmp_path / "w.pt"), **own)
    assert bundle.manifest.about["original_accuracy"] > 0.6
    logits = network.eval()(torch.from_numpy(np.concatenate([preprocess.tensor(one) for one in one_of_each()])))
    expected = (logits / bundle.manifest.stages[-1].temperature).softmax(1).max(1).values.tolist()
    assert [one.confidence for one in answers(bundle, one_of_each())] == pytest.approx(expected, abs=1e-3)

    save_file(network.state_dict(), tmp_path / "w.safetensors")
    with pytest.raises(InputError, match=r"does not fit resnet34: layer1\.2\.conv1\.weight is missing"):
        build(**own | {"backbone": "resnet34"}, weights=str(tmp_path / "w.safetensors"))
    torch.save(network, tmp_path / "whole.pt")
    with pytest.raises(InputError, match="A pickled model could run code"):
        build(**own, weights=str(tmp_path / "whole.pt"))


def test_own_weights_with_a_wrapped_head_load_and_those_with_none_have_none_to_keep(build, tmp_path):
    network = torchvision.models.resnet18()
    network.fc = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(512, 3))
    save_file(network.state_dict(), tmp_path / "w.safetensors")
    own = {"backbone": "resnet18", "weights": str(tmp_path / "w.safetensors"), "size": 32}
    images = torch.rand(2, 3, 32, 32)
    assert torch.equal(load_backbone(load_recipe(None, own | {"images": "x"})).scores(images), network.eval()(images))
    network.fc = torch.nn.Identity()
    save_file(network.state_dict(), tmp_path / "w.safetensors")
    with pytest.raises(InputError, match=r"none to keep\. Use --head new"):
        build(**own)


@pytest.mark.slow
def test_a_transformer_with_two_heads_trains_jointly_and_gets_a_bottleneck(build):
    options = {"depth": 2, "embed_dim": 24, "patch_size": 2}
    deit = {
        "backbone": "timm/deit_tiny_distilled_patch16_224",
        "weights": "none",
        "size": 16,
        "backbone_options": options,
    }
    settings = ["training.epochs=3", "bottleneck_steps=2", "bottleneck_bytes=64"]
    about = build(*settings, **deit, method="joint", exits=["blocks.0"], bottleneck=True).manifest.about
    assert about["bottleneck"]["bytes"] == 66, "a byte for each token is the least"
    assert min(about["test"]["exit_accuracy"]) > 0.8


def stop_after(monkeypatch, module, name, calls):
    real, made = getattr(module, name), []

    def counted(*arguments):
        made.append(real(*arguments))
        if len(made) == calls:
            raise KeyboardInterrupt
        return made[-1]

    monkeypatch.setattr(module, name, counted)
    return made


@pytest.mark.slow
def test_joint_training_goes_on_after_a_stop_and_ends_as_an_unbroken_one(build, monkeypatch):
    joint = {**TINY, "method": "joint", "exits": ["features.2"]}
    settings = ["training.epochs=6", "training.flip=true", "training.exit_weights=[0.5, 1]"]
    unbroken = build(*settings, **joint, out="unbroken")
    assert min(unbroken.manifest.about["test"]["exit_accuracy"]) > 0.9
    monkeypatch.setattr(training, "SAVE_GAP_S", 0)
    saves = stop_after(monkeypatch, training, "_save", 2)
    with pytest.raises(KeyboardInterrupt):
        build(*settings, **joint)
    assert build(*settings, **joint).model_id == unbroken.model_id
    assert len(saves) == 6


@pytest.mark.slow
def test_joint_training_places_exits_by_itself(build):
    about = build("training.epochs=6", **TINY, method="joint").manifest.about
    assert about["test"]["accuracy"] > 0.9
    assert all(place.startswith("features.") for place in about["places"])


@pytest.mark.slow
def test_cached_features_outlast_a_stop_and_the_gpu_path_gives_the_same(build, monkeypatch, tmp_path):
    path = str(save_colour_model(tmp_path / "once.onnx"))
    unbroken = build(backbone=path, exits=["r2"], out="unbroken")
    with monkeypatch.context() as patch:
        stop_after(patch, training, "_save", 1)
        with pytest.raises(KeyboardInterrupt):
            build(backbone=path, exits=["r2"])
    with monkeypatch.context() as patch:
        patch.delattr(features, "_compute")
        assert (
            build(backbone=path, exits=["r2"]).model_id
            == unbroken.model_id
            == open_bundle(tmp_path / "bundle").model_id
        )
    monkeypatch.setattr(features, "_compute", lambda *given: features.on_torch(*given, torch.device("cpu")))
    on_torch, on_runtime = (answers(one, one_of_each(), 0) for one in (build(backbone=path, exits=["r2"]), unbroken))
    assert [one.confidence for one in on_torch] == pytest.approx([one.confidence for one in on_runtime], abs=0.02)


def read(folder, work, side=8):
    notes = Notes()
    listing = list_pictures(load_recipe(None, {"backbone": "x", "images": str(folder)}), notes)
    work.mkdir(exist_ok=True)
    data = load_data(listing, Preprocess(height=side, width=side), range(len(listing.classes)), 0, work, notes)
    return listing, data, notes.warnings


def test_a_folder_as_people_keep_one(tmp_path):
    folder = save_colours(tmp_path / "Photos" / "2026", 4)
    grey = np.full((8, 8), 128, np.uint8)
    Image.fromarray(grey).save(folder / "red" / "grey.JPG")
    Image.fromarray(grey.astype(np.uint16) * 257).save(folder / "red" / "deep.PNG")
    Image.fromarray(grey).convert("CMYK").save(folder / "red" / "print.jpeg")
    Image.new("RGBA", (8, 8), (0, 0, 0, 127)).save(folder / "red" / "glass.png")
    sideways, exif = np.tile(np.uint8([0] * 4 + [255] * 4), (8, 1)), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(sideways).save(folder / "red" / "turned.png", exif=exif)
    for stray in ("red/Thumbs.db", "red/._red0.png", "notes.txt", "blue/broken.jpg"):
        (folder / stray).write_text("not a picture")
    Image.fromarray(grey).save(folder / "loose.png")
    listing, data, warnings = read(tmp_path / "Photos", tmp_path / "work")
    assert listing.classes == list(COLOURS)
    pixels = {listing.name(row).split("/")[-1]: data.pixels.read([row])[0] for row in (*data.train, *data.validation)}
    assert len(pixels) == 17
    for name in ("grey.JPG", "deep.PNG", "print.jpeg", "glass.png"):
        assert np.abs(pixels[name] - 128.0).max() <= 2, name
    assert (pixels["turned.png"][..., 0] == sideways.T).all()
    assert "2026/blue/broken.jpg" in warnings[0]
    assert "2026/loose.png" in warnings[1]


@pytest.mark.parametrize(
    ("folders", "classes", "sizes"),
    [
        ("Train/a Train/b Valid/A TEST/b", ["a", "b"], (20, 10, 10)),
        ("training_set/a training_set/b test_set/a eval/b", ["a", "b"], (20, 10, 10)),
        ("car ship train/steam train/diesel", ["car", "ship", "train"], (32, 8, 0)),
        ("car train", ["car", "train"], (16, 4, 0)),
        ("train/a train/b extra", ["a", "b"], (16, 4, 0)),
        ("train test", [], (8, 2, 10)),
    ],
)
def test_training_validation_and_test_folders_are_told_from_classes(tmp_path, folders, classes, sizes):
    for name in folders.split():
        (tmp_path / "in" / name).mkdir(parents=True)
        for number in range(10):
            Image.new("RGB", (2, 2)).save(tmp_path / "in" / name / f"{number}.png")
    listing, data, _ = read(tmp_path / "in", tmp_path / "work")
    assert (listing.classes, (len(data.train), len(data.validation), len(data.test))) == (classes, sizes)


def test_pictures_are_not_kept_in_memory(colours, tmp_path):
    tracemalloc.start()
    try:
        _, data, _ = read(colours, tmp_path / "work", side=224)
        assert tracemalloc.get_traced_memory()[1] < data.pixels.path.stat().st_size / 20
    finally:
        tracemalloc.stop()


def test_a_torchvision_data_set_by_name(tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for part, count in (("train", 30), ("t10k", 10)):
        (raw / f"{part}-images-idx3-ubyte").write_bytes(
            np.array([2051, count, 28, 28], ">i4").tobytes() + bytes(784 * count)
        )
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(
            np.array([2049, count], ">i4").tobytes() + bytes(range(10)) * (count // 10)
        )
    recipe = load_recipe(None, {"backbone": "x", "images": "torchvision:mnist", "data_dir": str(tmp_path)})
    listing = list_pictures(recipe, Notes())
    assert (len(listing.classes), listing.parts.count(0), len(listing.parts), listing.read(37)[1]) == (10, 30, 40, 7)


def test_a_videos_last_frames_are_held_out_because_a_random_frame_has_near_copies(tmp_path):
    recipe = load_recipe(None, {"backbone": "m.onnx", "images": str(save_video(tmp_path / "a.mp4", ["red"] * 50))})
    data = load_data(list_pictures(recipe, Notes()), Preprocess(height=8, width=8), [], 0, tmp_path, Notes())
    assert (data.validation.tolist(), sorted(data.train)) == (list(range(40, 50)), list(range(40)))
