"""The kernel's change notices (inotify) for the folders of one tree. A scan of the tree says which folders to watch."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import psutil
from inotify_simple import INotify, flags

# MODIFY is left out: parallel uploads would fill the kernel's queue with one notice for each write.
_EVENTS = flags.CREATE | flags.CLOSE_WRITE | flags.ATTRIB | flags.MOVED_TO | flags.MOVED_FROM | flags.DELETE


@dataclass
class Notices:
    # Paths within the tree, of the files and folders that may have changed.
    names: set[str] = field(default_factory=set)
    # True if the kernel's queue has overflowed, or a disk was unmounted.
    are_incomplete: bool = False


class FolderNotices:
    def __init__(self) -> None:
        self._inotify: INotify | None = None
        # This fails if the user has no inotify instance left, or the system has no inotify. Scans then find changes.
        with contextlib.suppress(OSError, AttributeError):
            self._inotify = INotify()
        # For each watch, the paths of its folder within the tree. Links can give one folder several paths.
        self._prefixes: defaultdict[int, set[str]] = defaultdict(set)
        self._local_devices = _local_devices()

    def watch(self, folder: str, prefix: str, device: int) -> bool:
        """Returns True if every change in the folder will give a notice. Another machine's writes give none."""
        if self._inotify is None:
            return False
        try:
            self._prefixes[self._inotify.add_watch(folder, _EVENTS | flags.ONLYDIR)].add(prefix)
        except OSError:  # The user's watches have run out, or the folder cannot be read.
            return False
        return device in self._local_devices

    def keep_only(self, prefixes: Collection[str]) -> None:
        """Removes the watches of folders that have left the tree."""
        for watch, own in list(self._prefixes.items()):
            self._prefixes[watch] = {prefix for prefix in own if prefix in prefixes}
            if self._inotify and not self._prefixes[watch]:
                del self._prefixes[watch]
                with contextlib.suppress(OSError):  # The kernel removes the watch of a deleted folder by itself.
                    self._inotify.rm_watch(watch)

    def read(self) -> Notices:
        """Returns the notices since the last call, without waiting."""
        notices = Notices()
        for event in self._inotify.read(timeout=0) if self._inotify else ():
            if event.mask & (flags.Q_OVERFLOW | flags.UNMOUNT):
                notices.are_incomplete = True
            elif event.mask & flags.IGNORED:
                self._prefixes.pop(event.wd, None)
            elif event.name:
                notices.names.update(prefix + event.name for prefix in self._prefixes.get(event.wd, ()))
        return notices

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()


def _local_devices() -> set[int]:
    """Returns the device numbers of the file systems on this machine's own disks."""
    devices = set()
    for partition in psutil.disk_partitions():
        with contextlib.suppress(OSError):
            devices.add(os.stat(partition.mountpoint).st_dev)
    return devices
