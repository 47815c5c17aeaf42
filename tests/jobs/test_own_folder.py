"""A job of any kind ends when its folder is taken away, and leaves alone the job that then gets that name."""

import shutil
import signal
from contextlib import contextmanager

import psutil
import pytest

from rankwise import api
from rankwise.tokenize.engine import Engine
from tests.data.folders import use_small_parts
from tests.jobs.queued_run import Job, write_site
from tests.lens.fits import CHECKPOINT, fit
from tests.tiny import SETTINGS, saved_steps, snapshot, sweep_words, train_words, write_corpus

ENDLESS = "train.steps=1000000"


@contextmanager
def paused(process):
    """Hold up all processes of a job, as slow steps would."""
    processes = [process, *process.children(recursive=True)]
    for each in processes:
        each.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for each in reversed(processes):
            each.send_signal(signal.SIGCONT)


def replace_folder(out, other):
    """Move the folder away, and put a copy of another job in its place. Return that job's files."""
    out.rename(out.with_name("moved"))
    return snapshot(shutil.copytree(other, out))


def assert_one_message(command, *parts):
    (message,) = [line for line in command.err.splitlines() if line.startswith("rankwise")]
    for part in parts:
        assert part in message


@pytest.mark.slow
def test_a_moved_run_names_its_checkpoint_and_leaves_the_next_run_alone(tokens, finished_run, start, tmp_path):
    out, moved = tmp_path / "run", tmp_path / "moved"
    command = start(*train_words(tokens, out, ENDLESS)).until(lambda: max(saved_steps(out), default=0) > 40)
    with paused(psutil.Process(command.process.pid)):
        theirs = replace_folder(out, finished_run)
    command.finish(status=1)
    assert snapshot(out) == theirs
    assert_one_message(command, f"step {saved_steps(moved)[-1]} is safe", f"--out {moved}")
    assert api.status(moved)[0].attempts == ["folder-lost"]


@pytest.mark.slow
def test_a_deleted_sweep_starts_no_further_trial_and_is_not_made_again(tokens, start, tmp_path):
    out = tmp_path / "sweep"
    command = start(*sweep_words(tokens, out, "optim.lr=0.01,0.001", ENDLESS))
    command.until(lambda: any(out.glob("*/logs/rank-0.log")))
    with paused(psutil.Process(command.process.pid)):
        shutil.rmtree(out)
    command.finish(status=1)
    assert not out.exists()
    assert_one_message(command, f"{out} was deleted")


def test_tokenizing_leaves_the_next_token_folder_alone(tokens, tmp_path, monkeypatch):
    use_small_parts(monkeypatch)
    out = tmp_path / "out"
    encode = Engine.encode

    def encode_while_the_user_moves_the_folder(*arguments):
        if any(out.glob("*/part-*/receipt.json")):
            run_elsewhere("mv out moved && cp -r moved out", tmp_path)
            theirs.update(snapshot(out))
            monkeypatch.setattr(Engine, "encode", encode)
        return encode(*arguments)

    theirs = {}
    monkeypatch.setattr(Engine, "encode", encode_while_the_user_moves_the_folder)
    with pytest.raises(api.JobFailed, match=r"out was moved to .*moved"):
        api.tokenize(write_corpus(tmp_path / "in.jsonl", 200), tokenizer="bytes", out=out, workers=1)
    assert snapshot(out) == theirs
    assert api.doctor(tmp_path / "moved").cause == "folder-lost"


def test_a_fit_leaves_the_next_fit_alone(model, corpus, fitted, tmp_path, monkeypatch):
    def move_after_first_save(*_):
        assert (tmp_path / "out" / CHECKPOINT).exists()
        run_elsewhere(f"mv out moved && cp -r {fitted} out", tmp_path)

    monkeypatch.setattr("rankwise.jobs.task.Task.saved", move_after_first_save)
    with pytest.raises(api.JobFailed, match=r"out was moved to .*moved"):
        fit(model, corpus, tmp_path / "out", checkpoint_every=1)
    assert list(snapshot(tmp_path / "out").values()) == list(snapshot(shutil.copytree(fitted, tmp_path / "b")).values())


def run_elsewhere(script, folder):
    """Do what a user does in another terminal. This process may no longer write there."""
    assert psutil.Popen(script, shell=True, cwd=folder).wait() == 0


def test_a_watched_program_goes_on_and_its_watcher_writes_no_more(tmp_path):
    out = tmp_path / "out"
    watched = api.watch(["sh", "-c", f"rm -r {out}; mkdir -p {out}/logs {out}/ranks; echo going on"], out=out)
    assert watched.status == 0
    assert snapshot(out) == {}


@pytest.mark.slurm
def test_queued_jobs_leave_alone_the_jobs_that_now_have_their_names(slurm, tokens, tmp_path):
    corpus = write_corpus(tmp_path / "in.jsonl")
    queueing = api.Queueing(write_site(tmp_path, 'sbatch = ["--hold"]'))
    jobs = tmp_path / "jobs"

    def submit_all():
        api.submit(["true"], out=jobs / "program", queueing=queueing)
        api.submit_training("tiny", SETTINGS | {"data.path": tokens}, out=jobs / "run", queueing=queueing)
        api.submit_tokenizing(corpus, tokenizer="bytes", out=jobs / "tokens", queueing=queueing)

    submit_all()
    old_ids = slurm.run("squeue", "--noheader", "--format=%F").split()
    jobs.rename(tmp_path / "moved")
    submit_all()
    theirs = snapshot(jobs)
    slurm.run("scontrol", "release", ",".join(old_ids))
    for job_id in old_ids:
        assert slurm.wait(job_id) == "FAILED"
    slurms_logs = {path: text for path, text in snapshot(jobs).items() if path.suffix == ".log"}
    assert snapshot(jobs) == theirs | slurms_logs
    assert [b"Cause: folder-lost" in text for text in slurms_logs.values()] == [True] * 4
    assert [status.state for status in api.status(jobs)] == ["queued"] * 3


@pytest.mark.slurm
def test_a_run_on_slurm_ends_when_it_is_replaced(slurm, tokens, finished_run, tmp_path):
    out = tmp_path / "run"
    settings = SETTINGS | {"data.path": tokens, "train.steps": 10**6}
    job_id = api.submit_training("tiny", settings, out=out, queueing=api.Queueing(write_site(tmp_path))).job_id
    Job(slurm, out).trains(attempt=1)
    theirs = replace_folder(out, finished_run)
    assert slurm.wait(job_id) == "FAILED"
    assert snapshot(out) == theirs
    (status,) = api.status(tmp_path / "moved")
    assert (status.state, status.attempts) == ("failed", ["folder-lost"])
