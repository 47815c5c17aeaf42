"""A task whose disk fails."""

import errno
import os

import pytest

from rankwise.jobs.task import work
from tests.jobs.counting import CountFolder


@pytest.mark.parametrize(("number", "cause"), [(errno.ENOSPC, "disk-full"), (errno.EIO, "file-system-error")])
def test_a_failed_write_gives_its_cause_and_no_traceback(number, cause, tmp_path, monkeypatch, capsys):
    def fail(descriptor):
        raise OSError(number, os.strerror(number))

    (tmp_path / "text-0").write_text("one two")
    monkeypatch.setattr(os, "fsync", fail)
    verdict = work(CountFolder(tmp_path).task("0")).verdict
    assert verdict.cause == cause
    assert "count-0" in str(verdict)
    assert capsys.readouterr().err == ""
