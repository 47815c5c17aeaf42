"""How often commands and jobs ask the controller, and what they do when it is silent or refuses."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from rankwise import api
from rankwise.cli import main
from rankwise.doctor.logs.diagnose import LogFile
from rankwise.jobs import deadline, poller, scoring, srun
from rankwise.store.run import RunFolder
from tests.jobs.queued_run import Job, write_site
from tests.stored_events import add_event
from tests.tiny import write_corpus

pytestmark = pytest.mark.slurm

SHORT_PATIENCE = """
import os, sys
if "driver" in sys.orig_argv and os.environ["OCCUPIED"]:
    from rankwise.jobs import srun
    srun.STEP_SECONDS = srun.START_SECONDS = srun.CHECK_SECONDS = 0.5
"""


def submit(folder, lines, *site):
    queueing = api.Queueing(write_site(folder, *site))
    return api.submit(["sh", "-c", lines], out=folder / "run", queueing=queueing, attempts=2).job_id


@pytest.fixture
def clock(monkeypatch):
    """The clock of the modules that decide when to ask. It runs only when the test moves it."""
    clock = SimpleNamespace(now=time.time())
    clock.time = clock.monotonic = lambda: clock.now
    for module in (deadline, poller, scoring, srun):
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_a_quiet_job_costs_one_call_a_minute_however_often_it_saves(slurm, slurm_calls, clock, tmp_path):
    run = RunFolder(tmp_path / "run")
    job_id = submit(tmp_path, "true", 'sbatch = "--begin=now+1hour"')
    slurm.until(lambda: slurm.field(job_id, "Reason") == "BeginTime")
    running = slurm.submit("sleep 99", "--time=20")
    slurm.wait(running, "RUNNING")
    run.scoring.script_file.write_text("#!/bin/sh\n#SBATCH --hold\n")
    follower = poller.QueuePoller()
    limit = deadline.Deadline(running)
    submitter = scoring._Submitter(run)
    slurm_calls.take()

    def calls_in_ten_minutes(act):
        for second in range(0, 600, 5):
            if second % 50 == 0:
                add_event(run.path, "checkpoint", step=second, seconds=1)
            act()
            clock.now += 5
        return [program for _, program, _ in slurm_calls.take()]

    assert calls_in_ten_minutes(lambda: limit.is_near(run)) == ["scontrol"] * 2
    clock.now += 500
    assert not limit.is_near(run)
    clock.now += 45  # 55 s before the limit
    assert limit.is_near(run)
    slurm_calls.take()
    assert calls_in_ten_minutes(lambda: follower.statuses([run])) == ["squeue"] * 10
    assert calls_in_ten_minutes(lambda: submitter.is_due() and submitter.submit()) == ["squeue", "squeue", "sbatch"]

    slurm.run("scancel", job_id)  # only Slurm knows of this end
    assert follower.statuses([run])[0].reason == "left the queue"


def test_an_end_shows_at_once_without_an_answer_from_slurm(slurm, slurm_calls, tmp_path, capsys):
    job_id = submit(tmp_path, f"echo up; until [ -e {tmp_path}/go ]; do sleep 0.1; done; echo last")
    job = Job(slurm, tmp_path / "run")
    slurm.until(lambda: "\nup\n" in job.log)
    assert [call[1:] for call in slurm_calls.take() if call[0] == job_id] == [("scontrol", "show")]
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(api.wait, job.run)
        following = threads.submit(main, ["status", str(job.run), "--follow"])
        slurm.until(lambda: "running" in capsys.readouterr().out)
        time.sleep(1.5)
        assert slurm_calls.take() == [("login", "squeue", "--me")] * 2
        slurm_calls.silence_login_node()
        (tmp_path / "go").touch()
        assert waiting.result(poller.ASK_SECONDS / 2).state == "finished"
        assert following.result(poller.ASK_SECONDS / 2) == 0
    assert "last" in capsys.readouterr().err


def test_a_wait_notices_a_failed_set_up_within_the_minute(slurm, tmp_path):
    submit(tmp_path, "true", 'setup = ["sleep 1", "false"]')
    with ThreadPoolExecutor() as threads:
        status = threads.submit(api.wait, tmp_path / "run").result(poller.ASK_SECONDS / 2)
    assert (status.state, status.reason) == ("failed", "ended before it began")


def test_a_wait_for_an_array_outlasts_a_silent_controller(slurm, slurm_calls, tmp_path, caplog):
    text = write_corpus(tmp_path / "text.jsonl", 5)
    queueing = api.Queueing(write_site(tmp_path))
    api.submit_tokenizing(text, tokenizer="bytes", out=tmp_path / "tokens", workers=1, queueing=queueing)
    slurm_calls.silence_login_node()
    api.wait_for_tokens(tmp_path / "tokens")
    assert api.status(tmp_path / "tokens")[0].state == "finished"
    assert caplog.text.count("Slurm did not answer") == 1


def test_a_step_that_never_starts_and_a_refused_requeue_are_one_ending(slurm, slurm_calls, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SHORT_PATIENCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    slurm_calls.refuse("scontrol", "requeue")
    # In the first job, another step takes all the CPUs.
    step = f"srun sh -c 'touch {tmp_path}/busy; exec sleep 99'"
    occupy = f"export OCCUPIED=; if mkdir {tmp_path}/once; then OCCUPIED=1; {step} & fi"
    wait = f"until [ -e {tmp_path}/busy ]; do sleep 0.1; done"
    first = submit(tmp_path, "true", f'setup = ["{occupy}", "{wait}"]')
    status = api.wait(tmp_path / "run")
    assert (status.state, status.attempts) == ("finished", ["node-failure", "finished"])
    assert status.job_id != first
    stuck = RunFolder(tmp_path / "run").history().attempts[0]
    assert "srun did not start" in stuck.verdict.summary
    assert stuck.recovery.successor == status.job_id


@pytest.mark.parametrize(("last_line", "minutes"), [("", 5), ("srun: Step created for StepId=7.1", 30)])
def test_srun_gets_less_time_while_it_waits_for_a_step(last_line, minutes, clock, tmp_path):
    """Slurm 24.11 prints the first line only after minutes, which is too late for the test above."""
    waiting = "srun: Job 7 step creation temporarily disabled, retrying (Requested nodes are busy)"
    (tmp_path / "log").write_text(f"{waiting}\n{last_line}\n")
    idle = srun.Srun(["sleep", "99"], os.environ, RunFolder(tmp_path), LogFile(tmp_path / "log"))
    while not idle.start_failure:
        clock.now += 7
        idle.end_if_idle()
    assert idle.process.wait() == -signal.SIGTERM
    assert f" in {minutes} minutes" in idle.start_failure.summary
    assert idle.start_failure.evidence == ([] if last_line else [waiting])
