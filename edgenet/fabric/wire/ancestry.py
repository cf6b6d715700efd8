"""Records which earlier changes an operator knew of. The record's size does not grow with the key's history.

A change lists its newest ancestors by id. For older ancestors it has a version vector, whose actors are nodes, because
an operator has no lasting identity. Each change names a witness: one node that got ready for it. A node refuses a
change that does not know of all that the node holds. So a change knows of every earlier one with the same witness.
Only an operator that stalls before it commits can break that rule, and the list of ids still shows that case.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from edgenet.fabric.wire.orders import ANY_WITNESS, MAX_REPLACED, MAX_WITNESSES, Change


def succeeding(parents: Sequence[Change], change: Change) -> Change:
    """Returns `change` with the record that it knew of `parents` and of all their ancestors."""
    revisions: dict[str, int] = {}
    witnessed: dict[str, int] = {}
    for parent in parents:
        revisions |= dict(zip(parent.replaces, parent.replaced_revisions, strict=True))
        revisions[parent.id] = parent.revision
        for witness, revision in (*parent.witnessed.items(), (parent.witness, parent.revision)):
            witnessed[witness] = max(revision, witnessed.get(witness, 0))
    while len(witnessed) > MAX_WITNESSES:
        _, oldest = min((revision, witness) for witness, revision in witnessed.items() if witness != ANY_WITNESS)
        witnessed[ANY_WITNESS] = max(witnessed.pop(oldest), witnessed.get(ANY_WITNESS, 0))
    newest = sorted(revisions, key=revisions.__getitem__)[-MAX_REPLACED:]
    return replace(
        change, replaces=tuple(newest), replaced_revisions=tuple(revisions[id] for id in newest), witnessed=witnessed
    )


def knew_of(later: Change, earlier: Change) -> bool:
    """Whether the operator of `later` knew of `earlier`. Both must be changes to the same key."""
    if earlier.id in later.replaces:
        return True
    if len(later.replaced_revisions) < MAX_REPLACED or earlier.revision > min(later.replaced_revisions):
        return False  # An ancestor as recent as this would still be listed.
    return earlier.revision <= max(later.witnessed.get(earlier.witness, 0), later.witnessed.get(ANY_WITNESS, 0))
