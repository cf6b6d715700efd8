"""A watched folder gives each picture one result: through restarts, a disk that goes away, and slow uploads."""

import contextlib
import errno
import hashlib
import os
import sqlite3
import threading
from collections import Counter

import inotify_simple
import pytest
from cameras import jpeg
from programs import until
from test_durable import lines_of

import edgenet
from edgenet.agent.control.store import Store
from edgenet.agent.readers import folder
from edgenet.agent.readers.folder_memory import FolderMemory

SOURCE = 'model = "demo"\n[nodes.cam1]\nrole = "source"\nresults_log = "log"\nstreams.ftp.url = "drop"\n'


class Drop:
    def __init__(self, fleet, path):
        self.fleet, self.folder, self._log, self._marks = fleet, path / "drop", path / "log", 0
        self.folder.mkdir()
        fleet.write(SOURCE)

    def put(self, name, data=None):
        (self.folder / name).write_bytes(jpeg("red") if data is None else data)

    def results(self):
        return [(one["input"], one["reason"]) for one in lines_of(self._log) if not one["input"].startswith("mark")]

    def await_watching(self):
        self.fleet.state("cam1", lambda state: not state["streams"]["ftp"]["problem"])

    @property
    def record(self):
        digest = hashlib.sha256(os.fsencode(self.folder.resolve())).hexdigest()[:8]
        return Store(self.fleet.name, "cam1").folder / "folders" / f"ftp-{digest}.sqlite"

    def settle(self):
        """Files are taken oldest first, so when a new one has its result, all that were due have been taken."""
        self._marks += 1
        self.put(name := f"mark{self._marks}.jpg")
        until(lambda: any(one["input"] == name for one in lines_of(self._log)))
        return self.results()


@pytest.fixture
def drop(fleet, tmp_path):
    return Drop(fleet, tmp_path)


def test_each_picture_gets_one_result_through_a_restart_and_those_from_before_the_first_start_none(drop):
    drop.put("old.jpg")
    words = ["--set", "emulate.model_ms=20"]
    (agent,) = drop.fleet.start("cam1", words=words)
    drop.await_watching()
    for name in (names := [f"{number}.jpg" for number in range(400)]):
        drop.put(name)
    until(lambda: len(drop.results()) > 5)
    assert drop.fleet.programs.interrupt(agent) == 0
    assert f"{400 - len(drop.results())} pictures of the stream ftp wait for its next start" in agent.said()
    drop.put("meanwhile.jpg")
    with edgenet.Agent(drop.fleet.file):
        drop.settle()
    assert Counter(drop.results()) == Counter((name, None) for name in (*names, "meanwhile.jpg"))


def test_a_picture_that_is_being_read_as_the_agent_stops_gets_its_one_result_after_the_restart(drop, monkeypatch):
    def read_and_stop(path, real=folder.read_input):
        loop.drain()
        return real(path)

    with monkeypatch.context() as patch, edgenet.Agent(drop.fleet.file) as agent:
        loop = agent._node.loop
        drop.await_watching()
        patch.setattr(folder, "read_input", read_and_stop)
        drop.put("a.jpg")
        until(lambda: loop.state().draining and agent._node._streams.states()["ftp"].frames)
    with edgenet.Agent(drop.fleet.file):
        assert drop.settle() == [("a.jpg", None)]


def test_the_count_at_a_stop_includes_pictures_that_came_while_the_stream_was_busy(drop, monkeypatch, caplog):
    def read_and_stop(path, real=folder.read_input):
        for name in ("b.jpg", "c.jpg"):
            drop.put(name)
        agent._node.loop.drain()
        return real(path)

    caplog.set_level("INFO", "edgenet")
    monkeypatch.setattr(folder, "read_input", read_and_stop)
    with edgenet.Agent(drop.fleet.file) as agent:
        drop.await_watching()
        drop.put("a.jpg")
        until(lambda: agent._node.loop.is_draining)
    assert "cam1: 3 pictures of the stream ftp wait" in caplog.text


@pytest.fixture
def no_second_scan(monkeypatch):
    """As in a very large folder."""
    monkeypatch.setattr("edgenet.agent.readers.folder_watch.MIN_PAUSE_MS", 1e9)


