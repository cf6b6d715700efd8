"""Reads a V4L2 camera without blocking. FFmpeg's blocking read has no timeout, so a stall would never end."""

import time
from collections.abc import Iterator
from typing import Any

import av

POLL_S = 0.005
OPTIONS = {
    # AVFMT_FLAG_NONBLOCK, which has no name among FFmpeg's options.
    "fflags": "+4",
    # FFmpeg busy-waits for frames to probe. It needs none, because the driver reports the size and the rate.
    "max_ts_probe": "0",
    "fpsprobesize": "0",
}
# FFmpeg would also probe Motion JPEG for its pixel format. The decoder reads the real format from each frame.
STREAM_OPTIONS = [{"pixel_format": "yuvj422p"}]


def camera_packets(container: Any) -> Iterator[Any | None]:
    """Yields the camera's packets, and None whenever the camera has no frame ready."""
    while True:
        try:
            yield from map(_copied, container.demux())
            return
        except BlockingIOError:
            time.sleep(POLL_S)
        yield None


def _copied(packet: Any) -> Any | None:
    """Copies a packet out of the driver's buffer, which closing the camera unmaps. Raw frames point into packets."""
    if not packet.size:  # The driver marked the frame as damaged.
        return None
    copy = av.Packet(packet.size)
    copy.update(packet)
    copy.pts, copy.dts, copy.time_base, copy.is_keyframe = packet.pts, packet.dts, packet.time_base, packet.is_keyframe
    return copy
