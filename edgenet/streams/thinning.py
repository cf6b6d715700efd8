"""Holds a stream to its `max_fps`."""

import math


class Thinning:
    def __init__(self, max_fps: float | None) -> None:
        self.max_fps = max_fps
        # By camera.
        self._due_ms: dict[str, float] = {}

    def restart(self) -> None:
        """The frames' times start again."""
        self._due_ms.clear()

    def is_due(self, camera: str, clock_ms: float) -> bool:
        """Frames jitter, so one may be a little early, and the next is then due that much later."""
        if not self.max_fps:
            return True
        due_ms, gap_ms = self._due_ms.get(camera, -math.inf), 1000 / self.max_fps
        return not due_ms - 2 * gap_ms < clock_ms < due_ms - gap_ms / 4

    def is_too_soon(self, camera: str, clock_ms: float) -> bool:
        """A frame that is not too soon counts as taken."""
        if not self.is_due(camera, clock_ms):
            return True
        if self.max_fps:
            due_ms, gap_ms = self._due_ms.get(camera, -math.inf), 1000 / self.max_fps
            self._due_ms[camera] = (due_ms if abs(clock_ms - due_ms) < gap_ms else clock_ms) + gap_ms
        return False

    def may_take(self, clock_ms: float, frame_ms: float) -> bool:
        """For frames that come out of order, `frame_ms` apart. One frame in each of the stream's gaps is chosen."""
        if not self.max_fps:
            return True
        gap_ms, middle_ms = 1000 / self.max_fps, clock_ms + frame_ms / 4
        return middle_ms // gap_ms != (middle_ms - frame_ms) // gap_ms
