"""Pictures of a camera's size: decoding only what the model needs, copies for peers, and the memory that they hold."""

import io
import json
import re
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paper_fleet import core_of, topology_of
from PIL import Image, ImageOps
from programs import Listener

from edgenet.bundle.arrays import held_bytes
from edgenet.bundle.decoding import decoded
from edgenet.bundle.inputs import InputSet
from edgenet.bundle.pictures import Preprocess, open_picture
from edgenet.bundle.video_decoder import VideoFrame
from edgenet.errors import InputError
from edgenet.fabric.core import events as ev
from edgenet.fabric.core.requests.intake import MAX_HELD_BYTES
from edgenet.streams.actions import Frame
from edgenet.streams.program import StreamProgram

FULL_HD = (1920, 1080)
STRETCH, CROP = Preprocess(height=128, width=128), Preprocess(height=96, width=64, resize="crop", crop_fraction=0.8)


def scene(size=FULL_HD):
    patches = np.random.default_rng(0).integers(0, 256, (9, 16, 3), np.uint8)
    return Image.fromarray(patches).resize(size, Image.Resampling.BILINEAR)


def as_jpeg(image, orientation=1):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    image.save(file, "JPEG", quality=92, exif=exif)
    return file.getvalue()


def gap(one, other):
    return np.abs(one.astype(float) - other).mean()


@pytest.mark.parametrize(
    ("least", "orientation", "size"),
    [
        ((128, 128), 1, (240, 135)),
        ((224, 224), 1, (480, 270)),
        ((200, 100), 1, (240, 135)),
        ((200, 100), 6, (270, 480)),
        ((2000, 2000), 1, FULL_HD),
        (None, 1, FULL_HD),
    ],
)
def test_a_jpeg_is_decoded_no_larger_than_needed_and_never_smaller(least, orientation, size):
    with decoded(as_jpeg(scene(), orientation), least) as (image, full_size):
        assert (image.size, full_size) == (size, FULL_HD[:: -1 if orientation == 6 else 1])


@pytest.mark.parametrize("preprocess", [STRETCH, CROP], ids=["stretch", "crop"])
def test_a_reduced_jpeg_and_a_scaled_frame_give_the_pixels_of_the_whole_picture(preprocess):
    whole, frame = preprocess.pixels(scene()), av.VideoFrame.from_image(scene()).reformat(format="yuv420p")
    assert gap(preprocess.pixels(as_jpeg(scene())), whole) < 1.5
    assert gap(preprocess.pixels(as_jpeg(scene().rotate(90, expand=True), 6)), whole) < 1.5
    assert gap(preprocess.pixels(VideoFrame(frame)), whole) < 3


def test_a_frame_is_scaled_in_its_own_proportions_and_never_up():
    frame = VideoFrame(av.VideoFrame.from_image(scene()).reformat(format="yuv420p"))
    assert [frame.picture(least).size for least in ((128, 128), (4000, 10), None)] == [(228, 128), FULL_HD, FULL_HD]


@given(
    st.tuples(st.integers(1, 70), st.integers(1, 70)),
    st.sampled_from(["stretch", "crop"]),
    st.floats(0.3, 1),
    st.sampled_from(["rgb", "bgr", "gray"]),
    st.sampled_from(["nearest", "bilinear", "bicubic"]),
)
def test_a_copy_gives_exactly_the_pictures_own_pixels(sides, resize, fraction, channels, interpolation):
    options = {"resize": resize, "crop_fraction": fraction, "channels": channels, "interpolation": interpolation}
    preprocess, picture = Preprocess(height=sides[0], width=sides[1], **options), scene((160, 90))
    assert np.array_equal(
        preprocess.pixels(preprocess.as_copy(preprocess.fitted(picture)[0], "resized")), preprocess.pixels(picture)
    )


