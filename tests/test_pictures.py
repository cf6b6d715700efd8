"""Pictures of a camera's size: decoding only what the model needs, copies for peers, and the memory that they hold."""

import io

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paper_fleet import core_of, topology_of
from PIL import Image

from edgenet.agent.streams.video import VideoFrame
from edgenet.bundle.arrays import held_bytes
from edgenet.bundle.pictures import Preprocess, open_picture
from edgenet.core import events as ev
from edgenet.core.requests.intake import MAX_HELD_BYTES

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
    assert open_picture(as_jpeg(scene(), orientation), least).size == size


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
    assert np.array_equal(preprocess.pixels(preprocess.copy(picture, "resized")), preprocess.pixels(picture))


def test_a_jpeg_copy_is_a_fraction_of_the_exact_one_and_nearly_the_same():
    exact, lossy = (STRETCH.copy(scene(), codec) for codec in ("resized", "resized_jpeg"))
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
    orders = [order for number in range(50) for order in core.handle(ev.InputArrived(number, "", data, 0.0), 0.0)]
    refused = [order.result.reason for order in orders if isinstance(order, ev.Deliver)]
    assert refused == ["queue_full"] * (50 - (MAX_HELD_BYTES // size + 1))
