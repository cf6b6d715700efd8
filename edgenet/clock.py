"""The monotonic clock, in milliseconds."""

import time


def now_ms() -> float:
    return time.monotonic() * 1000
