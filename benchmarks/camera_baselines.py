"""What a user could set up in place of a camera's early exits. Each way gives boxes, in shares of the frame."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFilter
from scipy import ndimage

from edgenet.bundle.mosaic import Mosaic, Tile
from edgenet.bundle.video_decoder import VideoFrame
from edgenet.model.engine.stages import Engine
from edgenet.model.tasks.boxes import Array, overlaps, shares_inside, table_of
from edgenet.streams.gate.following import FollowedBox, Follower
from edgenet.streams.gate.merging import edges_of

NO_BOXES = np.zeros((0, 6))


def whole_frame(engine: Engine, frame: VideoFrame) -> Array:
    """One turn of a plain loop."""
    return table_of(engine.run(0, engine.prepare(frame))[1].boxes)


class EveryNth:
    """The detector sees every Nth whole frame. Between its looks, the boxes follow their pixels as edgenet's do."""

    def __init__(self, gap: int) -> None:
        self._gap, self._count, self._boxes, self._last_ms = gap, 0, [], 0.0

    def see(self, frame: VideoFrame, clock_ms: float, detect: Callable[[], Array]) -> Array:
        factor, sides = math.ceil(max(frame.size) / 512), np.array(frame.size * 2)
        follower = Follower(frame.thumbnails(factor)[0], factor)
        if self._count % self._gap:
            follower.follow(self._boxes, (clock_ms - self._last_ms) / 1000)
        else:
            self._boxes = [FollowedBox(int(row[0]), row[1], row[2:] * sides, 1.0) for row in detect()]
            follower.start(self._boxes)
        self._count, self._last_ms = self._count + 1, clock_ms
        kinds = np.array([(one.label, one.score) for one in self._boxes]).reshape(-1, 2)
        return np.column_stack([kinds, (edges_of(self._boxes) / sides).clip(0, 1)])


@dataclass(eq=False)
class _Track:
    # Its label, its score and its edges in pixels.
    row: Array
    seen_ms: float
    moved_ms: float
    rest: Array


class FrigatesMethod:
    """Motion at 100 rows, a square crop around each track and each other movement, and one call for each crop.

    It leaves out Frigate's filters, which only remove boxes, and its grid, which only enlarges crops. Like edgenet, it
    starts with one whole frame.
    """

    LEAST_CROP, PARKED_MS, TRACK_MS = 320, 10_000, 5000

    def __init__(self, engine: Engine, side: int) -> None:
        """Each crop is resized to a square of that `side`."""
        self._engine, self._side, self._tracks, self._background = engine, side, [], None

    def see(self, frame: VideoFrame, now_ms: float) -> Array:
        is_first, motion = self._background is None, self._motion(frame)
        self._tracks = [one for one in self._tracks if now_ms - one.seen_ms < self.TRACK_MS or self._is_parked(one)]
        carried = [
            one
            for one in self._tracks
            if self._is_parked(one)
            and now_ms - one.seen_ms < self.PARKED_MS
            and not overlaps(one.row[None, 2:], motion).any()
        ]
        crops = [(0, 0, *frame.size)] if is_first else []
        around = [(one.row[2:], 1.35) for one in self._tracks if one not in carried] + [(one, 2.0) for one in motion]
        for edges, factor in around:
            if not (shares_inside(edges[None], np.array(crops).reshape(-1, 4)) > 0.99).any():
                crops.append(self._crop(frame, edges, factor))
        found = self._merged(frame, crops)
        self._track(found, carried, now_ms)
        rows = np.array([*found, *(one.row for one in carried if one.seen_ms < now_ms)]).reshape(-1, 6)
        return rows / (1, 1, *frame.size * 2)

    def _is_parked(self, track: _Track) -> bool:
        return track.seen_ms - track.moved_ms >= self.PARKED_MS

    def _motion(self, frame: VideoFrame) -> Array:
        width, scale = round(100 * frame.size[0] / frame.size[1]), frame.size[1] / 100
        grey = Image.fromarray(frame.thumbnails(max(1, int(scale)))[0]).resize((width, 100))
        grey = np.asarray(grey.filter(ImageFilter.GaussianBlur(1)), np.float32)
        low, high = np.percentile(grey, (4, 96))
        grey = 255 * (grey.clip(low, high) - low) / max(1, high - low)
        self._background = grey if self._background is None else self._background
        changed = ndimage.binary_dilation(np.abs(grey - self._background) > 30)
        is_relearning = changed.mean() > 0.8
        self._background = self._background + (0.2 if is_relearning else 0.01) * (grey - self._background)
        labels, _ = ndimage.label(changed & (not is_relearning))
        boxes = [
            (columns.start, rows.start, columns.stop, rows.stop)
            for rows, columns in ndimage.find_objects(labels)
            if changed[rows, columns].sum() > 10
        ]
        return np.array(boxes, float).reshape(-1, 4) * scale

    def _crop(self, frame: VideoFrame, edges: Array, factor: float) -> tuple[int, ...]:
        sides = np.minimum(max(self.LEAST_CROP, factor * max(edges[2:] - edges[:2])), frame.size).astype(int)
        corner = ((edges[:2] + edges[2:] - sides) / 2).clip(0, frame.size - sides).astype(int)
        return (*corner.tolist(), *(corner + sides).tolist())

    def _merged(self, frame: VideoFrame, crops: list[tuple[int, ...]]) -> Array:
        ranked = []
        for crop in crops:
            sides = np.subtract(crop[2:], crop[:2])
            scale = self._side / max(sides)
            mosaic = Mosaic([Tile(frame, crop, (0, 0), tuple((sides * scale).astype(int).tolist()))])
            verdict = self._engine.run(0, self._engine.prepare(mosaic))[1]
            for row in table_of(verdict.boxes):
                row[2:] = row[2:] * (verdict.frame_size * 2) / scale + crop[:2] * 2
                is_cut = ((np.abs(row[2:] - crop) < 4) & (np.array(crop) != (0, 0, *frame.size))).any()
                ranked.append((0.5 if is_cut else 0.5 + row[1], row))
        kept = NO_BOXES
        for _, row in sorted(ranked, key=lambda one: -one[0]):
            if not (overlaps(row[None, 2:], kept[kept[:, 0] == row[0], 2:]) > 0.5).any():
                kept = np.vstack([kept, row])
        areas = (kept[:, 4:] - kept[:, 2:4]).prod(axis=1)
        is_inside = (shares_inside(kept[:, 2:], kept[:, 2:]) > 0.9) & (areas[:, None] < areas)
        return kept[~(is_inside & (kept[:, :1] == kept[:, 0])).any(axis=1)]

    def _track(self, found: Array, carried: list[_Track], now_ms: float) -> None:
        free = list(self._tracks)
        for row in found:
            size = max(row[4:] - row[2:4])
            distances = [np.abs(one.row[2:] - row[2:]).max() if one.row[0] == row[0] else np.inf for one in free]
            if min(distances, default=np.inf) > 1.5 * size:
                self._tracks.append(_Track(row, now_ms, now_ms, row[2:]))
                continue
            track = free.pop(int(np.argmin(distances)))
            track.row, track.seen_ms = row, now_ms
            if overlaps(row[None, 2:], track.rest[None])[0, 0] < 0.6:
                track.rest, track.moved_ms = row[2:], now_ms
        # A parked object that a check has missed is gone.
        self._tracks = [one for one in self._tracks if one in carried or one not in free or not self._is_parked(one)]
