"""Turns SIGINT and SIGTERM into KeyboardInterrupt: one for each wish to stop, and never a traceback."""

import signal
import sys
import time

# Signals that come so close together are one wish. A second interrupt would land in the clean-up after the first.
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
        """An interrupt that lands in a finaliser, as many do during imports, would be printed and then lost."""
        if what.exc_type is KeyboardInterrupt:
            signal.signal(signal.SIGALRM, self._interrupt)
            signal.setitimer(signal.ITIMER_REAL, 1.5 * TOGETHER_S)
        else:
            self._report_unraisable(what)

    def has_caused(self, error: BaseException | None) -> bool:
        """A compiled module that is interrupted as it loads raises an error of its own, often with no trace of why."""
        while self._last is not None and error is not None:
            if isinstance(error, ImportError | SystemError) or isinstance(error.__cause__, KeyboardInterrupt):
                return True
            error = error.__context__
        return False

    def close(self) -> None:
        """The command has ended, so there is nothing left to end in good order."""
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number in _SIGNALS:
            signal.signal(
                number, signal.SIG_IGN if self._last and time.monotonic() - self._last < 1 else signal.SIG_DFL
            )
