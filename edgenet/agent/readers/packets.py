"""Decodes a video for a stream with a `max_fps`. Where the codec allows, frames that it leaves out are not decoded."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av

from edgenet.bundle.video_decoder import VideoDecoder, VideoFrame, open_video
from edgenet.errors import InputError
from edgenet.streams.thinning import Thinning

# For a video that states no rate.
USUAL_FPS = 25


def is_needed(video: VideoDecoder, packet: Any, thinning: Thinning, arrived_ms: float | None = None) -> bool:
    """A live camera's frames count by `arrived_ms`, as some cameras state false times."""
    if packet is None or packet.pts is None or not thinning.max_fps:
        return True
    own_ms = float(1000 * packet.pts * video.track.time_base)
    if video.reorders:
        return thinning.may_take(own_ms, 1000 / float(video.track.guessed_rate or 1))
    return thinning.is_due("", own_ms if arrived_ms is None else arrived_ms)


def recorded_frames(path: Path, thinning: Thinning) -> Iterator[tuple[int, float, VideoFrame]]:
    """For each frame of a file that is not left out: its number, its time from the start, and the frame."""
    number, start_ms = 0, None
    try:
        # As a file object, so that a playlist can name nothing else.
        with path.open("rb") as file, open_video(file, "r", options={"protocol_whitelist": "none"}) as container:
            video = VideoDecoder(container)
            frame_ms = 1000 / float(video.track.guessed_rate or USUAL_FPS)
            for packet in itertools.chain((one for one in video.packets() if one is not None), [None]):
                for frame in video.decode(packet, is_needed(video, packet, thinning)) or ():
                    number += frame.left_out
                    clock_ms = number * frame_ms if frame.time_ms is None else frame.time_ms
                    start_ms = clock_ms if start_ms is None else start_ms
                    if not thinning.is_too_soon("", clock_ms):
                        yield number, clock_ms - start_ms, frame
                    number += 1
    except InputError as error:
        raise InputError(f"{path}: {error}.") from None
    except (av.FFmpegError, OSError) as error:
        if not number:  # Otherwise, as in a recording that was cut off, the frames so far count.
            raise InputError(f"{path}: is no video that PyAV can read: {error.strerror}.") from None
    if not number:
        raise InputError(f"{path}: holds no picture that can be decoded.")
