"""Finds the picture files of a folder tree as they change: at once by change notices, and by repeated scans.

A scan finds what gives no notice, such as an upload to a network mount. It runs in slices, so notices never wait long.
"""

import math
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from edgenet.agent.readers.folder_notices import FolderNotices
from edgenet.bundle.inputs import HEIC_SUFFIXES, SUFFIXES, is_hidden
from edgenet.clock import now_ms

SLICE_MS = 100.0
# The pause after a scan is a multiple of the scan's duration. The larger factor applies if notices cover the tree.
MIN_PAUSE_MS, PAUSE_FACTOR, PAUSE_FACTOR_WITH_NOTICES = 200.0, 10, 100

# A file's time of change in nanoseconds, and its size.
Stamp = tuple[int, int]


def stamp_of(status: os.stat_result) -> Stamp:
    """Wraps the time into SQLite's integer range, which ends in the year 2262. A Windows file may date from 1601."""
    return status.st_mtime_ns % 2**63, status.st_size


@dataclass
class Look:
    # The pictures that were checked, changed or not, by their paths in the tree. None means that the file has gone.
    stamps: dict[str, Stamp | None] = field(default_factory=dict)
    # All pictures in the tree, if a full scan has just ended. Otherwise None.
    all_names: set[str] | None = None


@dataclass
class _Scan:
    steps: Iterator[tuple[str, Stamp]]
    pictures: set[str] = field(default_factory=set)
    folders: set[str] = field(default_factory=set)
    took_ms: float = 0.0


class FolderWatch:
    def __init__(self, root: str, on_unreadable: Callable[[str, OSError], None]) -> None:
        """`on_unreadable` is called for each subfolder or file that is skipped because of an error."""
        self._root, self._on_unreadable = root, on_unreadable
        self._notices = FolderNotices()
        self._scan: _Scan | None = None
        self._scan_due_ms = 0.0
        # The root's device and inode, which change when a disk is mounted there.
        self._root_identity: tuple[int, int] | None = None
        self._is_covered_by_notices = False
        # The scans of subfolders that have just appeared.
        self._subfolder_scans: dict[str, Iterator[tuple[str, Stamp]]] = {}

    @property
    def is_scanning(self) -> bool:
        return bool(self._scan or self._subfolder_scans)

    def rescan(self) -> None:
        """The next look starts a new scan of the whole tree."""
        self._scan, self._scan_due_ms = None, 0.0

    def look(self) -> Look:
        """Raises OSError if the root cannot be read."""
        try:
            root = os.stat(self._root)
            if (identity := (root.st_dev, root.st_ino)) != self._root_identity:
                self._root_identity = identity
                self.rescan()
            look = Look()
            self._follow_notices(look)
            self._scan_subfolders(look)
            self._scan_tree(look)
            return look
        except OSError:
            self.rescan()
            raise

    def close(self) -> None:
        self._notices.close()

    def _follow_notices(self, look: Look) -> None:
        notices = self._notices.read()
        if notices.are_incomplete:
            # A scan that is under way goes on, because a restart at each overflow might never reach the end.
            self._scan_due_ms = 0.0
        for name in notices.names:
            if is_hidden(name):
                continue
            try:
                status = os.stat(os.path.join(self._root, name))
            except OSError:
                if _is_picture(name):
                    look.stamps[name] = None
                continue
            if stat.S_ISDIR(status.st_mode):
                self._subfolder_scans[name] = self._walk(f"{name}/")
            elif _is_picture(name):
                look.stamps[name] = stamp_of(status)

    def _scan_subfolders(self, look: Look) -> None:
        until_ms = now_ms() + SLICE_MS
        for name, steps in list(self._subfolder_scans.items()):
            if not _advance(steps, look, until_ms):
                return
            del self._subfolder_scans[name]

    def _scan_tree(self, look: Look) -> None:
        started_ms = now_ms()
        if not self._scan and started_ms >= self._scan_due_ms:
            self._scan, self._scan_due_ms = _Scan(self._walk("")), math.inf
            self._is_covered_by_notices = True
        if not (scan := self._scan):
            return
        has_ended = _advance(scan.steps, look, started_ms + SLICE_MS)
        scan.pictures.update(name for name, stamp in look.stamps.items() if stamp)
        scan.took_ms += now_ms() - started_ms
        if has_ended:
            look.all_names, self._scan = scan.pictures, None
            self._notices.keep_only(scan.folders)
            factor = PAUSE_FACTOR_WITH_NOTICES if self._is_covered_by_notices else PAUSE_FACTOR
            self._scan_due_ms = min(self._scan_due_ms, now_ms() + max(MIN_PAUSE_MS, factor * scan.took_ms))

    def _walk(self, top: str) -> Iterator[tuple[str, Stamp]]:
        """Yields each picture below `top`, which is empty or ends in a slash. Each folder is watched from then on."""
        prefixes = [top]
        while prefixes:
            prefix = prefixes.pop()
            try:
                for entry in self._entries(prefix):
                    try:
                        if entry.is_dir():
                            prefixes.append(f"{prefix}{entry.name}/")
                        elif _is_picture(entry.name):
                            yield prefix + entry.name, stamp_of(entry.stat())
                    except OSError as error:
                        self._pass_over(prefix + entry.name, error)
            except OSError as error:
                if not prefix:
                    raise
                self._pass_over(prefix[:-1], error)

    def _entries(self, prefix: str) -> Iterator[os.DirEntry[str]]:
        folder = os.path.join(self._root, prefix[:-1])
        if prefix and self._is_link_upwards(prefix):
            return
        # The watch comes before the listing, so no file can arrive unnoticed between the two.
        if not self._notices.watch(folder, prefix, os.stat(folder).st_dev) and self._is_covered_by_notices:
            self._is_covered_by_notices = False
            if not self._scan:  # The current long pause assumed that notices cover the tree.
                self.rescan()
        if self._scan:
            self._scan.folders.add(prefix)
        with os.scandir(folder) as entries:
            yield from (entry for entry in entries if not is_hidden(entry.name))

    def _is_link_upwards(self, prefix: str) -> bool:
        """Whether the folder is a link to one of its own parents. A walk that followed such a link would never end."""
        folder = Path(self._root, prefix)
        return any(folder.samefile(Path(self._root, parent)) for parent in Path(prefix).parents)

    def _pass_over(self, name: str, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            self._on_unreadable(name, error)


def _advance(steps: Iterator[tuple[str, Stamp]], look: Look, until_ms: float) -> bool:
    """Returns True if the scan has ended."""
    for name, stamp in steps:
        look.stamps[name] = stamp
        if now_ms() > until_ms:
            return False
    return True


def _is_picture(name: str) -> bool:
    return name.lower().endswith(SUFFIXES + HEIC_SUFFIXES)
