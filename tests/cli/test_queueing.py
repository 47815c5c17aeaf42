"""What the commands print after a submission. The tests in tests/jobs/ make real submissions."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import pytest

from rankwise import api
from rankwise.cli.queueing import follow_run
from rankwise.core.console import show_notices
from rankwise.jobs.states import plain_status

QUEUED = api.Submitted(script="#!/bin/bash\n", job_id="12")


def follow(submitted, *, dry_run=False, wait=False):
    show_notices()
    return follow_run(Namespace(out="run", dry_run=dry_run, wait=wait), submitted)


@pytest.mark.parametrize(("script", "output"), [("#!/bin/bash\n", "#!/bin/bash\n"), ("", "run: nothing to queue\n")])
def test_a_dry_run_prints_the_script(script, output, capsys):
    assert follow(api.Submitted(script=script, job_id=None), dry_run=True) == 0
    assert capsys.readouterr().out == output


def test_without_wait_the_user_is_told_where_the_log_is(capsys):
    assert follow(QUEUED) == 0
    output = capsys.readouterr()
    assert output.out == "run: queued as job 12\n"
    assert "run/logs/slurm-12.log" in output.err


def test_finished_work_gets_its_result_without_wait(capsys):
    assert follow(replace(QUEUED, job_id=None)) == 0
    assert capsys.readouterr().out == "run: finished\n"


def test_waiting_for_a_job_that_fails_gives_status_1(monkeypatch, capsys):
    failed = replace(plain_status(Path("run"), "run", "failed", "host-oom"), step=30)
    monkeypatch.setattr(api, "wait", lambda run: failed)
    assert follow(QUEUED, wait=True) == 1
    assert capsys.readouterr().out == "run: queued as job 12\nrun: failed at step 30 (host-oom)\n"


def test_ctrl_c_ends_the_wait_and_says_how_to_stop_the_job(monkeypatch, capsys):
    def interrupt(run):
        raise KeyboardInterrupt

    monkeypatch.setattr(api, "wait", interrupt)
    assert follow(QUEUED, wait=True) == 130
    assert "rankwise stop run" in capsys.readouterr().err
