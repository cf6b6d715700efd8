"""Tracks a classifier's label. A label holds until another is confirmed, or until it has been absent for a while."""

from collections.abc import Iterator, Sequence

from edgenet.bundle.decoding import Size
from edgenet.streams.tracking.tracks import Sighting, Track

# A new label must be on this share of the frames since it first appeared. So two alternating labels change nothing.
LEAST_SHARE = 0.6


class LabelTracker:
    def __init__(self, numbers: Iterator[int], min_score: float, min_stay_s: float, max_gap_s: float) -> None:
        self._numbers, self._min_score, self._min_stay_s, self._max_gap_s = numbers, min_score, min_stay_s, max_gap_s
        self._tracks: dict[str, Track] = {}
        # For each tracked label, the number of frames since it first appeared.
        self._frames: dict[str, int] = {}

    def update(
        self, sightings: Sequence[Sighting], at_s: float, frame_size: Size
    ) -> tuple[Sequence[Track | None], list[Track]]:
        for label, other in self._tracks.items():
            other.misses, self._frames[label] = other.misses + 1, self._frames[label] + 1
        track, has_changed = None, False
        if sightings and (sighting := sightings[0]).score >= self._min_score:
            if not (track := self._tracks.get(sighting.label)):
                track = self._tracks[sighting.label] = Track(next(self._numbers), sighting, at_s)
                self._frames[sighting.label] = 1
            track.see(sighting, at_s, is_sure=True)
            has_changed = not track.is_confirmed and track.has_stayed(self._min_stay_s)
            track.is_confirmed |= has_changed
        ended = [one for one in self._tracks.values() if one is not track and (has_changed or self._is_over(one, at_s))]
        for one in ended:
            del self._tracks[one.label], self._frames[one.label]
        return [track] * len(sightings), ended

    def _is_over(self, track: Track, at_s: float) -> bool:
        if track.is_confirmed:
            return track.misses > 1 and at_s - track.seen_s > self._max_gap_s
        return track.hits < LEAST_SHARE * self._frames[track.label]
