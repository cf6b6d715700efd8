"""Turns SIGINT and SIGTERM into one KeyboardInterrupt for each request to stop, and never into a traceback."""

import signal
import sys
import time

# Signals this close together count as one. A second interrupt would break into the clean-up after the first.
TOGETHER_S = 0.1

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupts:
    def __init__(self) -> None:
        self._last: float | None = None
        for number in _SIGNALS:
            signal.signal(number, self._interrupt)
        self._report_unraisable, sys.unraisablehook = sys.unraisablehook, self._on_unraisable

    def _interrupt(self, *_: object) -> None:
        if self._last is None or time.monotonic() - self._last > TOGETHER_S:
            self._last = time.monotonic()
            raise KeyboardInterrupt

    def _on_unraisable(self, what: "sys.UnraisableHookArgs") -> None:
        """Raises an interrupt again if it hit a finaliser, as is common in imports. Python would only print it."""
        if what.exc_type is KeyboardInterrupt:
            signal.signal(signal.SIGALRM, self._interrupt)
            signal.setitimer(signal.ITIMER_REAL, 1.5 * TOGETHER_S)
        else:
            self._report_unraisable(what)

    def has_caused(self, error: BaseException | None) -> bool:
        """Whether an interrupt caused the error. An interrupted compiled module raises its own error as it loads."""
        while self._last is not None and error is not None:
            if isinstance(error, ImportError | SystemError) or isinstance(error.__cause__, KeyboardInterrupt):
                return True
            error = error.__context__
        return False

    def close(self) -> None:
        """Stops raising KeyboardInterrupt, because the command has ended and has nothing left to clean up."""
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number in _SIGNALS:
            signal.signal(
                number, signal.SIG_IGN if self._last and time.monotonic() - self._last < 1 else signal.SIG_DFL
            )
