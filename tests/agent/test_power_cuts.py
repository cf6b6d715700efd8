"""A file outlives a power cut only if its content, its name and the name of each new folder above it are synced."""

import os

import pytest
from test_rollout import fetch
from tiny_models import save_colour_bundle

from edgenet.agent.control.store import Store
from edgenet.fabric.transport.security.authority import write_private
from edgenet.fabric.wire.orders import DesiredState
from edgenet.ops.changes import as_pushed


@pytest.fixture
def lost(tmp_path, monkeypatch):
    """Gives the files and folders below `tmp_path / "disk"` that a power cut could take or empty."""
    disk, names, sizes = tmp_path / "disk", set(), {}
    disk.mkdir()

    def fsync(descriptor):
        status = os.fstat(descriptor)
        sizes[status.st_ino] = status.st_size
        for path in disk.rglob("*"):
            if path.parent.stat().st_ino == status.st_ino:
                names.add((path, path.stat().st_ino))

    def is_safe(path):
        status = path.stat()
        return (path, status.st_ino) in names and (path.is_dir() or sizes.get(status.st_ino) == status.st_size)

    def lost():
        assert any(path.is_file() for path in disk.rglob("*"))
        return [path for path in disk.rglob("*") if not is_safe(path)]

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setenv("XDG_STATE_HOME", str(disk))
    return lost


def test_standing_orders(lost):
    for revision in (1, 2):
        Store("yard", "cam1").save(DesiredState(revision=revision))
        assert not lost()


def test_a_fetched_bundle(lost, tmp_path):
    colours = save_colour_bundle(tmp_path / "colours")
    pushed = as_pushed(colours)
    fetch(pushed, colours.folder, Store("yard", "cam1").place_of(pushed.digest))
    assert not lost()


def test_a_private_key(lost, tmp_path):
    write_private(tmp_path / "disk" / "authority" / "ca.key", b"key")
    assert not lost()
