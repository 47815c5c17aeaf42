"""A job on Slurm must not restart for ever when it cannot record its attempts."""

import errno
from types import SimpleNamespace

from rankwise.doctor.causes import verdict
from rankwise.jobs.slurm_driver import Driver, DriverOptions
from rankwise.store.events import CheckpointEvent, StartEvent
from rankwise.store.run import RunFolder
from rankwise.verdict import CauseId


def test_the_driver_gives_up_when_only_the_progress_before_a_full_disk_is_recorded(tmp_path, monkeypatch):
    folder = RunFolder(tmp_path)
    folder.record_submission("7", ranks=1)
    folder.record(StartEvent(job_id="7"))
    folder.record(CheckpointEvent(step=4))

    def fail(event):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(folder, "record", fail)
    driver = Driver(folder, DriverOptions([], None, None, None), SimpleNamespace(job_id="7", nodes=["node1"]))
    statuses = [driver._recover(verdict(CauseId.UNKNOWN), job=None) for _ in range(4)]
    assert statuses == [None, None, None, 1]
