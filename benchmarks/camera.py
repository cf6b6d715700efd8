"""The same test pictures as a camera would send them: as 1080p JPEGs, and as the frames of an H.264 video."""

import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from harness import Bench
from PIL import Image

from edgenet.build.work import fingerprint
from edgenet.bundle.inputs import InputSet
from edgenet.bundle.pictures import open_picture

COUNT, SIZE, FPS = 1000, (1920, 1080), 50
# A picture that is scaled up is smooth. With this much grain, its JPEG is as large as a photograph's.
GRAIN, QUALITY = 3.0, 85


@dataclass(frozen=True)
class Camera:
    # Class folders: of the files as they were, and of the large JPEGs.
    small: Path
    large: Path
    video: Path
    # The picture in each of the video's frames.
    names: list[str]


def camera_for(bench: Bench) -> Camera:
    """Made once, beside the reports."""
    inputs = InputSet(Path(bench.pictures))
    folder = bench.report.parent / f"camera-{fingerprint(bench.pictures, inputs.names)}"
    names = random.Random(0).sample(inputs.names, min(COUNT, len(inputs.names)))
    camera = Camera(folder / "small", folder / "large", folder / "video.mp4", names)
    if not camera.video.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        _write(camera, inputs, draft := folder / "draft.mp4")
        draft.rename(camera.video)
    return camera


def _write(camera: Camera, inputs: InputSet, video: Path) -> None:
    grain = np.random.default_rng(0).normal(0, GRAIN, (SIZE[1], SIZE[0], 1)).round().astype(np.int16)
    with av.open(str(video), "w") as file:
        stream = file.add_stream("libx264", FPS, {"preset": "ultrafast", "crf": "28", "g": str(FPS)})
        stream.width, stream.height = SIZE
        for name in camera.names:
            small, large = camera.small / name, (camera.large / name).with_suffix(".jpg")
            for path in (small, large):
                path.parent.mkdir(parents=True, exist_ok=True)
            small.write_bytes(data := inputs.read(name))
            smooth = open_picture(data).convert("RGB").resize(SIZE, Image.Resampling.BILINEAR)
            pixels = (np.asarray(smooth) + grain).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(large, quality=QUALITY)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode())
