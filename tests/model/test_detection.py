"""Detectors: each family's outputs, boxes in the frame's own pixels, scoring, and cascades in a fleet."""

import json

import numpy as np
import onnx
import pytest
from cameras import save_video
from PIL import Image
from programs import results_in, sets, summary_in
from shapes import NAMES, as_jpeg, finder_bundle, frame, save_frames, walking
from tiny_models import COLOURS, save_colour_model, save_colours, save_model

import edgenet
from edgenet.build.cascade import make_cascade
from edgenet.build.data.labels import Labels
from edgenet.build.data.preprocessing import ImportOptions
from edgenet.build.importing import import_model
from edgenet.errors import InputError
from edgenet.fabric.wire.experiments import Feed
from edgenet.inline import InlineStream
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.stages import Engine
from edgenet.research.lab.feeds.schedule import schedule_at
from edgenet.research.lab.fleets.evaluate import evaluate, one_process
from edgenet.research.lab.reports.recorder import Recorder


def objects_in(bundle, picture, codec=None):
    engine = Engine(bundle, Processor(["cpu"]))
    tensors = engine.unpack(0, engine.pack_input(picture, codec)) if codec else engine.prepare(picture)
    fields = engine.task.fields(engine.infer(tensors, bundle.manifest.thresholds)[1], None)
    return fields["frame_size"], [(one["label"], one["confidence"], one["box"]) for one in fields["objects"]]


# Families. Each model takes 64 x 64 pixels, and always gives one green object at 16, 24, 48, 40, with a weaker twin.

CELLS = 8 * 8 + 4 * 4 + 2 * 2
CENTRED, TWIN = [32, 32, 32, 16], [33, 32, 32, 16]
SHARES = [0.5, 0.5, 0.5, 0.25]
ULTRALYTICS = {"author": "Ultralytics", "task": "detect", "names": str(dict(enumerate(NAMES)))}


def rows(count, width, given, rest=0.0):
    table = np.full((1, count, width), rest, np.float32)
    for place, row in given.items():
        table[0, place] = row
    return table


V5 = rows(3 * CELLS, 8, {5: [*CENTRED, 0.9, 0, 8 / 9, 0], 6: [*TWIN, 0.7, 0, 1, 0], 7: [9, 9, 4, 4, 0.2, 1, 0, 0]})
V8 = rows(CELLS, 7, {5: [*CENTRED, 0.1, 0.8, 0], 6: [*TWIN, 0, 0.7, 0]}).transpose(0, 2, 1)
# The cell in column 1 and row 2 of the grid of stride 16.
YOLOX = rows(CELLS, 8, {64 + 9: [1, 0, np.log(2), 0, 1, 0, 0.8, 0], 64 + 10: [0.05, 0, np.log(2), 0, 0.7, 0, 1, 0]})
BEST = rows(300, 6, {0: [16, 24, 48, 40, 0.8, 1]})
SSD = [[[24 / 64, 16 / 64, 40 / 64, 48 / 64], [0, 0, 1, 1]]], [[1, 2]], [[0.8, 0.9]], [1]
DETR = {"logits": np.log([[[0.05, 0.8, 0.05, 0.1], [0.1, 0.1, 0.1, 0.7]]]), "pred_boxes": [[SHARES, SHARES]]}
RTDETR = {"logits": [[[-5, np.log(4), -5], [-5, -5, -5]]], "pred_boxes": [[SHARES, SHARES]]}
# For a frame of 256 x 128: in a centred letterbox, in one at the top left, and stretched.
BOXED, CORNERED, STRETCHED = (64, 32, 192, 96), (64, 96, 192, 128), (64, 48, 192, 80)


