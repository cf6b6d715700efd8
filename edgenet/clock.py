"""The clock that never jumps."""

import time


def now_ms() -> float:
    return time.monotonic() * 1000
