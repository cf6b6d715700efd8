"""What `simulate --streams --out` writes while it plays: results, snapshots, and videos with their boxes."""

import contextlib
from fractions import Fraction
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image, ImageDraw

from edgenet.bundle.pictures import Picture, shown
from edgenet.errors import InputError, needing
from edgenet.fabric.wire.events import Event
from edgenet.fabric.wire.results import Result, to_json
from edgenet.streams.actions import Frame
from edgenet.streams.tracking.pictures import with_boxes

# The longest side of a video. A smaller frame is enlarged to the second figure, so that its labels can be read.
MOST_SIDE, LEAST_SIDE = 1280, 640
MOTION_COLOUR, REGION_COLOUR = "#ff7ad9", "white"


class StreamFiles(contextlib.ExitStack):
    def __init__(self, folder: Path, with_videos: bool) -> None:
        super().__init__()
        self._folder, self._with_videos = folder, with_videos
        if with_videos:
            with needing("video", "--video"):
                import av  # noqa: F401
        self._results = self.enter_context((folder / "results.jsonl").open("wb"))
        self._videos: dict[str, _Video] = {}

    def add_snapshot(self, event: Event, data: bytes) -> None:
        """It replaces the event's earlier snapshot."""
        (self._folder / "snapshots").mkdir(exist_ok=True)
        (self._folder / "snapshots" / f"{event.id}.jpg").write_bytes(data)

    def add_result(self, result: Result, frame: Frame, picture: object) -> None:
        """`picture` is None for a result that belongs in no video."""
        self._results.write(to_json(result) + b"\n")
        if not self._with_videos or picture is None:
            return
        with contextlib.suppress(InputError):
            image, name = _drawn(cast(Picture, picture), result, frame), f"{result.node}.{result.stream}.mp4"
            if name not in self._videos:
                self._videos[name] = self.enter_context(contextlib.closing(_Video(self._folder / name, image.size)))
            self._videos[name].add(image, frame.clock_ms)


def _drawn(picture: Picture, result: Result, frame: Frame) -> Image.Image:
    with shown(picture, (MOST_SIDE * 9 // 16,) * 2) as (image, size):
        scale = min(max(LEAST_SIDE, max(size)), MOST_SIDE) / max(size)
        # H.264 needs even sides.
        width, height = (2 * max(1, round(scale * side / 2)) for side in size)
        image = image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(image)
    for boxes, colour in (
        ((frame.notes.motion, MOTION_COLOUR), (frame.notes.regions, REGION_COLOUR)) if frame.notes else ()
    ):
        for box in boxes:
            pen.rectangle([scale * edge for edge in box], outline=colour)
    text = f"{result.input}: {result.seen_by or result.label or result.status}"
    pen.text((6, height - 26), text, "white", font_size=18, stroke_width=2, stroke_fill="black")
    return with_boxes(image, result.objects or (), size)


class _Video:
    def __init__(self, path: Path, size: tuple[int, int]) -> None:
        import av

        self._container, self._last_ms = av.open(str(path), "w"), -1
        self._track: Any = self._container.add_stream("h264", options={"preset": "veryfast"})
        self._track.width, self._track.height = size
        self._track.codec_context.time_base = Fraction(1, 1000)

    def add(self, image: Image.Image, clock_ms: float) -> None:
        """A frame whose result came after a later frame's is left out."""
        import av

        if round(clock_ms) > self._last_ms:
            frame: Any = av.VideoFrame.from_ndarray(np.asarray(image))
            frame.pts = self._last_ms = round(clock_ms)
            frame.time_base = Fraction(1, 1000)
            self._container.mux(self._track.encode(frame))

    def close(self) -> None:
        self._container.mux(self._track.encode())
        self._container.close()
