"""How likely each box is to continue each track, by its place, its size and its look.

A cost is a logarithm of odds against the box being a newcomer, so a pair is worth making only under 0. Distances count
in the object's own sizes, so the same figures hold for near and far objects. Times count in seconds.
"""

from collections.abc import Sequence

import numpy as np

from edgenet.bundle.decoding import Size
from edgenet.model.tasks.boxes import Array
from edgenet.streams.tracking.tracks import JITTER, Sighting, Track

# How much likelier a box is to be a known object than a newcomer; and how much less so at the frame's edge.
FAMILIARITY, AT_EDGE = 5.5, 1.5
# The usual change of a box's height and of its width from frame to frame, as logarithms; and in a second.
HEIGHT_CHANGE, WIDTH_CHANGE, CHANGE_PER_S = 0.08, 0.2, 0.1
# A track costs this for each second unseen, up to the second figure; and the third if it would have left the view.
UNSEEN_PER_S, MOST_UNSEEN, GONE = 0.4, 1.5, 3.0
# What it costs that an object has stopped on its way, has turned, or has another label; and a track that may be false.
STOPPED, TURNED, RELABELLED, TENTATIVE = 1.5, 1.8, 2.5, 2.0
# A place that is known to within this variance costs nothing. A vaguer one fits more boxes by chance.
USUAL_VARIANCE = 0.1
# Two looks at this distance say nothing. Each such distance more or less costs or saves the second figure.
USUAL_DISTANCE, LOOKS = 0.1, 4.5
# A box this near to the frame's edge, in its own sizes, may be coming or going.
EDGE = 0.15


def costs_of(
    tracks: Sequence[Track], sightings: Sequence[Sighting], at_s: float, frame_size: Size, max_gap_s: float
) -> Array:
    """A row for each track, and a column for each sighting."""
    boxes = np.array([one.box for one in sightings], float)
    sides = np.maximum(1, boxes[:, 2:] - boxes[:, :2])
    gaps = np.array([at_s - one.seen_s for one in tracks])[:, None]
    misses = np.array([one.misses for one in tracks])[:, None]
    # A parked object that has long been hidden is expected just where it was.
    moved_s = np.where((misses > 1) & (gaps > max_gap_s), 0, gaps)
    places, paths = _places(tracks, (boxes[:, :2] + boxes[:, 2:]) / 2, moved_s)
    costs = places + _sizes(tracks, sides, moved_s) + _looks(tracks, sightings) - FAMILIARITY
    costs += np.minimum(MOST_UNSEEN, UNSEEN_PER_S * gaps) * (misses > 0)
    costs += TENTATIVE * np.array([not one.is_confirmed for one in tracks])[:, None]
    costs += RELABELLED * (np.array([one.label for one in tracks])[:, None] != [one.label for one in sightings])
    to_edge = np.minimum(boxes[:, :2], frame_size - boxes[:, 2:]).min(axis=1)
    costs += AT_EDGE * (to_edge < EDGE * np.sqrt(sides.prod(axis=1))) * (misses > 0)
    ends = np.array([one.place for one in tracks]) + paths
    costs += GONE * ((ends < 0) | (ends > frame_size)).any(axis=1, keepdims=True) * (misses > 0)
    return np.asarray(costs)


def _heavy_tailed(squares: Array) -> Array:
    """About half the squared deviations. A large one costs less than that, as detectors make gross errors."""
    costs: Array = 4 * np.log1p(squares / 6)
    return costs


def _places(tracks: Sequence[Track], centres: Array, gaps: Array) -> tuple[Array, Array]:
    """The cost of each box's place; and how far each track is expected to have gone."""
    sizes = np.array([one.size for one in tracks])[:, None]
    paths = np.array([one.velocity for one in tracks]) * gaps
    variances = np.array([one.variance_after(gap) for one, gap in zip(tracks, gaps[:, 0].tolist(), strict=True)])
    variances = variances[:, None] + JITTER**2
    offsets = centres - np.array([one.place for one in tracks])[:, None]
    along = ((offsets * paths[:, None]).sum(axis=2) / np.maximum((paths**2).sum(axis=1), 1e-9)[:, None]).clip(0, 1)
    went_on, stopped = (
        _heavy_tailed(((offsets - paths[:, None] * share) ** 2).sum(axis=2) / sizes**2 / variances)
        for share in (1.0, along[..., None])
    )
    on_path = np.minimum(went_on, stopped + STOPPED) + np.log(variances / USUAL_VARIANCE)
    # If it has turned, it is no further from its last box than its speed allows.
    variances = 2 * JITTER**2 + (np.array([one.top_speed for one in tracks])[:, None] * gaps / sizes) ** 2
    offsets = centres - np.array([one.last.centre for one in tracks])[:, None]
    turned = _heavy_tailed((offsets**2).sum(axis=2) / sizes**2 / variances) + np.log(variances / USUAL_VARIANCE)
    return np.minimum(on_path, turned + TURNED), paths


def _sizes(tracks: Sequence[Track], sides: Array, gaps: Array) -> Array:
    changes = np.log(sides) - np.log([one.sides for one in tracks])[:, None]
    usual = np.array([WIDTH_CHANGE, HEIGHT_CHANGE]) + CHANGE_PER_S * gaps[..., None]
    return _heavy_tailed(((changes / usual) ** 2).sum(axis=2)) / 2


def _looks(tracks: Sequence[Track], sightings: Sequence[Sighting]) -> Array | float:
    seen = [one.look for one in sightings if one.look is not None]
    if len(seen) < len(sightings):
        return 0.0
    known = np.array([np.zeros_like(seen[0]) if one.look is None else one.look for one in tracks])
    weights = np.outer([one.look_weight for one in tracks], [one.clearness for one in sightings])
    # A light that comes on changes every look at once, which must not end a track that has not been out of sight.
    most = np.array([2.0 if one.misses else 1.0 for one in tracks])[:, None]
    costs: Array = LOOKS * weights * np.minimum((1 - known @ np.array(seen).T) / USUAL_DISTANCE - 1, most)
    return costs
