"""Holds a stream to its `max_fps`."""

import math


class Thinning:
    def __init__(self, max_fps: float | None) -> None:
        self._gap_ms = 1000 / max_fps if max_fps else 0.0
        # By camera.
        self._due_ms: dict[str, float] = {}

    def is_too_soon(self, camera: str, clock_ms: float) -> bool:
        """Frames jitter, so one may be a little early, and the next is then due that much later."""
        if not (gap_ms := self._gap_ms):
            return False
        due_ms = self._due_ms.get(camera, -math.inf)
        if due_ms - 2 * gap_ms < clock_ms < due_ms - gap_ms / 4:
            return True
        self._due_ms[camera] = (due_ms if abs(clock_ms - due_ms) < gap_ms else clock_ms) + gap_ms
        return False