def constant_model(path, outputs, metadata=None, others=""):
    arrays = {name: np.asarray(value, np.float32) for name, value in outputs.items()}
    given = ", ".join(f"float{list(value.shape)} {name}" for name, value in arrays.items())
    body = " ".join(f"{name} = Add({name}_value, nothing)" for name in arrays)
    text = f"(float[1,3,64,64] x{others}) => ({given}) {{ m = ReduceMean<keepdims=0>(x) nothing = Sub(m, m) {body} }}"
    model = onnx.load(save_model(path, text, {f"{name}_value": value for name, value in arrays.items()}))
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    ("outputs", "told", "box"),
    [
        ({"y": V5}, {}, BOXED),
        ({"y": V8}, {}, BOXED),
        ({"y": V8}, {"metadata": ULTRALYTICS}, BOXED),
        ({"y": BEST}, {"metadata": ULTRALYTICS}, BOXED),
        ({"y": BEST}, {"decoder": "yolov10"}, BOXED),
        ({"y": [[0, 16, 24, 48, 40, 1, 0.8], [0, 0, 0, 9, 9, 0, 0.1]]}, {"decoder": "yolov5"}, BOXED),
        ({"y": YOLOX}, {}, CORNERED),
        (
            {
                "y": rows(CELLS, 8, {5: [*CENTRED, 1, 0, 0.8, 0]})
                + np.float32([30, 30] + [0] * 6) * (np.arange(CELLS) != 5)[:, None]
            },
            {"decoder": "yolox"},
            CORNERED,
        ),
        (DETR, {"config": "detr", "others": ", int64[1,64,64] pixel_mask"}, STRETCHED),
        (DETR, {"decoder": "detr"}, STRETCHED),
        (RTDETR, {"config": "rt_detr"}, STRETCHED),
        (
            {"y": rows(300, 7, {0: [*SHARES, 0, 0.8, 0]})},
            {"metadata": ULTRALYTICS | {"head": "RTDETRDecoder"}},
            STRETCHED,
        ),
        ({"y": rows(300, 6, {0: [*SHARES, 0.8, 1]})}, {"metadata": ULTRALYTICS | {"head": "RTDETRDecoder"}}, STRETCHED),
        (
            {"labels": [[1, 0]], "boxes": [[[16, 24, 48, 40], [0, 0, 9, 9]]], "scores": [[0.8, 0.1]]},
            {"decoder": "rtdetr", "others": ", int64[1,2] orig_target_sizes"},
            STRETCHED,
        ),
        (dict(zip("abcd", SSD, strict=True)), {}, STRETCHED),
        (
            {
                "detection_boxes": SSD[0],
                "detection_classes": [[2, 3]],
                "detection_scores": SSD[2],
                "num_detections": [1],
            },
            {},
            STRETCHED,
        ),
    ],
)
def test_each_family_gives_its_object_once_and_in_the_frames_pixels(tmp_path, outputs, told, box):
    path = constant_model(tmp_path / "m.onnx", outputs, told.get("metadata"), told.get("others", ""))
    if "config" in told:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": told["config"]}))
    labels = None if "metadata" in told else Labels(list(NAMES), [])
    bundle = import_model(path, tmp_path / "b", ImportOptions(decoder=told.get("decoder")), labels)
    assert objects_in(bundle, frame({}, (256, 128))) == ((256, 128), [("green", 0.8, box)])
    assert bundle.manifest.format == 2


@pytest.mark.parametrize("outputs", [{"y": BEST}, DETR, {"y": np.full((1, CELLS, 8), 30)}])
def test_an_unclear_family_is_asked_for(tmp_path, outputs):
    with pytest.raises(InputError, match=r"do not tell its family.*Give --decoder"):
        import_model(constant_model(tmp_path / "m.onnx", outputs), tmp_path / "b", ImportOptions())


def test_classes_and_the_least_score_choose_the_objects_and_change_the_models_hash(tmp_path):
    path, hashes = constant_model(tmp_path / "m.onnx", {"y": V5}, {"names": str(dict(enumerate(NAMES)))}), set()
    for options, wanted in (
        ({}, ["green"]),
        ({"min_score": 0.1}, ["green", "red"]),
        ({"classes": ["Red", "blue"]}, []),
    ):
        bundle = import_model(path, tmp_path / "b", ImportOptions(**options))
        assert [label for label, *_ in objects_in(bundle, frame({}, (64, 64)))[1]] == wanted
        hashes.add(bundle.model_id)
    assert len(hashes) == 3
    with pytest.raises(InputError, match=r"no label gren\. Did you mean green"):
        import_model(path, tmp_path / "b", ImportOptions(classes=["gren"]))


