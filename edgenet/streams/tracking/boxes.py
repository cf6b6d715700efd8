"""Tracks a detector's boxes, by comparing each box with the position that a track's velocity predicts.

The trackers in libraries count frames, and need OpenCV or SciPy. This one uses time, as a loaded node skips frames.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from edgenet.model.tasks.boxes import Array, overlaps
from edgenet.streams.tracking.tracks import Sighting, Track

MAX_TRACKS = 600
# A track is confirmed after CONFIRM_S. An unconfirmed track ends once it has both this many misses and this long a gap.
CONFIRM_S, TENTATIVE_MISSES, TENTATIVE_GAP_S = 0.25, 3, 0.35
# Boxes that overlap by this much are one object under two labels, such as a car and a truck.
SAME_OBJECT_IOU = 0.8
# A parked object that vanishes is probably hidden, as leaving needs movement. Its track gets PARKED_GAPS times the gap.
PARKED_S, PARKED_GAPS = 10.0, 10
# In object sizes: how far a box may be from a track's expected path, how much further for each second unseen, and the
# speed assumed for a new track.
REACH, REACH_PER_S, UNKNOWN_SPEED_PER_S = 0.6, 1.0, 5.0
# A box with another label continues a track only within this distance.
RELABEL_REACH = 0.35


class BoxTracker:
    def __init__(self, numbers: Iterator[int], min_score: float, min_stay_s: float, max_gap_s: float) -> None:
        """Only boxes with `min_score` or more can confirm a track. A weaker box still continues a track."""
        self._numbers, self._min_score, self._max_gap_s = numbers, min_score, max_gap_s
        self._confirm_s = min(CONFIRM_S, min_stay_s)
        self._tracks: list[Track] = []

    def update(self, sightings: Sequence[Sighting], at_s: float) -> tuple[Sequence[Track | None], list[Track]]:
        firsts = _first_of_each(sightings)
        distinct = sorted(set(firsts))
        matched = self._match([sightings[place] for place in distinct], at_s)
        for track in self._tracks:
            track.misses += 1
        found: dict[int, Track] = {}
        for turn, place in enumerate(distinct):
            sighting = sightings[place]
            if turn not in matched and len(self._tracks) < MAX_TRACKS:
                matched[turn] = Track(next(self._numbers), sighting, at_s)
                self._tracks.append(matched[turn])
            if turn in matched:
                found[place] = track = matched[turn]
                is_news = sighting.is_confirmed or not track.sure_hits
                track.see(sighting, at_s, is_news and sighting.score >= self._min_score)
                track.is_confirmed = track.has_stayed(self._confirm_s)
        ended = [track for track in self._tracks if self._is_over(track, at_s - track.seen_s)]
        self._tracks = [track for track in self._tracks if track not in ended]
        return [found.get(first) for first in firsts], ended

    def _is_over(self, track: Track, gap_s: float) -> bool:
        if not track.is_confirmed:
            return track.misses >= TENTATIVE_MISSES and gap_s >= TENTATIVE_GAP_S
        is_parked = track.seen_s - track.moved_s >= PARKED_S
        return track.misses > 1 and gap_s > self._max_gap_s * (PARKED_GAPS if is_parked else 1)

    def _match(self, sightings: Sequence[Sighting], at_s: float) -> dict[int, Track]:
        """Returns the matched track for each sighting's index. Matches greedily, the lowest cost first."""
        if not (sightings and self._tracks):
            return {}
        costs, matched = self._costs(sightings, at_s), {}
        while np.isfinite(costs.min()):
            row, column = np.unravel_index(costs.argmin(), costs.shape)
            matched[int(column)] = self._tracks[row]
            costs[row], costs[:, column] = np.inf, np.inf
        return matched

    def _costs(self, sightings: Sequence[Sighting], at_s: float) -> Array:
        """Returns a row for each track and a column for each sighting. An impossible match costs infinity."""
        tracks = self._tracks
        gaps, is_new, is_confirmed, is_long_hidden, own_sizes = np.array(
            [
                (
                    at_s - one.seen_s,
                    one.hits == 1,
                    one.is_confirmed,
                    one.misses > 1 and at_s - one.seen_s > self._max_gap_s,
                    one.last.size,
                )
                for one in tracks
            ]
        ).T[..., None]
        sizes, velocities = np.array([one.size for one in sightings]), np.array([one.velocity for one in tracks])
        unit, growth = np.sqrt(own_sizes * sizes), np.abs(np.log(sizes / own_sizes))
        offsets = np.array([one.centre for one in sightings]) - np.array([one.last.centre for one in tracks])[:, None]
        paths = (velocities * gaps * (1 - is_long_hidden))[:, None]
        # While an object was hidden, it may have stopped anywhere along its path.
        along = ((offsets * paths).sum(axis=2) / np.maximum((paths**2).sum(axis=2), 1e-9)).clip(0, 1)
        from_path, from_end = (
            np.linalg.norm(offsets - paths * share, axis=2) / unit for share in (along[..., None], 1)
        )
        speeds = np.where(is_new, UNKNOWN_SPEED_PER_S, np.linalg.norm(velocities, axis=1)[:, None] / own_sizes)
        reach = REACH + (1 - is_long_hidden) * (REACH_PER_S * np.minimum(gaps, 1.5) + speeds * np.minimum(gaps, 0.4))
        is_relabelled = np.array([one.label for one in tracks])[:, None] != np.array([one.label for one in sightings])
        is_possible = np.where(
            is_relabelled, from_end + growth < RELABEL_REACH, (from_path < reach) & (growth < 0.7 + gaps / 2)
        )
        # Among equal matches, prefer the track that was seen last, and prefer a confirmed track.
        costs = (
            (from_path + from_end) / 2 + growth + 0.3 * (is_relabelled + 1 - is_confirmed) + 0.2 * np.minimum(gaps, 1)
        )
        return np.where(is_possible, costs, np.inf)


def _first_of_each(sightings: Sequence[Sighting]) -> list[int]:
    """Returns, for each sighting, the index of the first sighting that shows the same object."""
    boxes, firsts = np.array([one.box for one in sightings], float).reshape(-1, 4), list[int]()
    for place, is_same in enumerate(overlaps(boxes, boxes) >= SAME_OBJECT_IOU):
        earlier = (
            at for at in np.flatnonzero(is_same[:place]).tolist() if sightings[at].label != sightings[place].label
        )
        firsts.append(next((firsts[at] for at in earlier), place))
    return firsts