def test_new_pictures_are_found_without_a_scan_of_the_old(drop, tmp_path, monkeypatch, no_second_scan):
    def scandir(path, real=os.scandir):
        listed.append(os.path.basename(path))
        return real(path)

    listed = []
    monkeypatch.setattr(os, "scandir", scandir)
    for one in (drop.folder / "old", tmp_path / "moved" / "deep", tmp_path / "linked"):
        one.mkdir(parents=True)
    (drop.folder / "link").symlink_to(tmp_path / "linked")
    (drop.folder / "old" / "up").symlink_to(drop.folder)
    drop.put("../moved/deep/a.jpg")
    with edgenet.Agent(drop.fleet.file):
        drop.await_watching()
        (tmp_path / "moved").rename(drop.folder / "moved")
        assert until(drop.results) == [("moved/deep/a.jpg", None)]
        for name in (names := ["moved/deep/b.jpg", "old/c.jpg", "link/d.jpg"]):
            drop.put(name)
        until(lambda: len(drop.results()) >= 4)
        assert {name for name, _ in drop.results()} == {"moved/deep/a.jpg", *names}
        assert listed.count("old") == 1


def test_a_scan_makes_up_for_notices_that_the_kernel_dropped(drop, monkeypatch, no_second_scan):
    def read(inotify, timeout, real=inotify_simple.INotify.read):
        return [inotify_simple.Event(-1, inotify_simple.flags.Q_OVERFLOW, 0, "")] if real(inotify, timeout) else []

    monkeypatch.setattr(inotify_simple.INotify, "read", read)
    with edgenet.Agent(drop.fleet.file):
        drop.await_watching()
        drop.put("a.jpg")
        assert until(drop.results) == [("a.jpg", None)]


@pytest.mark.parametrize("call", ["__init__", "add_watch"])
def test_a_folder_that_gives_no_notices_is_scanned(drop, monkeypatch, call):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(inotify_simple.INotify, call, refuse)
    with edgenet.Agent(drop.fleet.file):
        drop.await_watching()
        drop.put("a.jpg")
        assert until(drop.results) == [("a.jpg", None)]


@pytest.mark.parametrize("leaves_mount_point", [False, True])
def test_a_disk_that_was_away_is_not_answered_again(drop, tmp_path, leaves_mount_point):
    drop.put("old.jpg")
    with edgenet.Agent(drop.fleet.file):
        drop.await_watching()
        drop.put("a.jpg")
        drop.settle()
        drop.folder.rename(tmp_path / "away")
        if leaves_mount_point:
            drop.folder.mkdir()
            drop.settle()
            drop.folder.rename(tmp_path / "mount point")
        else:
            findings = until(lambda: drop.fleet.ask("doctor", status=1)["findings"])
            assert "disk is mounted" in next(one["remedy"] for one in findings if one["kind"] == "stream_down")
        (tmp_path / "away").rename(drop.folder)
        assert drop.settle() == [("a.jpg", None)]