@pytest.mark.parametrize("codec", [None, "resized", "resized_jpeg"])
@pytest.mark.parametrize(
    ("size", "is_turned"), [((300, 500), False), ((500, 300), True), ((3840, 2160), False), ((90, 60), False)]
)
def test_boxes_lie_on_their_objects_in_the_upright_frame(tmp_path, size, is_turned, codec):
    box = tuple(round(share * side) for share, side in zip((0.1, 0.5, 0.4, 0.9), size * 2, strict=True))
    image, exif = frame({"blue": box}, size), Image.Exif()
    exif[0x0112] = 6
    picture = as_jpeg(image.transpose(Image.Transpose.ROTATE_90), exif=exif) if is_turned else as_jpeg(image)
    found_size, ((label, _, found),) = objects_in(finder_bundle(tmp_path / "b", stages=2), picture, codec)
    assert (found_size, label) == (size, "blue")
    assert found == pytest.approx(box, abs=1 + 1.5 * max(size) / 128)


# Scoring

SCENES = [{"red": (20, 20, 80, 80)}, {"red": (20, 20, 80, 80), "blue": (120, 90, 200, 170)}, {}]
# The detector finds two of these four, and one that is not among them.
TRUTH = [
    [("red", 20, 20, 80, 80), ("green", 200, 10, 240, 50)],
    [("blue", 120, 90, 200, 170), ("red", 150, 10, 190, 50)],
    [],
]


def scored(model, inputs, **feed):
    topology, bundle = one_process(str(model.folder), None)
    recorder = Recorder(topology, bundle, schedule_at(None, topology, bundle, Feed(inputs=str(inputs), **feed)), None)
    evaluate(bundle, recorder)
    return recorder.finish()


def save_yolo(folder, order):
    folder.mkdir(parents=True, exist_ok=True)
    for number, boxes in enumerate(TRUTH[:2]):
        lines = (
            f"{order.index(name)} {(x + right) / 512} {(y + bottom) / 384} {(right - x) / 256} {(bottom - y) / 192}"
            for name, x, y, right, bottom in boxes
        )
        (folder / f"{number}.txt").write_text("\n".join(lines) + "\n\n")


@pytest.mark.parametrize("form", ["YOLO", "YOLO's pictures alone", "YOLO beside", "COCO", "COCO, named"])
def test_true_boxes_as_data_sets_keep_them(tmp_path, form):
    root = tmp_path / "set"
    pictures = save_frames(
        root / "images" / "val" if form.startswith("YOLO") and "beside" not in form else root, SCENES
    )
    feed = {"annotations": str(tmp_path / "truth.json")} if "named" in form else {}
    if "beside" in form:
        save_yolo(root, NAMES)
    elif "YOLO" in form:
        save_yolo(root / "labels" / "val", COLOURS)
        (root / "data.yaml").write_text("nc: 3\nnames: [Blue, green, red]")
    else:
        boxes = [(number, *box) for number, own in enumerate(TRUTH) for box in own]
        coco = {
            "images": [{"id": 7 + at, "file_name": f"{at}.jpg", "width": 256, "height": 192} for at in range(3)],
            "categories": [{"id": 10 * at, "name": name} for at, name in enumerate(COLOURS)],
            "annotations": [
                {"image_id": 7 + at, "category_id": 10 * COLOURS.index(name), "bbox": [x, y, right - x, bottom - y]}
                for at, name, x, y, right, bottom in boxes
            ],
        }
        (tmp_path / "truth.json" if feed else root / "_annotations.coco.json").write_text(json.dumps(coco))
    summary = scored(finder_bundle(tmp_path / "b"), pictures if "alone" in form else root, **feed)
    scores = summary.detection
    assert (summary.labelled, summary.warnings) == (3, [])
    assert (scores.precision, scores.recall, scores.f1) == pytest.approx((2 / 3, 2 / 4, 4 / 7), abs=1e-5)
    # Blue is found, green is not, and red half the time. COCO counts 101 steps of recall.
    assert scores.map50 == pytest.approx((1 + 0 + 51 / 101) / 3, abs=1e-5)
    assert summary.accuracy == summary.on_time_accuracy == scores.f1


