"""Errors that a user can act on. An error's class says who is at fault, and sets the exit status."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class EdgenetError(Exception):
    """Something outside the user's files failed: a broker, a process, a processor."""

    exit_status = 1


class InputError(EdgenetError):
    """A file, option or value that the user gave is wrong."""

    exit_status = 2


@contextlib.contextmanager
def needing(extra: str, who: str = "This") -> Iterator[None]:
    """Wraps imports that need an optional extra. A missing package becomes an error that says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f'In a clone of edgenet, run: pip install --prefer-binary ".[{extra}]"'
        raise EdgenetError(f"{who} needs the package {error.name}. {remedy}") from None


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Wraps work that a node may refuse. Any failure, such as a permission or memory error, becomes an EdgenetError."""
    try:
        yield
    except EdgenetError:
        raise
    except Exception as error:
        raise EdgenetError(f"{type(error).__name__}: {error}") from None


OUT_OF_THREADS = "The system allows no more threads. Raise `ulimit -u` or the service's TasksMax, or free some memory."


def is_out_of_threads(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "can't start new thread" in str(error)


def names(items: Iterable[object], limit: int = 6) -> str:
    words = [f"{item:g}" if isinstance(item, float) else str(item) for item in items]
    return ", ".join(words[:limit]) + (f" and {len(words) - limit} more" if len(words) > limit else "")


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a hint for a name that was refused: the closest valid name, or else a list of valid names."""
    by_folded = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(word.lower(), by_folded, n=1, cutoff=0.7):
        return f"Did you mean {by_folded[close[0]]}?"
    return f"Choose from: {names(by_folded.values(), 20)}." if by_folded else "There are none to choose from."
