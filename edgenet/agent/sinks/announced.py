"""Which entities a node has announced to Home Assistant. Brokers retain each one until the node withdraws it."""

import contextlib
import threading
from collections.abc import Callable, Collection
from pathlib import Path

from edgenet.formats.files import make_lasting_folder, replacing

FILE = "announced.txt"


class Announced:
    """The list is kept in the state folder, so a zone that was renamed between two starts leaves no entity behind."""

    def __init__(self, folder: Path) -> None:
        self._path, self._lock = folder / FILE, threading.Lock()
        self._topics: set[str] = set()
        with contextlib.suppress(OSError, UnicodeDecodeError):
            self._topics = set(self._path.read_text(encoding="utf-8").splitlines())
        self._saved = set(self._topics)

    def add(self, topics: Collection[str]) -> None:
        with self._lock:
            self._topics.update(topics)

    def withdraw(self, is_wanted: Callable[[str], bool], clear: Callable[[str], bool]) -> None:
        """Clears the unwanted topics. `clear` removes a retained message, and returns True if every broker was told."""
        with self._lock:
            self._topics = {topic for topic in self._topics if is_wanted(topic) or not clear(topic)}

    @property
    def has_unsaved(self) -> bool:
        with self._lock:
            return self._topics != self._saved

    def save(self) -> None:
        """Writes the list, and may block on the disk. After a failure, the next call tries again."""
        with self._lock:
            topics = set(self._topics)
        if topics != self._saved:
            with contextlib.suppress(OSError):
                make_lasting_folder(self._path.parent)
                with replacing(self._path) as draft:
                    draft.write_text("".join(f"{topic}\n" for topic in sorted(topics)), encoding="utf-8")
                self._saved = topics
