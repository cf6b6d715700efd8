"""Decodes video with PyAV. Cameras and video files both use this module, and so give the same frames."""

import math
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import av
from PIL import Image

from edgenet.bundle.decoding import MAX_PIXELS, Size
from edgenet.bundle.pictures import Frame
from edgenet.errors import InputError

# A camera's name or a file's title is often not UTF-8. PyAV 19 accepts any bytes, and has dropped this argument.
open_video = partial(av.open, metadata_errors="replace") if int(av.__version__.partition(".")[0]) < 19 else av.open


class VideoDecoder:
    def __init__(self, container: Any) -> None:
        """Decodes the container's first video track. Raises InputError if there is none."""
        if not container.streams.video or not container.streams.video[0].codec_context:
            raise InputError("holds no video that PyAV can decode")
        self.track = container.streams.video[0]
        self._container, self._context = container, self.track.codec_context
        self._context.options = {"max_pixels": str(MAX_PIXELS)}

    def use_codec(self, name: str) -> None:
        """Switches to a decoder such as h264_v4l2m2m, like FFmpeg's -codec. Raises FFmpegError or ValueError."""
        own = self._context
        other: Any = av.CodecContext.create(name, "r")
        if other.codec.id != own.codec.id:
            raise ValueError(f"the stream is {own.name}")
        other.extradata, other.width, other.height = own.extradata, own.width, own.height
        other.options = dict(own.options)
        other.open()
        self._context = other

    def packets(self) -> Iterator[Any | None]:
        """The video's packets, with None in place of each packet of another track."""
        index = self.track.index
        return (packet if packet.size and packet.stream.index == index else None for packet in self._container.demux())

    def decode(self, packet: Any | None) -> "list[VideoFrame] | None":
        """Returns None for a damaged packet, or one before the first key frame. Pass None at the end to flush."""
        try:
            return [VideoFrame(frame, self.track.time_base) for frame in self._context.decode(packet)]
        except av.FFmpegError:
            return None


class VideoFrame(Frame):
    def __init__(self, frame: Any, time_base: Any = None) -> None:
        # The frame's time within its video.
        self.time_ms = None if frame.pts is None or not time_base else float(1000 * frame.pts * time_base)
        # An audit and a decoder thread may convert the frame at once, and FFmpeg's scaler is not thread-safe.
        self._frame, self._converting = frame, threading.Lock()
        self.nbytes = sum(plane.buffer_size for plane in frame.planes)
        self.size = (frame.height, frame.width) if frame.rotation % 180 else (frame.width, frame.height)

    def picture(self, least: Size | None) -> Image.Image:
        """Scaling and converting the colour are one step, so only the pixels that remain are converted."""
        frame = self._frame
        width, height = least or (math.inf, math.inf)
        width, height = (height, width) if frame.rotation % 180 else (width, height)
        share = min(1.0, max(width / frame.width, height / frame.height))
        try:
            with self._converting:
                scaled = frame.reformat(*(max(1, round(share * side)) for side in (frame.width, frame.height)), "rgb24")
            image = Image.fromarray(scaled.to_ndarray())
        except (av.FFmpegError, ValueError) as error:
            raise InputError(f"unreadable frame: {error}") from None
        # Apply the rotation, as a player does for a phone's video.
        return image.rotate(frame.rotation, expand=True) if frame.rotation else image
