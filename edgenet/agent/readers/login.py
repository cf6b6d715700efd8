"""Paces the tries of a login that a camera refuses.

Hikvision and Dahua cameras lock a client out for 30 minutes after as few as five wrong logins. FFmpeg sends one login
each time that it opens a URL.
"""

import contextlib
import re
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from edgenet.agent.readers.reader import Lost
from edgenet.clock import now_ms

# The waits after a stream's first, second and later refusals. The early tries suit a camera that refuses as it boots.
WAITS_S = (60.0, 600.0, 1800.0)
# The most refusals within the longest wait, over all streams with one host and login, such as a recorder's channels.
MAX_REFUSALS = 3
# How long a stream waits for another stream's login attempt. A refusal comes quickly, but a dead channel is slow.
TURN_S = 3.0


@dataclass(frozen=True)
class _Wait:
    until_ms: float
    # The same moment as a time of day, for messages.
    until: str

    @classmethod
    def of(cls, seconds: float) -> "_Wait":
        return cls(now_ms() + 1000 * seconds, time.strftime("%H:%M:%S %Z", time.localtime(time.time() + seconds)))

    def loss(self, why: str) -> Lost:
        return Lost(f"{why}; the next try is at {self.until}, or at a reload")


class Login:
    """One stream's login at its camera."""

    _all: "weakref.WeakSet[Login]" = weakref.WeakSet()
    _changing = threading.RLock()

    def __init__(self, url: str, stopped: threading.Event) -> None:
        # The user, password and host. A camera counts wrong logins over all its ports.
        self._account = re.sub(r"^\w+://([^/?#]*?)(:\d+)?([/?#].*)?$", r"\1", url)
        self._stopped = stopped
        self._is_in = self._was_ever_in = False
        self._refusals, self._why = 0, ""
        self._wait: _Wait | None = None
        # This stream's refusals that count towards MAX_REFUSALS, each until it expires.
        self._strikes: list[_Wait] = []
        with self._changing:
            self._turn: threading.Lock = next((one._turn for one in self._sharers()), threading.Lock())
            self._all.add(self)

    def _sharers(self) -> list["Login"]:
        """Returns the running streams' logins that use this account, including this login."""
        return [one for one in self._all if one._account == self._account and not one._stopped.is_set()]

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Wraps the opening of the URL. Raises Lost if the login may not be sent yet."""
        has_turn = not self._is_in and self._turn.acquire(timeout=TURN_S)
        try:
            self._require_due()
            yield
            self._accepted()
        finally:
            if has_turn:
                self._turn.release()

    def _require_due(self) -> None:
        with self._changing:
            strikes = [strike for one in self._sharers() for strike in one._strikes if strike.until_ms > now_ms()]
            strikes.sort(key=lambda strike: -strike.until_ms)
            waits = [*strikes[MAX_REFUSALS - 1 :], *filter(None, [self._wait])]
        if waits and (longest := max(waits, key=lambda wait: wait.until_ms)).until_ms > now_ms():
            raise longest.loss(self._why or "the camera refused the same login for another stream")

    def _accepted(self) -> None:
        with self._changing:
            self._is_in = self._was_ever_in = True
            self._refusals, self._why = 0, ""
            for one in self._sharers():
                one._strikes = []

    def refused(self, status: str) -> Lost:
        with self._changing:
            self._is_in, self._why = False, f"the camera refused the login ({status})"
            # If the login works for another stream and never has for this one, the user only lacks this channel.
            if self._was_ever_in or not any(one._is_in for one in self._sharers()):
                self._strikes = [*self._strikes[-MAX_REFUSALS:], _Wait.of(WAITS_S[-1])]
            self._wait = _Wait.of(WAITS_S[min(self._refusals, len(WAITS_S) - 1)])
            self._refusals += 1
            return self._wait.loss(self._why)

    def lost(self) -> None:
        self._is_in = False

    def allow_now(self) -> None:
        with self._changing:
            self._wait, self._strikes = None, []
