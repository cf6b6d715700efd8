"""The topics of protocol v1. The level after the fleet's name is always the node that the topic belongs to."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal[
    "input", "offer", "accepted", "results", "status", "state", "work", "edge", "answer", "control", "experiment"
]
# Stands where a node's name would, for an operator.
OPERATOR = "_control"


class Address(NamedTuple):
    node: str
    kind: str
    # The receiver's name, or an input's id, which may itself hold slashes.
    rest: str


@dataclass(frozen=True)
class Topics:
    fleet: str

    def of(self, node: str, kind: Kind, rest: str = "") -> str:
        return f"edgenet/v1/{self.fleet}/{node}/{kind}" + (f"/{rest}" if rest else "")

    def parse(self, topic: str) -> Address | None:
        levels = topic.split("/", 5)
        if len(levels) < 5 or levels[:3] != ["edgenet", "v1", self.fleet]:
            return None
        return Address(levels[3], levels[4], levels[5] if len(levels) > 5 else "")
