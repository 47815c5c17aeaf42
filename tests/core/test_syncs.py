"""What a job needs after a power cut is on the disk before the job relies on it."""

import os

import pytest

from rankwise.model.parent import find_parent
from rankwise.store.events import StartEvent
from rankwise.store.run import RunFolder


@pytest.fixture
def synced_sizes(monkeypatch):
    """The size of each file and folder at its last sync, by inode."""
    sizes = {}

    def fsync(descriptor):
        stat = os.fstat(descriptor)
        sizes[stat.st_ino] = stat.st_size

    monkeypatch.setattr(os, "fsync", fsync)
    return sizes


def test_an_event_is_synced(tmp_path, synced_sizes):
    run = RunFolder(tmp_path)
    run.record(StartEvent(step=0))
    stat = run.attempts_file.stat()
    assert synced_sizes[stat.st_ino] == stat.st_size > 0


def test_all_of_the_copy_of_a_parent_is_synced(finished_run, tmp_path, synced_sizes):
    child = RunFolder(tmp_path)
    find_parent(str(finished_run), child).keep_copy(child)
    copies = list(child.parent_copy.rglob("*"))
    assert child.parent_copy / "run.json" in copies
    assert [path for path in copies if synced_sizes.get(path.stat().st_ino) != path.stat().st_size] == []
