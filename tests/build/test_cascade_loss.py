"""The default threshold of a cascade or a student keeps within --max-accuracy-loss, on made-up answers."""

import pytest
from shapes import finder_bundle, save_frames
from tiny_models import save_colour_model, save_colours

from edgenet.build import cascade
from edgenet.build.data.preprocessing import ImportOptions
from edgenet.build.importing import import_model
from edgenet.fabric.wire.messages import Box, Verdict
from edgenet.model.tasks.detection import COLUMNS, ROWS

FRAMES = 200


@pytest.fixture
def chain(tmp_path, monkeypatch):
    """Makes a cascade of two bundles as if they had given those answers, the small one in a tenth of the time."""

    def make(small, large, verdicts):
        monkeypatch.setattr(cascade, "record", lambda *_: (verdicts, [0.1, 1.1]))
        return cascade.make_cascade(small, large, tmp_path / "both", save_frames(tmp_path / "frames", [{}]), None)

    return make


@pytest.fixture
def detectors(tmp_path):
    return finder_bundle(tmp_path / "small", 64), finder_bundle(tmp_path / "large")


@pytest.fixture
def classifiers(tmp_path):
    model = save_colour_model(tmp_path / "m.onnx")
    return [import_model(model, tmp_path / name, ImportOptions(mean=[0], std=[1])) for name in ("small", "large")]


def still_scene(counts):
    """Both detectors' answers to frames that never change, in which the large one finds so many objects."""
    boxes = tuple(Box(0, 0.9, at / 10, 0.1, (at + 1) / 10, 0.5) for at in range(10))
    usual = {"label": 0, "confidence": 0.9, "frame_size": (256, 192)}
    small = Verdict(exit=0, boxes=boxes[: counts[0]], thumbnail=bytes(3 * ROWS * COLUMNS), **usual)
    return [[small, Verdict(exit=1, boxes=boxes[:count], **usual)] for count in counts]


@pytest.mark.parametrize(
    "counts",
    [[3, 4] * (FRAMES // 2), [3] * 170 + [5] * 20 + [3] * 10, [0] * FRAMES],
    ids=["7 points lost throughout", "3 points lost, all in one stretch", "nothing to judge by"],
)
def test_a_small_detector_that_may_lose_too_much_at_any_threshold_does_not_pay(chain, detectors, counts):
    both = chain(*detectors, still_scene(counts))
    assert (both.manifest.thresholds, both.manifest.about["validation"]["accuracy"]) == ((1,), 1)
    assert not cascade.pays(both)


def test_a_small_detector_that_loses_little_and_evenly_pays(chain, detectors):
    both = chain(*detectors, still_scene([3, 3, 3, 4, 3, 3, 3, 3, 3, 3] * (FRAMES // 10)))
    assert (cascade.pays(both), 0.96 < both.manifest.about["validation"]["accuracy"] < 1) == (True, True)


@pytest.mark.parametrize(("wrong", "is_trusted"), [(range(0, 1000, 100), True), (range(500, 510), False)])
def test_a_classifiers_mistakes_in_one_stretch_of_frames_need_a_wider_margin(chain, classifiers, wrong, is_trusted):
    verdicts = [
        [Verdict(exit=0, label=int(at in wrong), confidence=0.9), Verdict(exit=1, label=0, confidence=0.9)]
        for at in range(1000)
    ]
    assert cascade.pays(chain(*classifiers, verdicts)) == is_trusted


def test_classifiers_are_calibrated_on_every_class_folder(classifiers, tmp_path, monkeypatch):
    seen, real = [], cascade.record
    monkeypatch.setattr(cascade, "MAX_PICTURES", 15)
    monkeypatch.setattr(cascade, "record", lambda *given: seen.extend(given[2]) or real(*given))
    cascade.make_cascade(*classifiers, tmp_path / "both", save_colours(tmp_path / "photos", 20), None)
    assert {name.partition("/")[0] for name in seen} == {"red", "green", "blue"}


def test_a_small_model_that_was_never_measured_answers_only_under_load(detectors, tmp_path):
    assert cascade.make_cascade(*detectors, tmp_path / "both", None, None).manifest.thresholds == (1,)
