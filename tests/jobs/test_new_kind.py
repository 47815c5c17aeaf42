"""A new kind of job needs only its folder class, its worker and one row in the table of kinds."""

import pytest

from rankwise import api
from rankwise.jobs.local import run_array
from rankwise.jobs.scripts import SubmitOptions, render_task
from rankwise.jobs.submit import JobSpec, submit
from rankwise.slurm.site import load_site
from rankwise.store.kinds import KINDS
from rankwise.store.task import MERGE
from rankwise.watch.options import WatchOptions
from tests.jobs.counting import CountFolder
from tests.jobs.queued_run import write_site
from tests.tiny import REPOSITORY

ADD_THE_ROW = """
from rankwise.store.kinds import KINDS
from tests.jobs.counting import CountFolder
KINDS["a count"] = CountFolder
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, "a count", CountFolder)
    (tmp_path / "sitecustomize.py").write_text(ADD_THE_ROW)  # for the job's own processes
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{REPOSITORY}")
    out = tmp_path / "out"
    out.mkdir()
    (out / "text-0").write_text("one two three")
    (out / "text-1").write_text("four five")
    return CountFolder(out)


def test_it_runs_locally_and_its_failed_task_is_named(folder):
    folder.record_start(total=3, shards=[1, 1, 1])
    run_array(folder, WatchOptions(), show=lambda done: None)
    (status,) = api.status(folder.path)
    assert status.kind == "count"
    assert status.state == "failed"
    assert status.step == 2
    found = api.doctor(folder.path)
    assert found.rank == 2
    assert "text-2" in found.summary


@pytest.mark.slurm
def test_it_runs_on_slurm(folder, slurm, tmp_path):
    options = SubmitOptions(load_site(write_site(tmp_path)))
    scripts = [
        render_task(options, folder.task("0"), cpu_only=True, array_size=2),
        render_task(options, folder.task(MERGE), cpu_only=True),
    ]
    submit(folder, options, lambda: JobSpec(scripts, lambda: folder.record_start(total=2, shards=[1, 1])))
    assert api.wait(folder.path).state == "finished"
    assert (folder.path / "total").read_text() == "5"
    assert api.doctor(folder.path).cause == "healthy"
