"""A watched folder: each picture that appears or changes in it gets one result, once it has been written whole."""

import contextlib
import hashlib
import logging
import os
import queue
import sqlite3
from functools import partial
from pathlib import Path

from edgenet.agent.loop import EventLoop
from edgenet.agent.streams.folder_memory import FolderMemory, Stamp, stamp_of
from edgenet.agent.streams.reader import Reader
from edgenet.bundle.decoding import is_whole
from edgenet.bundle.inputs import HEIC_SUFFIXES, SUFFIXES, TooLarge, is_input, printable, read_input, walk
from edgenet.clock import now_ms
from edgenet.errors import InputError

# A file is looked into when it is the same in two looks. A large folder is looked at less often.
LOOK_S, IDLE_SHARE = 0.25, 10
# A file that is no whole picture is taken for an upload that has paused, until it has been the same for so long.
PAUSE_MS = 10_000.0
# After a kill, the pictures that were answered since the last save are answered again.
SAVE_MS = 250.0
# How long a stream that has been stopped waits for the results that are still to come.
LAST_RESULTS_MS = 30_000.0
# How long, after its start, a source that lacks some stages keeps its pictures back for want of a peer that has them.
PEERS_MS = 30_000.0

log = logging.getLogger("edgenet")


class FolderReader(Reader[EventLoop]):
    def read(self) -> None:
        self._is_live, self._saved_ms, self._started_ms = bool(self._keys.live), now_ms(), now_ms()
        # The files that the node has now; and as each ends, its stamp, or None if it is to be taken again.
        self._open: set[str] = set()
        self._ended: queue.SimpleQueue[tuple[str, Stamp | None]] = queue.SimpleQueue()
        # The files that wait, and since when each has had that stamp; and those among them that are not whole.
        self._waiting: dict[str, tuple[Stamp, float]] = {}
        self._unfinished: set[tuple[str, Stamp]] = set()
        self._told: set[str] = set()
        # A local name only, so that a forked child never closes the database.
        with contextlib.closing(self._open_memory()) as memory:
            is_first = True
            while not self._stopped.is_set():
                started_ms, found = now_ms(), self._look()
                took_s = (now_ms() - started_ms) / 1000
                if found is not None:
                    self._take_new(memory, found, is_first)
                    is_first = False
                self._stopped.wait(max(LOOK_S, IDLE_SHARE * took_s))
            self._finish(memory)

    def _open_memory(self) -> FolderMemory:
        digest = hashlib.sha256(os.fsencode(os.path.realpath(self._url))).hexdigest()[:8]
        path = self._state_folder / "folders" / f"{self._name}-{digest}.sqlite"
        try:
            return FolderMemory(path)
        except (OSError, sqlite3.Error) as error:
            self._warn_once(
                f"cannot use {path} ({error}), so it passes over the pictures that are there now, "
                "and forgets its pictures when the agent stops"
            )
            if type(error) is sqlite3.DatabaseError:  # Its subclasses are for a disk that is full, busy or away.
                with contextlib.suppress(OSError):
                    path.replace(path.with_suffix(".damaged"))
            return FolderMemory(None)

    def _look(self) -> dict[str, Stamp] | None:
        root, found = Path(self._url), {}

        def pass_over(error: OSError) -> None:
            if Path(error.filename) == root:
                raise error
            if not isinstance(error, FileNotFoundError):
                self._warn_once(f"passes over {printable(os.path.relpath(error.filename, root))} ({error.strerror})")

        try:
            for name in walk(root, pass_over):
                try:
                    if is_input(name, SUFFIXES + HEIC_SUFFIXES):
                        found[name] = stamp_of(root / name)
                except OSError as error:
                    pass_over(error)
        except OSError as error:
            self._report(f"the folder cannot be read ({error.strerror})")
            return None
        return found

    def _take_new(self, memory: FolderMemory, found: dict[str, Stamp], is_first: bool) -> None:
        if memory.is_new and is_first:  # What lies there before the very first start is left alone.
            memory.add(found)
        memory.keep_only(found)
        self._note_ended(memory, must_save=True)
        self._report("")
        before, at_ms = self._waiting, now_ms()
        new = {name: stamp for name, stamp in found.items() if stamp[1] and not memory.has(name, stamp)}
        self._waiting = {
            name: before[name] if name in before and before[name][0] == stamp else (stamp, at_ms)
            for name, stamp in new.items()
        }
        self._unfinished &= new.items()
        if is_first and new:
            log.info("%s: the stream %s has %d pictures to catch up on.", self._loop.node, self._name, len(new))
        if at_ms < self._started_ms + PEERS_MS and not self._loop.reaches_every_stage():
            return
        for name in sorted(new.keys() - self._open, key=lambda name: (new[name], name)):
            if self._stopped.is_set() or self._loop.is_draining or self._loop.stands_by:
                return
            if self._waiting[name][1] < at_ms:
                self._take(name, *self._waiting[name])
                self._note_ended(memory, must_save=False)

    def _take(self, name: str, stamp: Stamp, since_ms: float) -> None:
        path, is_patient, data, fault = Path(self._url, name), now_ms() - since_ms < PAUSE_MS, None, None
        if is_patient and (name, stamp) in self._unfinished:
            return
        try:
            data = read_input(path)
        except InputError as error:
            fault = error
        try:
            if stamp_of(path) != stamp:
                return
        except OSError:  # It has gone since the look, perhaps with its disk.
            return
        if is_patient and data is None and not isinstance(fault, TooLarge):  # Its rights may yet be set.
            return
        if is_patient and data is not None and not is_whole(data):
            self._unfinished.add((name, stamp))
            return
        self._open.add(name)
        self._hand_over(printable(name), data, now_ms(), fault=fault, on_end=partial(self._on_end, name, stamp))

    def _on_end(self, name: str, stamp: Stamp, is_dealt_with: bool) -> None:
        self._ended.put((name, stamp if is_dealt_with else None))

    def _note_ended(self, memory: FolderMemory, must_save: bool) -> None:
        while not self._ended.empty():
            name, stamp = self._ended.get()
            self._open.discard(name)
            if stamp:
                memory.add({name: stamp})
        if must_save or now_ms() - self._saved_ms >= SAVE_MS:
            self._saved_ms = now_ms()
            try:
                memory.save()
            except sqlite3.Error as error:
                self._warn_once(f"cannot save which pictures it has answered ({error})")

    def _finish(self, memory: FolderMemory) -> None:
        give_up_ms = now_ms() + LAST_RESULTS_MS
        self._note_ended(memory, must_save=True)
        while self._open and now_ms() < give_up_ms:
            with contextlib.suppress(queue.Empty):
                self._ended.put(self._ended.get(timeout=LOOK_S))
            self._note_ended(memory, must_save=True)
        if left := sum(memory.present.get(name) != stamp for name, (stamp, _) in self._waiting.items()):
            log.info("%s: %d pictures of the stream %s wait for its next start.", self._loop.node, left, self._name)

    def _warn_once(self, text: str) -> None:
        if text not in self._told and len(self._told) < 100:
            self._told.add(text)
            log.warning("%s: the stream %s %s.", self._loop.node, self._name, text)
