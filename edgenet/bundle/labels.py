"""Finds the label that a class folder, or a cell of a table, stands for."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

_NUMBER = re.compile(r"0*(\d+?)(?:[.,]0+)?")


def fold_label(text: str) -> str:
    """Normalises a label, so that `Ankle boot` equals `ankle-boot` and `ANKLE_BOOT`. Accents become NFC."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", text)).strip().casefold()


def is_among(label: str, wanted: Sequence[str]) -> bool:
    """Whether the label is wanted. `tench` also matches `tench, Tinca tinca`. An empty `wanted` matches all."""
    return not wanted or not {fold_label(label), fold_label(label.partition(",")[0])}.isdisjoint(
        map(fold_label, wanted)
    )


def plain_number(text: str) -> str:
    """`007` and a spreadsheet's `7.0` are `7`. Any other text stays as it is."""
    return found[1] if len(text) < 100 and (found := _NUMBER.fullmatch(text)) else text


class LabelIndex:
    def __init__(self, names: Sequence[str], ids: Sequence[str] = ()) -> None:
        """`ids` are empty, or one for each name, such as ImageNet's `n01440764`."""
        self.names, self.ids = names, ids
        self._by_name: defaultdict[str, list[int]] = defaultdict(list)
        self._by_first_name: defaultdict[str, list[int]] = defaultdict(list)
        for place, name in enumerate(names):
            self._by_name[fold_label(name)].append(place)
            self._by_first_name[fold_label(name.partition(",")[0])].append(place)
        self._by_id = {plain_number(fold_label(one)): [place] for place, one in enumerate(ids)}

    def by_name(self, text: str) -> list[int]:
        """`tench` also finds `tench, Tinca tinca`."""
        return self._by_name.get(folded := fold_label(text)) or self._by_first_name.get(folded, [])

    def find(self, text: str) -> list[int]:
        """Returns the indices of the labels that match by name, by id, or by both as in `n02085620-Chihuahua`."""
        folded = fold_label(text)
        id, *rest = re.split(r"[ .]+", folded, maxsplit=1)
        both = [place for place in self._by_id.get(plain_number(id), []) if rest and place in self.by_name(rest[0])]
        return self._by_name.get(folded) or self._by_id.get(plain_number(folded)) or both or self.by_name(text)

    def find_or_count(self, text: str) -> list[int]:
        """Like `find`. If the labels have no ids, a number may also be an output's index, counted from 0."""
        number = plain_number(text)
        is_place = not self.ids and number.isdecimal() and len(number) < 10 and int(number) < len(self.names)
        return self.find(text) or ([int(number)] if is_place else [])
