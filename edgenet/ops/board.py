"""Detects the board, the ONNX Runtime build that suits it, and the settings that block or slow a Jetson's GPU."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from edgenet.agent import sensors

# On JetPack 6, a user must be in both groups to use CUDA.
GROUPS = ("video", "render")
_GPU_DEVICES = ("dev/nvmap", "dev/nvhost-gpu", "dev/nvgpu/igpu*/ctrl", "dev/dri/renderD*")


class JetPack(NamedTuple):
    name: str
    # The Python version of NVIDIA's wheels, if that version is too old for the agent. Otherwise empty.
    old_python: str
    runtime: str


_ZOO = "from the Jetson Zoo page on elinux.org"
_LAB = "from the Jetson AI Lab's package index"
# Keyed by each JetPack's first release of Jetson Linux.
_JETPACKS = {
    (32, 0): JetPack("4.6", "3.6", f"onnxruntime-gpu 1.10 or 1.11 for Python 3.6, {_ZOO}"),
    (34, 0): JetPack("5", "3.8", f"onnxruntime-gpu 1.15 to 1.17 for Python 3.8, {_ZOO}; and numpy 1.23.5"),
    (36, 0): JetPack("6.0", "", f'onnxruntime-gpu 1.17 or 1.19 for cuDNN 8, {_ZOO}; and "numpy<2"'),
    (36, 4): JetPack(
        "6.1 or 6.2", "", f'onnxruntime-gpu 1.23 or 1.24, {_LAB} for JetPack 6 and CUDA 12.6; and "numpy<2"'
    ),
    (38, 0): JetPack("7", "", f"onnxruntime-gpu 1.24 or later, {_LAB} for CUDA 13. PyPI's own has no TensorRT"),
}


@dataclass(frozen=True)
class Board:
    # The board's name in its device tree. Empty for a PC.
    model: str
    jetpack: JetPack | None

    def __str__(self) -> str:
        return (self.model or "no Jetson or Pi") + (f", JetPack {self.jetpack.name}" if self.jetpack else "")

    @property
    def runtime(self) -> str:
        return self.jetpack.runtime if self.jetpack else "onnxruntime from PyPI, or onnxruntime-gpu for an NVIDIA card"


def _text(name: str) -> str:
    with contextlib.suppress(OSError):
        return (sensors.ROOT / name).read_text(errors="replace")
    return ""


def this_board() -> Board:
    model, jetpack = _text("proc/device-tree/model").strip("\0\n "), None
    if found := re.search(r"R(\d+) \(release\), REVISION: (\d+)", _text("etc/nv_tegra_release")):
        release = int(found[1]), int(found[2])
        jetpack = _JETPACKS[max((first for first in _JETPACKS if first <= release), default=min(_JETPACKS))]
    return Board(model, jetpack)


def closed_devices() -> Iterator[tuple[str, str]]:
    """The GPU's device files that this user may not open, each with its group."""
    for path in (path for pattern in _GPU_DEVICES for path in sensors.ROOT.glob(pattern)):
        if not os.access(path, os.R_OK | os.W_OK):
            yield f"/{path.relative_to(sensors.ROOT)}", path.group()


def quicker_power_mode() -> tuple[str, str, int] | None:
    """Returns the current power mode's name, and the quickest mode's name and number. None if no mode is quicker."""
    modes = {
        int(id): name
        for id, name in re.findall(r"<\s*POWER_MODEL ID=(\d+) NAME=(\S+?)\s*>", _text("etc/nvpmodel.conf"))
    }
    found = re.search(r"pmode:(\d+)", _text("var/lib/nvpmodel/status"))

    def watts(id: int) -> int:
        stated = re.search(r"(\d+)W", modes[id])
        return 10**6 if "MAXN" in modes[id] else int(stated[1]) if stated else 0

    if not found or int(found[1]) not in modes or watts(best := max(modes, key=watts)) <= watts(int(found[1])):
        return None
    return modes[int(found[1])], modes[best], best
