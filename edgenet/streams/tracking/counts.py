"""How many events are open on a stream, for each label and in each zone."""

from collections import Counter
from collections.abc import Collection, Sequence

from edgenet.bundle.labels import is_among
from edgenet.fabric.topology.schema import Events
from edgenet.fabric.wire.events import Counts, Event, StreamCounts


def counts_of(events: Collection[Event], keys: Events, is_up: bool) -> StreamCounts:
    zones = {name: [one for one in events if name in one.zones] for name in keys.zones}
    inside = {name: Counts(count=len(own), labels=_by_label(own, keys.labels)) for name, own in zones.items()}
    return StreamCounts(count=len(events), labels=_by_label(events, keys.labels), is_up=is_up, zones=inside)


def _by_label(events: Collection[Event], wanted: Sequence[str]) -> dict[str, int]:
    """Counts events by label. If labels are wanted, lists exactly those, as the file spells them, even with 0."""
    own = {label: sum(is_among(one.label, [label]) for one in events) for label in wanted}
    return own or dict(Counter(one.label for one in events))
