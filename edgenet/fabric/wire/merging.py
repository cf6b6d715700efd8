"""Merges standing orders that were made concurrently, so that no confirmed change is lost.

Each key is a multi-value register. A change removes only the changes that its operator knew of. If two changes are left
for one key, the later change is in force. The other change is reported until an operator sets that key again.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from edgenet.fabric.wire.ancestry import knew_of, succeeding
from edgenet.fabric.wire.orders import ANY_WITNESS, Change, DesiredState, Models
from edgenet.formats.tomlfile import key_of

MODEL = "model"


def amended(
    base: DesiredState, wanted: DesiredState, keys: Iterable[str], id: str, revision: int, witness: str = ANY_WITNESS
) -> DesiredState:
    """Returns `base` with the changes that turn it into `wanted`. The `keys` count as changed whatever their values."""
    before, after = values_of(base), values_of(wanted)
    known = _by_key(base.changes)
    for key in {*keys, *(key for key in before | after if before.get(key) != after.get(key))}:
        value = after.get(key, Change(key=key, id="", revision=0))
        known[key] = [succeeding(known[key], replace(value, id=id, revision=revision, witness=witness))]
    return _made_of((change for own in known.values() for change in own), revision, base.inherited)


def merged(one: DesiredState, other: DesiredState) -> DesiredState:
    """The order of the arguments does not matter. A result that differs from the newer one gets a higher revision."""
    older, newer = sorted((one, other), key=lambda state: (state.revision, state.fingerprint))
    if older.is_inherited and older.inherited <= newer.inherited:
        return newer
    by_key = _by_key([*newer.changes, *older.changes])
    kept = [one for own in by_key.values() for one in own if not any(knew_of(change, one) for change in own)]
    joined = _made_of(kept, newer.revision, max(older.inherited, newer.inherited))
    return joined if joined.fingerprint == newer.fingerprint else replace(joined, revision=newer.revision + 1)


def includes(standing: DesiredState, other: DesiredState) -> bool:
    """Whether `other` has nothing to add to `standing`."""
    return merged(standing, other).fingerprint == standing.fingerprint


def overridden(standing: DesiredState) -> Iterator[str]:
    """Yields a sentence for each confirmed change that a concurrent change has overridden."""
    for *losers, winner in _by_key(standing.changes).values():
        for loser in losers:
            if not _is_same(loser, winner):
                yield f"Two operators did not know of each other: {_in_words(winner)} overrides {_in_words(loser)}."


def values_of(standing: DesiredState) -> dict[str, Change]:
    """The value in force for each key, as a change that has no id or revision yet."""
    values = {key_of(text): Change(key=key_of(text), id="", revision=0, setting=text) for text in standing.settings}
    if standing.models != Models() or standing.previous:
        values[MODEL] = Change(key=MODEL, id="", revision=0, models=standing.models, previous=standing.previous)
    return values


def _is_same(one: Change, other: Change) -> bool:
    return (one.setting, one.models) == (other.setting, other.models)


def _by_key(changes: Iterable[Change]) -> defaultdict[str, list[Change]]:
    """Groups the changes by key, without duplicates. The change that is in force is the last of its group."""
    by_key = defaultdict(list)
    for change in sorted(
        {(one.key, one.id): one for one in changes}.values(), key=lambda one: (one.revision, one.id, one.key)
    ):
        by_key[change.key].append(change)
    return by_key


def _made_of(changes: Iterable[Change], revision: int, inherited: int) -> DesiredState:
    by_key = dict(sorted(_by_key(changes).items()))
    in_force = sorted((own[-1] for own in by_key.values()), key=lambda one: (one.revision, one.key))
    standing = DesiredState(
        revision=revision,
        settings=tuple(change.setting for change in in_force if change.setting is not None),
        changes=tuple(change for own in by_key.values() for change in own),
        inherited=inherited,
    )
    if MODEL not in by_key:
        return standing
    *losers, winner = by_key[MODEL]
    previous = next((one.models for one in reversed(losers) if one.models != winner.models), winner.previous)
    return replace(standing, models=winner.models, previous=previous)


def _in_words(change: Change) -> str:
    if change.key != MODEL:
        return f"`{change.setting or f'--reset {change.key}'}`"
    models = [one.model for one in change.models.pushed]
    return f"the push of model {' and '.join(dict.fromkeys(models))}" if models else "a return to the file's model"
