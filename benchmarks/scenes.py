"""The footage that `cameras` and `camera_fleet` play, and how boxes are scored on it."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image, ImageDraw

from edgenet.agent.readers.packets import recorded_frames
from edgenet.bundle.video_decoder import VideoFrame
from edgenet.model.tasks.boxes import Array, class_overlaps
from edgenet.streams.thinning import Thinning

QUIET = ("room", "cars-overhead", "canoe", "field-walkers")
BUSY = ("vtest", "highway", "motorway", "campus")
SURE = 0.5
# Where `vtest.avi` lies in the 1080p picture of the scene `far`, and how many of its frames are used.
FAR_CORNER, FAR_FRAMES = (576, 400), 300
LABELS = {"vtest": "PETS09-S2L1", "square": "TUD-Stadtmitte", "far": "PETS09-S2L1"}

# By a frame's number, a row for each box: its label, its score, and its edges in shares of the frame.
Tables = dict[int, Array]


@dataclass(frozen=True)
class Footage:
    data: Path
    # Where the scenes that are made here are kept.
    made: Path

    def path(self, scene: str) -> Path:
        if scene not in ("night", "far"):
            return next(itertools.chain(self.data.glob(f"scenes/{scene}.*"), self.data.glob(f"{scene}.avi")))
        if not (path := self.made / f"{scene}.mp4").exists():
            field = next(self.frames("field-walkers"))[2].picture(None)
            _encode(path, _night(field) if scene == "night" else self._far(field), 2 if scene == "night" else 4)
        return path

    def _far(self, field: Image.Image) -> Iterator[Image.Image]:
        for _, _, frame in itertools.islice(self.frames("vtest"), FAR_FRAMES):
            field.paste(frame.picture(None), FAR_CORNER)
            yield field

    def frames(self, scene: str, fps: float | None = 10) -> Iterator[tuple[int, float, VideoFrame]]:
        """The number, the time and the picture of each frame that a stream with that `max_fps` keeps."""
        return recorded_frames(self.path(scene), Thinning(fps))

    def people(self, scene: str, flag: int = 1) -> Tables:
        """The human labels, where a person has the label 0. The flag 0 marks people who do not count."""
        rows = np.loadtxt(self.data / "scenes/labels" / LABELS[scene] / "gt.txt", delimiter=",")
        rows, size = rows[rows[:, 6] == flag], next(self.frames(scene))[2].size
        corners = rows[:, 2:4] + (FAR_CORNER if scene == "far" else 0)
        edges = np.column_stack([corners, corners + rows[:, 4:6]]) / (size * 2)
        table = np.column_stack([np.zeros(len(rows)), np.ones(len(rows)), edges.clip(0, 1)])
        return {number: table[rows[:, 0] == number + 1] for number in range(1000)}


def _night(field: Image.Image) -> Iterator[Image.Image]:
    """A minute of an empty field in infrared, with a sensor's noise and a clock."""
    dark, rng = 0.5 * np.asarray(field.resize((1280, 720)).convert("L"), np.float32), np.random.default_rng(0)
    for number in range(600):
        noisy = dark + 5 * rng.standard_normal(dark.shape, np.float32)
        image = Image.fromarray(noisy.clip(0, 255).astype(np.uint8))
        ImageDraw.Draw(image).text((20, 15), f"2026-01-09 03:14:{number // 10:02}", 255, font_size=30)
        yield image


def _encode(path: Path, images: Iterable[Image.Image], mbit: int) -> None:
    """As a camera would: H.264 at a fixed bit rate, with a key frame every 2 s and no B-frames."""
    with av.open(str(path), "w") as container:
        track = container.add_stream("libx264", 10, {"preset": "veryfast", "g": "20", "bf": "0"})
        for number, image in enumerate(images):
            if not number:
                (track.width, track.height), track.bit_rate = image.size, mbit * 10**6
            container.mux(track.encode(av.VideoFrame.from_image(image.convert("RGB"))))
        container.mux(track.encode())


