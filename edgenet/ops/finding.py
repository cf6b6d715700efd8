"""One thing that `edgenet doctor` has found."""

from msgspec import Struct


class Finding(Struct, frozen=True):
    # docs/operating.md lists these.
    kind: str
    # A node, a broker, "this machine" or "the fleet".
    where: str
    problem: str
    remedy: str
