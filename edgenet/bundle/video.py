"""A video file's frames as JPEG files, so that they can be read in any order like a folder's."""

import io
import itertools
import os
import tempfile
from pathlib import Path

from edgenet.errors import InputError, needing

VIDEO_SUFFIXES = (
    ".avi",
    ".mp4",
    ".m4v",
    ".mkv",
    ".mov",
    ".webm",
    ".mpg",
    ".mpeg",
    ".ts",
    ".mjpeg",
    ".mjpg",
    ".h264",
    ".wmv",
    ".flv",
)
MAX_FRAMES, MAX_BYTES = 30_000, 8 << 30
QUALITY = 92


class VideoFrames:
    def __init__(self, path: Path) -> None:
        with needing("video", "A video"):
            import av

            from edgenet.bundle.video_decoder import VideoDecoder, open_video
        self._file, self._places = tempfile.TemporaryFile(), [0]  # noqa: SIM115
        too_long = InputError(
            f"has over {MAX_FRAMES:,} frames, or over {MAX_BYTES >> 30} GiB as JPEG. Cut a part out of it"
        )
        try:
            # Open a file object and allow no protocols, so that a playlist cannot open other files or URLs.
            with path.open("rb") as file, open_video(file, "r", options={"protocol_whitelist": "none"}) as container:
                video = VideoDecoder(container)
                self.fps = float(video.track.average_rate or video.track.guessed_rate or 25)
                if max(video.track.frames, self.fps * (container.duration or 0) / av.time_base) > MAX_FRAMES:
                    raise too_long
                for packet in itertools.chain((one for one in video.packets() if one is not None), [None]):
                    for frame in video.decode(packet) or ():
                        frame.picture(None).save(data := io.BytesIO(), "JPEG", quality=QUALITY)
                        self._places.append(self._places[-1] + self._file.write(data.getvalue()))
                    if len(self) > MAX_FRAMES or self._places[-1] > MAX_BYTES:
                        raise too_long
            if not len(self):
                raise InputError("holds no picture that can be decoded")
        except InputError as error:
            raise InputError(f"{path}: {error}.") from None
        except av.FFmpegError as error:
            if not len(self):  # Otherwise keep the frames so far, as for a recording that was cut off.
                raise InputError(f"{path}: is no video that PyAV can read: {error.strerror}.") from None
        self._file.flush()

    def __len__(self) -> int:
        return len(self._places) - 1

    def read(self, number: int) -> bytes:
        start, end = self._places[number : number + 2]
        return os.pread(self._file.fileno(), end - start, start)