def numbered_table(result: dict[str, Any], labels: list[str]) -> tuple[int, Array]:
    """A stream's result as its frame's number and its boxes."""
    rows = [(labels.index(one["label"]), one["confidence"], *one["box"]) for one in result["objects"]]
    return int(result["input"].rpartition("/")[2]), np.array(rows, float).reshape(-1, 6) / (
        1,
        1,
        *result["frame_size"] * 2,
    )


def is_found(wanted: Array, given: Array, iou: float = 0.5) -> Array:
    """For each wanted box, whether a given box of its label is matched with it. The best overlaps are matched first."""
    ratios, found = class_overlaps(wanted, given), np.zeros(len(wanted), bool)
    while ratios.size and ratios.max() >= iou:
        row, column = np.unravel_index(ratios.argmax(), ratios.shape)
        found[row], ratios[row], ratios[:, column] = True, 0, 0
    return found


def count_found(wanted: Tables, given: Tables) -> tuple[int, int]:
    """How many of the sure boxes of `wanted` are in `given` too, at any score; and how many there are."""
    numbers = wanted.keys() & given.keys()
    found = np.concatenate([is_found(wanted[at][wanted[at][:, 1] >= SURE], given[at]) for at in numbers])
    return int(found.sum()), len(found)


def share_found(wanted: Tables, given: Tables) -> float:
    """NaN if there are hardly any boxes to find."""
    found, total = count_found(wanted, given)
    return found / total if total >= 10 else np.nan


def against_labels(
    people: Tables, given: Tables, iou: float, ignored: Tables | None = None
) -> tuple[float, float, float]:
    """The recall, the precision and the F1 of the sure boxes of people. No box on an `ignored` person counts."""
    sure = {at: table[(table[:, 0] == 0) & (table[:, 1] >= SURE)] for at, table in given.items() if at in people}
    if ignored:
        sure = {
            at: table[~is_found(table, ignored[at], iou) | is_found(table, people[at], iou)]
            for at, table in sure.items()
        }
    matched = sum(is_found(people[at], table, iou).sum() for at, table in sure.items())
    true, said = sum(len(people[at]) for at in sure), sum(map(len, sure.values()))
    return matched / true, matched / max(1, said), 2 * matched / (true + said)


def delays_s(plain: Tables, given: Tables, times_ms: dict[int, float]) -> list[tuple[int, float]]:
    """For each new object, its label and the time from its first clear frame to its first box, which may be infinite.

    An object is a chain of the plain loop's boxes that overlap, with gaps of up to a second. It is clear from the first
    of three frames in a row in which it is sure. The objects of the first second are not new.
    """
    numbers, chains, open_chains = sorted(plain.keys() & given.keys()), [], []
    for at in numbers:
        open_chains = [one for one in open_chains if times_ms[at] - times_ms[one[-1][0]] <= 1000]
        free = list(open_chains)
        for row in plain[at]:
            ratios = [_overlap(row, one[-1][1]) for one in free]
            if max(ratios, default=0) < 0.2:
                chains.append(chain := [])
                open_chains.append(chain)
            else:
                chain = free.pop(int(np.argmax(ratios)))
            chain.append((at, row))
    delays, place_of = [], {at: place for place, at in enumerate(numbers)}
    for chain in (one for one in chains if times_ms[one[0][0]] > 1000):
        for start in range(len(chain) - 2):
            three = chain[start : start + 3]
            if place_of[three[2][0]] - place_of[three[0][0]] == 2 and all(row[1] >= SURE for _, row in three):
                seen = (at for at, row in chain[start:] if any(_overlap(row, one) >= 0.3 for one in given[at]))
                delays.append(
                    (int(three[0][1][0]), (times_ms.get(next(seen, -1), np.inf) - times_ms[three[0][0]]) / 1000)
                )
                break
    return delays


def _overlap(one: Array, other: Array) -> float:
    """Under any label, as a car is often a truck too."""
    return float(class_overlaps(np.array([[0, *one[1:]]]), np.array([[0, *other[1:]]]))[0, 0])
