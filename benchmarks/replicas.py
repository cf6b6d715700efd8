"""The best simple alternative, simulated: a copy of the model on each board, with fixed thresholds.

Each picture goes to the board with the least work, which runs it to an exit or skips it if it would be late. The
replicas get edgenet's stages, precision and decoding. They also get what no real ones have: links with no limit, a
dispatcher that knows every queue at once, and for each board the thresholds that turn out best on the very trace.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from harness import LINK_DELAY_MS, ON_TIME_MS, Bench

from edgenet.bundle.inputs import InputSet
from edgenet.bundle.manifest import open_bundle
from edgenet.fabric.topology.schema import Emulate
from edgenet.fabric.wire.experiments import Feed
from edgenet.research.lab.feeds.schedule import Schedule
from edgenet.research.lab.simulator.recording import Recording

Thresholds = tuple[float, ...]


class Replicas:
    def __init__(self, bench: Bench, boards_ms: Sequence[float], **feed: object) -> None:
        """`boards_ms` has each board's time for all stages. The first board has the camera."""
        bundle = open_bundle(bench.bundle)
        manifest, inputs = bundle.manifest, InputSet(Path(bench.pictures), bundle.manifest.labels)
        arrivals = list(Schedule(Feed(inputs=bench.pictures, **feed), manifest, ["cam1"]))
        recording = Recording(bundle, inputs.read)
        records = recording.records(arrival.name for arrival in arrivals)
        said = [(records[one.name].verdicts["raw"], inputs.truth(one.name)) for one in arrivals]
        self._confidence = np.array([[one.confidence for one in exits] for exits, _ in said])
        self._right = np.array([[manifest.labels[one.label] == truth for one in exits] for exits, truth in said])
        self._at_ms = [1000 * arrival.time_s for arrival in arrivals]
        self._decode_ms = np.array([records[arrival.name].decode_ms for arrival in arrivals])
        self._boards_ms, self._shares = boards_ms, np.cumsum(recording.timings.emulated(Emulate(model_ms=1)).stage_ms)
        self._plain_share = plain_share(manifest.about)
        levels = [(level,) * len(manifest.thresholds) for level in np.linspace(0, 1, 11).round(1).tolist()]
        self._candidates = list(dict.fromkeys([*(point.thresholds for point in manifest.frontier), *levels]))

    def plain(self) -> float:
        """With no exits."""
        return self.score([None] * len(self._boards_ms))

    def best_for_all(self, in_turn: bool = False) -> Thresholds:
        return max(self._candidates, key=lambda one: self.score([one] * len(self._boards_ms), in_turn))

    def best(self) -> float:
        """The same thresholds for all boards at first, and then each board's own, one board at a time."""
        count = len(self._boards_ms)
        found = self.score(start := [self.best_for_all()] * count), start
        for board in itertools.chain(range(count), range(count)):
            tried = ([*found[1][:board], one, *found[1][board + 1 :]] for one in self._candidates)
            found = max(found, *((self.score(one), one) for one in tried))
        return found[0]

    def score(self, thresholds: Sequence[Thresholds | None], in_turn: bool = False) -> float:
        """The share of pictures that are answered rightly and on time. `in_turn` deals them out as a broker does."""
        boards = [self._board(number, own) for number, own in enumerate(thresholds)]
        right = 0
        for picture, at_ms in enumerate(self._at_ms):
            board = boards[picture % len(boards)] if in_turn else min(boards, key=lambda one: one.expected_ms(at_ms))
            right += board.take(picture, at_ms)
        return right / len(self._at_ms)

    def _board(self, number: int, thresholds: Thresholds | None) -> "_Board":
        taken = (self._confidence > [*(thresholds or [1.0] * (len(self._shares) - 1)), -1]).argmax(axis=1)
        work_ms = self._boards_ms[number] * self._shares[taken] * (self._plain_share if thresholds is None else 1)
        right = self._right[np.arange(len(taken)), taken]
        return _Board(work_ms + self._decode_ms, right, 4 * LINK_DELAY_MS if number else 0)


class _Board:
    def __init__(self, work_ms: np.ndarray, right: np.ndarray, round_trip_ms: float) -> None:
        self._work_ms, self._right, self._left_ms = work_ms.tolist(), right.tolist(), ON_TIME_MS - round_trip_ms
        self._usual_ms = float(work_ms.mean())
        # It starts a picture only with time for a hard one, so that little work is wasted.
        self._needed_ms = min(float(work_ms.max()), self._left_ms / 2)
        self._ends_ms: deque[float] = deque()

    def expected_ms(self, now_ms: float) -> float:
        while self._ends_ms and self._ends_ms[0] <= now_ms:
            self._ends_ms.popleft()
        is_full = self._ends_ms and self._ends_ms[-1] - now_ms + self._needed_ms > self._left_ms
        return np.inf if is_full else (len(self._ends_ms) + 1) * self._usual_ms

    def take(self, picture: int, now_ms: float) -> bool:
        if self.expected_ms(now_ms) == np.inf:
            return False
        self._ends_ms.append((self._ends_ms[-1] if self._ends_ms else now_ms) + self._work_ms[picture])
        return self._right[picture] and self._ends_ms[-1] - now_ms <= self._left_ms


def plain_share(about: dict) -> float:
    """The time of the network with no heads and no cuts, over that of all stages. It never counts as more."""
    return min(1.0, 1 / about["compute"][-1])