def test_a_subfolder_or_a_link_that_cannot_be_read_stops_nothing_else(drop, monkeypatch, caplog):
    def scandir(path, real=os.scandir):
        if os.path.basename(path) in ("private", "lost+found"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    for name in ("private", "lost+found"):
        (drop.folder / name).mkdir()
    (drop.folder / "loop.jpg").symlink_to("loop.jpg")
    with edgenet.Agent(drop.fleet.file):
        drop.await_watching()
        drop.put("a.jpg")
        assert drop.settle() == [("a.jpg", None)]
    assert caplog.text.count("passes over private (Permission denied)") == 1
    assert "lost+found" not in caplog.text


def test_an_upload_that_pauses_gets_one_result_and_a_damaged_or_empty_file_gets_its_error_in_the_end(drop, monkeypatch):
    monkeypatch.setattr("edgenet.agent.readers.folder.PAUSE_MS", 600_000)
    whole = jpeg("red", (640, 480))
    with edgenet.Agent(drop.fleet.file):
        drop.await_watching()
        drop.put("bad.jpg", whole[:900])
        drop.put("empty.jpg", b"")
        for size in (10, 2000):
            drop.put("slow.jpg", whole[:size])
            assert drop.settle() == []
        drop.put("slow.jpg", whole + b"a camera's trailer")
        assert drop.settle() == [("slow.jpg", None)]
        monkeypatch.setattr("edgenet.agent.readers.folder.PAUSE_MS", 0)
        assert sorted(drop.settle()) == [("bad.jpg", "bad_input"), ("empty.jpg", "bad_input"), ("slow.jpg", None)]


def test_a_folder_is_still_watched_if_its_memory_cannot_be_kept(drop, caplog):
    Store(drop.fleet.name, "cam1").folder.mkdir(parents=True)
    (Store(drop.fleet.name, "cam1").folder / "folders").touch()
    with edgenet.Agent(drop.fleet.file):
        drop.await_watching()
        drop.put("a.jpg")
        assert drop.settle() == [("a.jpg", None)]
    assert "forgets its pictures when the agent stops" in caplog.text


def test_a_record_that_cannot_grow_still_takes_the_answers(drop, monkeypatch):
    def connect(path, *args, real=sqlite3.connect, **keys):
        db = real(path, *args, **keys)
        if path == drop.record:
            db.execute("PRAGMA max_page_count = 1")  # SQLite raises this to the present size.
        return db

    with edgenet.Agent(drop.fleet.file):
        drop.await_watching()
    for name in (names := [f"{number:0200}.jpg" for number in range(40)]):
        drop.put(name)
    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", connect)
        with edgenet.Agent(drop.fleet.file):
            drop.settle()
    with edgenet.Agent(drop.fleet.file):
        assert sorted(drop.settle()) == [(name, None) for name in names]


@pytest.mark.parametrize("can_be_read", [False, True])
def test_pictures_wait_while_their_record_cannot_be_written(drop, monkeypatch, can_be_read):
    def connect(path, *args, real=sqlite3.connect, **keys):
        if path != drop.record:
            return real(path, *args, **keys)
        if not can_be_read:
            raise sqlite3.OperationalError("disk I/O error")
        return real(f"file:{path}?mode=ro", uri=True)

    with edgenet.Agent(drop.fleet.file):
        drop.await_watching()
    drop.put("a.jpg")
    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", connect)
        with edgenet.Agent(drop.fleet.file) as agent:
            until(lambda: "its pictures wait" in agent._node._streams.states()["ftp"].problem)
    assert drop.results() == []
    with edgenet.Agent(drop.fleet.file):
        assert drop.settle() == [("a.jpg", None)]


def test_a_record_whose_disk_hangs_is_reported_and_loses_no_picture(drop, monkeypatch):
    monkeypatch.setattr("edgenet.agent.readers.folder.HUNG_SAVE_S", 0.1)
    released, real = threading.Event(), FolderMemory.save
    with edgenet.Agent(drop.fleet.file) as agent:
        drop.await_watching()
        monkeypatch.setattr(FolderMemory, "save", lambda memory: released.wait() and real(memory))
        until(lambda: "does not answer" in agent._node._streams.states()["ftp"].problem)
        drop.put("a.jpg")
        released.set()
        assert drop.settle() == [("a.jpg", None)]
        until(lambda: not agent._node._streams.states()["ftp"].problem)


def test_a_damaged_record_is_replaced_at_once(drop, caplog):
    drop.record.parent.mkdir(parents=True)
    drop.record.write_bytes(b"no database" * 1000)
    with edgenet.Agent(drop.fleet.file):
        drop.await_watching()
    drop.put("a.jpg")
    with edgenet.Agent(drop.fleet.file):
        assert drop.settle() == [("a.jpg", None)]
    assert caplog.text.count("sets its damaged record") == 1


def test_a_record_with_a_write_ahead_log_still_opens(drop):
    """As release 0.2.0 stored it."""
    for name in ("answered.jpg", "new.jpg"):
        drop.put(name)
    status = (drop.folder / "answered.jpg").stat()
    drop.record.parent.mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(drop.record)) as db, db:
        db.executescript("""
            PRAGMA journal_mode = WAL; PRAGMA user_version = 1;
            CREATE TABLE files (name BLOB PRIMARY KEY, changed, size, gone_at) WITHOUT ROWID;
        """)
        db.execute("INSERT INTO files VALUES (?, ?, ?, NULL)", (b"answered.jpg", status.st_mtime_ns, status.st_size))
    with edgenet.Agent(drop.fleet.file):
        assert drop.settle() == [("new.jpg", None)]


def test_a_picture_of_any_date_is_remembered_under_any_spelling_of_its_folder(drop, tmp_path):
    with edgenet.Agent(drop.fleet.file):
        drop.await_watching()
        (tmp_path / "a.jpg").write_bytes(jpeg("red"))
        os.utime(tmp_path / "a.jpg", (0, 10_500_000_000))  # The year 2302.
        (tmp_path / "a.jpg").rename(drop.folder / "a.jpg")
        until(drop.results)
    drop.put("b.jpg")
    with edgenet.Agent(drop.folder / ".." / drop.fleet.file.name):
        assert drop.settle() == [("a.jpg", None), ("b.jpg", None)]


def test_a_source_that_lacks_stages_keeps_its_pictures_until_a_peer_is_there(drop):
    drop.fleet.write(SOURCE.replace("deadline_ms = 0", "threshold = 1.0\nadapt = 'none'") + "stages = [0]\n[nodes.b]\n")
    with edgenet.Agent(drop.fleet.file):
        drop.await_watching()
        drop.put("a.jpg")
        drop.fleet.start("b")
        assert until(drop.results) == [("a.jpg", None)]
