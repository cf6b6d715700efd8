"""What `edgenet graph explore` found: as data, and in words."""

from typing import Any

from msgspec import Struct

from edgenet.errors import names
from edgenet.formats import tomlfile

MAX_SHOWN = 40


class Times(Struct, frozen=True):
    estimated_ms: float
    # None for a cut graph, which cannot be measured on this machine alone.
    measured_ms: float | None

    def __str__(self) -> str:
        measured = "not measured" if self.measured_ms is None else f"{self.measured_ms:,.1f} ms measured"
        return f"{self.estimated_ms:,.1f} ms estimated, {measured}"


class CutWeighed(Struct, frozen=True):
    cut: str
    # The estimate under the chosen mapping. None if the cut would send inputs that must stay on the device.
    estimated_ms: float | None


class Outcome(Struct, frozen=True, kw_only=True):
    format: int = 1
    # None for a CAL network, whose actors fire at rates of their own.
    iterations: int | None
    firings: int
    critical_path_ms: dict[str, float]
    mappings_weighed: int
    given: Times
    chosen: Times
    mapping: dict[str, dict[str, Any]]
    cut: str | None = None
    cuts: list[CutWeighed] = []

    def title(self, name: str) -> str:
        length = f"{self.iterations} iterations" if self.iterations else f"{self.firings:,} firings"
        return f"{name}: {self.mappings_weighed} mappings weighed on a trace of {length}."

    def facts(self) -> dict[str, str]:
        total_ms, mapping = sum(self.critical_path_ms.values()), list(self.mapping.items())[:MAX_SHOWN]
        shares = names(f"{name} {ms / total_ms:.0%}" for name, ms in self.critical_path_ms.items())
        return {
            "Critical path": f"{total_ms:,.1f} ms: {shares}",
            "As given": str(self.given),
            "As chosen": "nothing quicker was found" if self.chosen == self.given else str(self.chosen),
            **{f"  {name}": ", ".join(tomlfile.as_settings(keys)) for name, keys in mapping},
        }