def test_a_wrong_line_of_truth_is_named(tmp_path):
    (save_frames(tmp_path / "set", SCENES) / "1.txt").write_text("0 0.5 0.5 0.1 0.1\n0 120 90 200 170")
    with pytest.raises(InputError, match=r"1\.txt: line 2 must hold a class from 0 to 2"):
        scored(finder_bundle(tmp_path / "b"), tmp_path / "set")


def test_a_video_is_scored_against_another_runs_results_and_drawn(programs, tmp_path):
    save_video(tmp_path / "clip.mp4", ["red"] * 4 + ["blue"] * 2)
    finder_bundle(tmp_path / "all")
    finder_bundle(tmp_path / "red", names=["red", "green"])
    programs.run("model", "eval", "all", "--inputs", "clip.mp4", "--out", "truth", "--draw", "drawn")
    assert [one["label"] for one in results_in(tmp_path / "truth")] == ["red"] * 4 + ["blue"] * 2
    assert len(list((tmp_path / "drawn").iterdir())) == 6
    feed = ["--inputs", "clip.mp4", "--annotations", "truth/results.jsonl", "--rate", 5]
    said = programs.run("simulate", "single", *sets(model="red", policy__on_time_ms=0.01), *feed, "--out", "out").stdout
    summary = summary_in(tmp_path / "out")
    assert (summary["detection"]["f1"], summary["on_time_detection"]["recall"], "F1 1.000" in said) == (1, 0, True)


# Cascades


@pytest.fixture
def cascade(tmp_path):
    """Its small detector sees only what is red."""
    footage = save_frames(tmp_path / "footage", map(walking, range(40)))
    return make_cascade(
        finder_bundle(tmp_path / "small", 64, ["red"]),
        finder_bundle(tmp_path / "large"),
        tmp_path / "both",
        footage,
        None,
    )


def write_fleet(fleet, policy, source=""):
    fleet.write(f'model = "both"\n[policy]\n{policy}\n[nodes.cam1]\nrole = "source"\n{source}\n[nodes.nano2]')


def test_a_source_never_trusts_the_small_detector_alone(fleet, cascade):
    write_fleet(fleet, "deadline_ms = 0\nadapt = 'none'")
    scenes = [
        walking(min(number, 24)) | ({"blue": (190, 140, 240, 190)} if number >= 14 else {}) for number in range(28)
    ]
    with edgenet.Agent(fleet.file) as agent:
        results = [agent.infer(as_jpeg(frame(boxes))) for boxes in scenes]
    assert [{one["label"] for one in result.objects} for result in results] == list(map(set, scenes))
    assert [results[number].exit for number in (0, 14)] == [1, 1]
    assert sum(result.exit for result in results) < 10


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["run", "simulate"])
@pytest.mark.parametrize("codec", ["raw", "uint8"])
def test_a_peer_runs_the_large_detector_on_a_copy_of_the_frame(fleet, cascade, tmp_path, verb, codec):
    policy = f"deadline_ms = 0\nshare_inputs = true\ncodec = '{codec}'\nthreshold = 1\nadapt = 'none'"
    write_fleet(fleet, policy, "stages = [0]")
    fleet.programs.run(verb, fleet.file, "--inputs", "footage", "--count", 8, "--out", "out")
    for result in results_in(tmp_path / "out"):
        assert (result["status"], result["path"], result["frame_size"]) == ("ok", ["cam1", "nano2"], [256, 192])
        assert result["objects"][0]["box"] == pytest.approx(walking(int(result["input"][:-4]))["red"], abs=3)


def test_frames_stay_on_their_source_unless_inputs_are_shared(fleet, cascade, tmp_path):
    write_fleet(fleet, "threshold = 1\nadapt = 'none'\n[emulate]\nmodel_ms = 200")
    fleet.programs.run("simulate", fleet.file, "--inputs", "footage", "--rate", 20, "--out", "out")
    results = results_in(tmp_path / "out")
    assert summary_in(tmp_path / "out")["stages_run"].keys() == {"cam1"}
    # With no time for the large detector, the small one's boxes are the best answer so far.
    assert {(one["exit"], one["label"]) for one in results if one["status"] == "degraded"} == {(0, "red")}
    write_fleet(fleet, "", "stages = [0]")
    assert "stage 1 takes the picture" in fleet.programs.run("check", fleet.file, status=2).stderr


