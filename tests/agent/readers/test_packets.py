"""Decoding only what a stream needs: fewer frames, and parts of frames."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image
from shapes import frame

from edgenet.agent.readers.packets import recorded_frames
from edgenet.bundle import video_decoder
from edgenet.bundle.pictures import PictureFrame
from edgenet.streams.thinning import Thinning


@pytest.mark.parametrize(("codec", "pixels", "most_decoded"), [("libx264", "yuv420p", 45), ("mjpeg", "yuvj420p", 12)])
def test_frames_that_are_left_out_are_not_decoded_and_the_others_keep_their_numbers(
    tmp_path, monkeypatch, codec, pixels, most_decoded
):
    with av.open(str(tmp_path / "clip.mkv"), "w") as file:
        video = file.add_stream(codec, 30, {"x264-params": "b-adapt=0:scenecut=0"}, width=64, height=64, pix_fmt=pixels)
        for number in range(60):
            grey = av.VideoFrame.from_image(Image.new("RGB", (64, 64), (4 * number,) * 3))
            grey.pts, grey.time_base = number, Fraction(1, 30)
            file.mux(video.encode(grey))
        file.mux(video.encode())
    decoded, real = [], video_decoder.VideoFrame
    monkeypatch.setattr(video_decoder, "VideoFrame", lambda *given: decoded.append(1) or real(*given))
    frames = list(recorded_frames(tmp_path / "clip.mkv", Thinning(5)))
    assert all(abs(one.picture(None).getpixel((9, 9))[0] / 4 - number) < 1 for number, _, one in frames)
    assert (len(frames) in (10, 11), len(decoded) <= most_decoded) == (True, True)


@pytest.mark.parametrize("pixels", ["yuv420p", "yuvj420p", "yuv444p"])
@pytest.mark.parametrize("size", [(256, 192), (250, 190)])
def test_a_region_and_a_thumbnail_show_what_the_whole_picture_shows(pixels, size):
    image = frame({"red": (40, 40, 120, 120), "blue": (120, 40, 200, 120)}, size)
    own = video_decoder.VideoFrame(av.VideoFrame.from_image(image).reformat(format=pixels))
    whole = PictureFrame(own.picture(None), 0, size)
    regions = [np.asarray(one.region((30, 20, 190, 140), (80, 60)), float) for one in (own, whole)]
    assert np.abs(regions[0] - regions[1]).mean() < 4
    for factor in (1, 4):
        grey, cells = own.thumbnails(factor)
        assert abs(grey.shape[1] - size[0] / factor) < 2
        assert (cells[2, 40 // factor, 40 // factor] > 200, cells[1, 40 // factor, 80 // factor] > 200) == (True, True)
