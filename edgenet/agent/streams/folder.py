"""A watched folder: each picture that appears or changes in it, once it has been written whole."""

import contextlib
from pathlib import Path

from edgenet.agent.streams.reader import Lost, Reader
from edgenet.bundle.inputs import is_input, printable, read_input, walk
from edgenet.clock import now_ms
from edgenet.errors import InputError

# A file counts as whole when it is the same in two looks. A large folder is looked at less often.
LOOK_S, IDLE_SHARE = 0.25, 10

Stamps = dict[str, tuple[int, int]]


class FolderReader(Reader):
    _known: Stamps | None = None

    def read(self) -> None:
        self._is_live, before = bool(self._keys.live), Stamps()
        while True:
            started_ms, found = now_ms(), self._look()
            took_s = (now_ms() - started_ms) / 1000
            known = found if self._known is None else self._known
            self._report("")
            whole = [name for name, stamp in found.items() if known.get(name) != stamp == before.get(name) and stamp[1]]
            self._known = {name: known[name] for name in found if name in known} | {name: found[name] for name in whole}
            for name in sorted(whole, key=lambda name: (found[name][0], name)):
                if self._stopped.is_set():
                    return
                self._take(name)
            before = found
            if self._stopped.wait(max(LOOK_S, IDLE_SHARE * took_s)):
                return

    def _look(self) -> Stamps:
        root, found = Path(self._url), Stamps()
        try:
            for name in filter(is_input, walk(root)):
                with contextlib.suppress(FileNotFoundError):
                    status = (root / name).stat()
                    found[name] = status.st_mtime_ns, status.st_size
        except OSError as error:
            raise Lost(f"the folder cannot be read ({error.strerror})") from None
        return found

    def _take(self, name: str) -> None:
        data, fault = None, None
        try:
            data = read_input(Path(self._url, name))
        except InputError as error:
            fault = error
        self._hand_over(printable(name), data, now_ms(), fault=fault)