@pytest.mark.slow
def test_a_cascade_is_pushed_profiled_and_planned(fleet, cascade, tmp_path):
    write_fleet(fleet, "share_inputs = true\nmin_agreement = 0.9")
    fleet.programs.run("profile", fleet.file, "--inputs", "footage", "--out", "profile.json", *sets(brokers="[]"))
    fleet.programs.run("plan", "profile.json")
    fleet.file.write_text(fleet.file.read_text().replace('"both"', '"large"'))
    fleet.start("cam1", "nano2")
    assert set(fleet.ask("model push", "both")["confirmed"].values()) == {cascade.model_id}
    fleet.programs.run("replay", fleet.file, "--inputs", "footage", "--count", 10, "--out", "out")
    assert {one["label"] for one in results_in(tmp_path / "out")} == {"red"}


def test_two_classifiers_are_chained_by_their_labels_names(programs, tmp_path):
    options = ImportOptions(mean=[0], std=[1], channels="bgr")
    import_model(
        save_colour_model(tmp_path / "m.onnx"), tmp_path / "small", options, Labels(["RED", "lime", "Blue"], [])
    )
    import_model(
        tmp_path / "m.onnx", tmp_path / "large", ImportOptions(mean=[0], std=[1]), Labels(list(COLOURS), []), 2
    )
    save_colours(tmp_path / "photos", 40)
    programs.run("model", "cascade", "small", "large", "--images", "photos", "--out", "both")
    programs.run("model", "eval", "both", "--inputs", "photos", "--threshold", 0.5, "--out", "out")
    assert {(one["truth"], one["label"], one["exit"]) for one in results_in(tmp_path / "out")} == {
        ("red", "red", 0),
        ("blue", "blue", 0),
        ("green", "green", 2),
    }


def test_raw_outputs_that_the_results_topic_would_leave_out_are_warned_of(fleet, tmp_path, caplog):
    save_model(tmp_path / "m.onnx", "(float[1,3,300,300] x) => (float[1,3,300,300] y) { y = Sigmoid(x) }")
    fleet.write('model = "raw"\n[nodes.cam1]\nrole = "source"')
    said = [
        fleet.programs.run(*words)
        for words in (("model", "split", "m.onnx", "--stages", 1, "--out", "raw"), ("check", "raw"))
    ]
    edgenet.Agent(fleet.file).close()
    assert all("over the results topic's" in text for text in (*(one.stderr + one.stdout for one in said), caplog.text))


def test_an_object_that_is_as_bright_as_its_background_is_a_change(cascade):
    player = InlineStream(Engine(cascade, Processor(["cpu"])), cascade.manifest.thresholds, 10)
    answers = [player.infer(frame(boxes)) for boxes in ({}, {}, {"red": (20, 20, 60, 64)})]
    assert [(one.reused, len(one.objects)) for one in answers] == [(False, 0), (True, 0), (False, 1)]


def test_an_idle_node_does_not_spend_its_time_on_the_large_model(fleet, cascade, tmp_path):
    write_fleet(fleet, "")
    summary = fleet.ask("simulate", "--inputs", "footage", "--rate", 10, "--arrivals", "fixed", "--count", 40)
    assert summary["exits"][0] > 25


def test_the_floor_reports_the_agreement_of_the_answers_that_a_guard_gives(programs, tmp_path):
    """The small detector is blind to blue, but on a still scene the guard gives the large one's boxes."""
    small, large = finder_bundle(tmp_path / "small", names=("red",)), finder_bundle(tmp_path / "large")
    programs.run("model", "cascade", small.folder, large.folder, "--out", "both")
    settings = {"model": str(tmp_path / "both"), "policy.deadline_ms": 0, "policy.threshold": 0.5}
    picture = frame({"red": (10, 10, 50, 50), "green": (60, 10, 100, 50), "blue": (110, 10, 150, 50)})
    with edgenet.Agent("single", settings=settings | {"policy.min_agreement": 0.9}) as agent:
        results = []
        while (agreement := agent._node.loop.state().agreement) is None:
            results.append(agent.infer(picture))
    assert ({len(one.objects) for one in results}, agreement) == ({3}, 1)
