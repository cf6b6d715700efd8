import io
import json
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image

from edgenet.bundle.inputs import MAX_INPUT_BYTES, InputSet, TooLarge
from edgenet.bundle.manifest import open_bundle
from edgenet.bundle.pictures import Preprocess
from edgenet.errors import InputError
from edgenet.release import DEMO_BUNDLE, DEMO_IMAGES

GREY = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(DEMO_BUNDLE, tmp_path / "bundle")


def rewrite(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_demo_is_small_has_three_early_exits_and_credits_its_pictures():
    assert sum(path.stat().st_size for path in DEMO_BUNDLE.iterdir()) < 4_000_000
    assert open_bundle("demo").stage_count == 4
    assert len(InputSet(DEMO_IMAGES).names) == 1000
    assert b"Zalando SE" in zipfile.ZipFile(DEMO_IMAGES).read("LICENSE.txt")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "stage1.onnx").write_bytes(b"x"), "stage1.onnx does not match its SHA-256"),
        (lambda folder: (folder / "stage2.onnx").unlink(), "stage2.onnx is missing"),
        (lambda folder: (folder / "manifest.json").write_text("{"), "is damaged: manifest.json"),
        (lambda folder: (folder / "manifest.json").unlink(), "has no manifest.json"),
        (lambda folder: rewrite(folder, format=3), "has format 3, but this release reads format 2"),
        (lambda folder: rewrite(folder, files={"../secret": "0"}), "is damaged: manifest.json"),
        (lambda folder: rewrite(folder, thresholds=[0.5]), "4 stages need 3 thresholds"),
    ],
)
def test_damage_is_named(copy, damage, message):
    damage(copy)
    with pytest.raises(InputError, match=message):
        open_bundle(copy)


def test_the_model_id_follows_what_is_computed_and_not_the_thresholds(copy):
    rewrite(copy, thresholds=[0.1, 0.2, 0.3], name="other")
    assert open_bundle(copy).model_id == open_bundle("demo").model_id
    rewrite(copy, labels=list("abcdefghij"))
    assert open_bundle(copy).model_id != open_bundle("demo").model_id


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(Image.fromarray(np.rot90(GREY)), exif=exif)


@pytest.mark.parametrize(
    "picture",
    [
        GREY,
        *(encoded(Image.fromarray(GREY).convert(mode)) for mode in ("L", "RGB", "RGBA", "LA", "P")),
        encoded(Image.fromarray(GREY).convert("CMYK"), "TIFF"),
        encoded(Image.fromarray(GREY.astype(np.uint16) * 257)),
        turned(),
    ],
    ids=["array", "grey", "rgb", "rgba", "grey-alpha", "palette", "cmyk", "16-bit", "exif"],
)
def test_every_form_of_a_picture_gives_the_same_pixels(picture):
    assert np.array_equal(Preprocess(height=6, width=8).pixels(picture), np.dstack([GREY] * 3))


def test_channel_order_layout_mean_and_deviation():
    red = Image.new("RGB", (3, 3), (255, 0, 0))
    tensor = Preprocess(height=1, width=1, channels="bgr", layout="nhwc", mean=(0, 0.5, 0.5), std=(0.25,)).tensor(red)
    assert tensor.tolist() == [[[[0, -2, 2]]]]


@pytest.mark.parametrize("picture", [b"", b"text", encoded(Image.fromarray(GREY))[:50], np.zeros((3, 8, 8))])
def test_what_is_no_picture_is_refused(picture):
    with pytest.raises(InputError):
        Preprocess(height=6, width=8).tensor(picture)


def test_a_folder_as_people_keep_it(tmp_path):
    for name in ("test/Ankle_Boot/A.JPG", "bag/b.png", "bag/._b.png", "bag/Thumbs.db", ".git/c.png", "misc/d.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "bag" / "loop").symlink_to(tmp_path)
    inputs = InputSet(tmp_path, ["ankle-boot", "bag"])
    truths = {name: inputs.truth(name) for name in inputs.names}
    assert truths == {"bag/b.png": "bag", "misc/d.png": None, "test/Ankle_Boot/A.JPG": "ankle-boot"}
    assert "Pictures in misc are not scored" in inputs.cautions()[0]


def test_an_input_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "big.png").open("wb") as file:
        file.truncate(MAX_INPUT_BYTES + 1)
    with pytest.raises(TooLarge):
        InputSet(tmp_path).read("big.png")