def test_a_jpeg_copy_is_a_fraction_of_the_exact_one_and_nearly_the_same():
    exact, lossy = (STRETCH.as_copy(STRETCH.fitted(scene())[0], codec) for codec in ("resized", "resized_jpeg"))
    assert len(lossy) < len(exact) / 3 < 128 * 128 * 1.01
    assert gap(STRETCH.pixels(lossy), STRETCH.pixels(exact)) < 1.5


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda: np.zeros((1080, 1920, 3), np.uint8), 6_220_800),
        (lambda: {"a": np.zeros(2**20, np.float32), "b": np.zeros(2**20, np.int64)}, 12 << 20),
        (scene, 8_294_400),
        (lambda: VideoFrame(av.VideoFrame(3840, 2160, "yuv420p")), 12_441_600),
    ],
    ids=["array", "tensors", "image", "frame"],
)
def test_every_kind_of_input_counts_against_the_limit_on_held_bytes(make, size):
    core, data = core_of(topology_of("single"), "cam1"), make()
    assert held_bytes(data) == size
    runs = [run for _ in range(50) for run in StreamProgram().take(Frame("", data, 0.0))]
    orders = [order for run in runs for order in core.handle(run, 0.0)]
    refused = [order.result.reason for order in orders if isinstance(order, ev.Deliver)]
    assert refused == ["queue_full"] * (50 - (MAX_HELD_BYTES // size + 1))


def saved(image, kind, **how):
    image.save(file := io.BytesIO(), kind, **how)
    return file.getvalue()


RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)


@pytest.mark.parametrize(
    ("dtype", "white", "kind"),
    [
        *(("f4", white, "TIFF") for white in (1, 255, 65535)),
        *(("i4", white, "TIFF") for white in (255, 65535)),
        *(("u2", 65535, kind) for kind in ("TIFF", "PNG", "PPM")),
    ],
)
def test_a_deep_picture_is_read_as_a_viewer_shows_it(dtype, white, kind):
    image = Image.fromarray((RAMP * (white / 255)).astype(dtype))
    for form in (image, saved(image, kind)):
        assert np.array_equal(open_picture(form), RAMP)


@pytest.mark.parametrize(
    ("values", "words"),
    [([-40, 300], "from -40 to 300"), ([0, 5], "Scale them"), ([0, 1e9], "Scale them"), ([0.5, np.nan], "not numbers")],
)
def test_a_deep_picture_with_no_known_range_is_refused(values, words):
    with pytest.raises(InputError, match=words):
        open_picture(saved(Image.fromarray(np.array([values], np.float32)), "TIFF"))


def test_a_mask_of_whole_numbers_is_black_and_white():
    mask = saved(Image.fromarray(np.array([[0, 1]], np.int32)), "TIFF")
    assert np.asarray(open_picture(mask)).tolist() == [[0, 255]]


def test_avif_is_read_and_heic_is_named(tmp_path):
    assert np.abs(STRETCH.pixels(saved(scene(), "AVIF")).astype(int) - STRETCH.pixels(scene())).mean() < 3
    (tmp_path / "a.HEIC").write_bytes(heic := b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(100))
    for read in (
        lambda: open_picture(heic),
        lambda: open_picture(heic.replace(b"heic", b"mif1", 1)),
        lambda: InputSet(tmp_path),
    ):
        with pytest.raises(InputError, match="HEIC"):
            read()
    (tmp_path / "b.avif").write_bytes(saved(scene((64, 64)), "AVIF"))
    assert (InputSet(tmp_path).names, "HEIC" in InputSet(tmp_path).cautions()[0]) == (["b.avif"], True)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_large_picture_that_is_converted_in_strips_looks_the_same(orientation, kind):
    image, exif = scene((1501, 1003)).convert("RGBA"), Image.Exif()
    image.paste((9, 9, 9, 0), (0, 0, 700, 300))
    exif[0x0112] = orientation
    file = saved(image, kind, exif=exif, **{"PNG": {"compress_level": 0}, "WEBP": {"method": 0}}.get(kind, {}))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    whole = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    assert np.abs(CROP.pixels(file).astype(int) - CROP.pixels(whole)).mean() < 1


def test_a_picture_that_would_take_too_much_memory_is_refused_before_it_is_decoded(monkeypatch):
    monkeypatch.setattr("edgenet.bundle.decoding.MAX_DECODING_BYTES", 10_000_000)
    for file in (saved(scene(), "JPEG", subsampling=0), saved(scene(), "JPEG", progressive=True)):
        assert STRETCH.pixels(file).any()
    one_strip = saved(scene(), "TIFF", compression="packbits", strip_size=1 << 30)
    for file in (saved(scene(), "JPEG", progressive=True, subsampling=0), saved(scene(), "WEBP"), one_strip):
        with pytest.raises(InputError, match="MB to decode, and the limit is 10 MB"):
            STRETCH.pixels(file)
    with pytest.raises(InputError, match="no side over 65,535"):
        STRETCH.pixels(saved(Image.new("1", (1, 70_000)), "PNG"))


def test_the_largest_pictures_keep_an_agent_under_400_mb_even_side_by_side(fleet):
    fleet.write('[policy]\ndeadline_ms = 0\n[nodes.cam1]\nrole = "source"\ndecoders = 3')
    (agent,) = fleet.start("cam1")
    files = [saved(Image.new("RGBA", (8000, 8000), (200, 0, 0, 99)), "PNG", compress_level=1)] * 2
    files += [saved(Image.new("RGB", (3500, 3500), "red"), "WEBP", lossless=True, method=0) + bytes(50_000)]
    with Listener(fleet.broker, f"{fleet.root}/cam1/results") as client:
        for file in files:
            client.publish(f"{fleet.root}/cam1/offer/x", file)
        assert [json.loads(client.next())["status"] for _ in files] == ["ok"] * 3
    assert 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{agent.pid}/status").read_text())[1]) < 400e6
