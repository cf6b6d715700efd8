"""Which of a detector's objects may be tracked: not those within a mask, or of a size that their label cannot have."""

from edgenet.bundle.decoding import Size
from edgenet.bundle.labels import is_among
from edgenet.fabric.topology.schema import Events
from edgenet.fabric.wire.results import DetectedObject
from edgenet.streams.tracking.zones import INSET, is_inside


def is_allowed(one: DetectedObject, keys: Events, frame_size: Size) -> bool:
    left, top, right, bottom = (edge / max(1, side) for edge, side in zip(one["box"], frame_size * 2, strict=True))
    feet = min(1 - INSET, max(INSET, (left + right) / 2)), min(1 - INSET, max(INSET, bottom))
    if any(is_inside(feet, mask) for mask in keys.masks.values()):
        return False
    limits = (own for label, own in keys.sizes.items() if is_among(one["label"], [label]))
    return all(own.min_area <= (right - left) * (bottom - top) <= own.max_area for own in limits)
