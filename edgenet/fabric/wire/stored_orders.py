"""Reads standing orders from a node's file or a broker's retained message, and converts those of earlier releases."""

from msgspec.structs import replace

from edgenet.fabric.wire.merging import values_of
from edgenet.fabric.wire.messages import unpack_json
from edgenet.fabric.wire.orders import Change, DesiredState, inherited_id


def unpack_orders(payload: bytes) -> DesiredState:
    return converted(unpack_json(payload, DesiredState))


def converted(stored: DesiredState) -> DesiredState:
    """Converts orders from an earlier release. The result is deterministic, so converted copies do not conflict."""
    if stored.changes:
        return replace(stored, changes=tuple(map(_with_revisions, stored.changes)))
    # Release 0.1.0 stored only the values.
    revision, values = stored.revision, sorted(values_of(stored).items())
    changes = tuple(replace(value, id=inherited_id(revision), revision=revision) for _, value in values)
    return replace(stored, changes=changes, inherited=revision)


def _with_revisions(change: Change) -> Change:
    """Release 0.2.0 stored only the ids of replaced changes. Each gets the highest revision that it can have had."""
    if len(change.replaced_revisions) == len(change.replaces):
        return change
    return replace(change, replaced_revisions=(max(0, change.revision - 1),) * len(change.replaces))
