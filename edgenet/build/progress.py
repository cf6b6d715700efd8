"""A build's progress messages and warnings."""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

import rich.progress
from rich.console import Console

T = TypeVar("T")

_console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def say(text: str) -> None:
    _console.print(text)


def escaped(name: str) -> str:
    """Escapes a file name or a label, so that it cannot send control codes to the terminal."""
    return ascii(name)[1:-1]


def say_skipped(picture: str, error: Exception) -> None:
    say(f"Skipping {escaped(picture)}: {error}")


class Notes:
    """Warnings, which are shown as they arise and kept in the bundle."""

    def __init__(self) -> None:
        self.warnings: list[str] = []

    def warn(self, text: str) -> None:
        self.warnings.append(text)
        logging.getLogger("edgenet").warning("%s", text)


def track(steps: Sequence[T], title: str) -> Iterator[T]:
    """Yields the steps. Shows a progress bar on a terminal, or else prints a line every 30 seconds."""
    started = shown = time.monotonic()
    if _console.is_terminal:
        yield from rich.progress.track(steps, title, console=_console, transient=True)
    else:
        for done, step in enumerate(steps):
            if time.monotonic() - shown > 30:
                shown = time.monotonic()
                say(f"{title}: {done / len(steps):.0%} done")
            yield step
    if time.monotonic() - started > 1:
        say(f"{title}: done in {time.monotonic() - started:.0f} s")
