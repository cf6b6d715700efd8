"""Reads a V4L2 camera without blocking. FFmpeg's blocking read has no timeout, so a stall would never end."""

import time
from collections.abc import Iterator
from typing import Any

import av

POLL_S = 0.005
OPTIONS = {
    # AVFMT_FLAG_NONBLOCK, which has no name among FFmpeg's options.
    "fflags": "+4",
    # FFmpeg spins while it waits for frames to probe. The driver has told it the size and the rate, so it needs none.
    "max_ts_probe": "0",
    "fpsprobesize": "0",
}
# FFmpeg would also probe Motion JPEG for its pixel format. The decoder reads the true one from each frame.
STREAM_OPTIONS = [{"pixel_format": "yuvj422p"}]


def camera_packets(container: Any) -> Iterator[Any | None]:
    """Gives None each time that the camera has no frame ready."""
    while True:
        try:
            yield from map(_copied, container.demux())
            return
        except BlockingIOError:
            time.sleep(POLL_S)
        yield None


def _copied(packet: Any) -> Any | None:
    """A V4L2 packet points into the driver's buffer, and so does a raw frame. Closing the camera unmaps that."""
    if not packet.size:  # The driver marked the frame as damaged.
        return None
    copy = av.Packet(packet.size)
    copy.update(packet)
    copy.pts, copy.dts, copy.time_base, copy.is_keyframe = packet.pts, packet.dts, packet.time_base, packet.is_keyframe
    return copy
