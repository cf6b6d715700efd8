"""The description of a valid file: in words for a person, and as data for a script."""

from typing import Any, NamedTuple

# The most items that are shown of one list.
SHOWN = 12


class Explanation(NamedTuple):
    facts: dict[str, str]
    data: dict[str, Any]
