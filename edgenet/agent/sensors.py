"""Reads a board's GPU load and power on every JetPack. A missing or unreadable sensor gives None."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path("/")
# Power rails that feed the whole board. The AGX boards have no such rail, so their other rails are summed.
TOTAL_RAILS = ("VDD_IN", "POM_5V_IN", "VIN")
# Left out of that sum. The AGX Orin reports its memory's rail both separately and as part of another rail.
INNER_RAILS = ("VDDQ_VDD2_1V8AO", "NC")
_GPU_NAMES = ("gpu", "gp10b", "gv11b", "ga10b")
_UNREADABLE = (OSError, ValueError)


def gpu_percent() -> float | None:
    for device in ROOT.glob("sys/class/devfreq/*"):
        with contextlib.suppress(*_UNREADABLE):
            if device.name.endswith(_GPU_NAMES):
                return int((device / "device" / "load").read_text()) / 10
    if nvml := _nvml():
        with contextlib.suppress(nvml.NVMLError):
            return float(nvml.nvmlDeviceGetUtilizationRates(nvml.nvmlDeviceGetHandleByIndex(0)).gpu)
    return None


@functools.cache
def _nvml() -> Any:
    """Returns NVIDIA's management library, or None. JetPack 7 and a server's card report their load through it."""
    if (ROOT / "dev" / "nvidiactl").exists():
        import pynvml

        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            return pynvml
    return None


def power_w() -> float | None:
    rails = dict(_rails())
    total = next((rails[name] for name in TOTAL_RAILS if name in rails), None)
    if total is None and rails:
        total = sum(watts for name, watts in rails.items() if name not in INNER_RAILS)
    return None if total is None else round(total, 3)


def _rails() -> Iterator[tuple[str, float]]:
    drivers = ROOT / "sys/bus/i2c/drivers"
    for name in drivers.glob("ina3221x/*/iio:device*/rail_name_*"):  # JetPack 4, in mW.
        with contextlib.suppress(*_UNREADABLE):
            yield name.read_text().strip(), int(name.with_name(f"in_power{name.name[-1]}_input").read_text()) / 1e3
    for label in drivers.glob("ina3221/*/hwmon/hwmon*/in[1-3]_label"):  # In mV and mA.
        with contextlib.suppress(*_UNREADABLE):
            volts, amperes = (
                int(label.with_name(f"{kind}{label.name[2]}_input").read_text()) for kind in ("in", "curr")
            )
            yield label.read_text().strip(), volts * amperes / 1e6
    for power in drivers.glob("ina238/*/hwmon/hwmon*/power1_input"):  # JetPack 7, in µW.
        with contextlib.suppress(*_UNREADABLE):
            yield "VIN", int(power.read_text()) / 1e6
