"""The board's own figures, for gossip."""

import contextlib
import functools
import time
from pathlib import Path

import psutil

from edgenet.wire.messages import Vitals

THERMAL = Path("/sys/devices/virtual/thermal")


def read_vitals(workers: tuple[int, ...] = ()) -> Vitals:
    """Fresh each second, since reading them takes longer than all the rest of gossip. `workers` are process ids."""
    return _vitals_at(int(time.monotonic()), workers)


@functools.lru_cache(1)
def _vitals_at(_second: int, workers: tuple[int, ...]) -> Vitals:
    resident = psutil.Process().memory_info().rss
    for pid in workers:
        with contextlib.suppress(psutil.Error):
            resident += psutil.Process(pid).memory_info().rss
    return Vitals(
        cpu_percent=psutil.cpu_percent(),
        memory_percent=psutil.virtual_memory().percent,
        process_mb=round(resident / 2**20, 1),
        temperature_c=temperature_c(),
    )


def temperature_c() -> float | None:
    """The hottest zone. A Jetson's power chip does not count, and a zone that is off reads -256 or fails.

    psutil would give up at one that fails, and pass them all over if an SSD has a sensor.
    """
    readings = []
    for zone in THERMAL.glob("thermal_zone*"):
        with contextlib.suppress(OSError, TypeError, ValueError):
            if b"pmic" not in (zone / "type").read_bytes().lower():
                readings.append(int((zone / "temp").read_bytes()) / 1000)
    return max((round(celsius, 1) for celsius in readings if -50 < celsius < 150), default=None)
