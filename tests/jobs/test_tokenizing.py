"""Tokenizing as a job: it is stopped, restarted and requeued like any other."""

import os
import signal

import pytest

from rankwise import api
from rankwise.cli import main
from rankwise.jobs.task import Task
from rankwise.store.tokens import TokenFolder
from rankwise.tokenize.engine import Engine
from tests.data.folders import shards, use_small_parts
from tests.jobs.queued_run import write_site
from tests.tiny import write_corpus


@pytest.fixture
def text(tmp_path, monkeypatch):
    """A file of several parts, each of several shards."""
    use_small_parts(monkeypatch)
    return write_corpus(tmp_path / "text.jsonl", 150)


def tokenize(text, out):
    return main(["tokenize", str(text), "--tokenizer", "bytes", "--out", str(out), "--workers", "1"])


def assert_same_as_undisturbed(text, out):
    assert tokenize(text, out.with_name("undisturbed")) == 0
    assert shards(out) == shards(out.with_name("undisturbed"))


def after_first_shard(monkeypatch, out, action):
    real = Engine.encode
    actions = [action]

    def encode(*arguments):
        if actions and any(out.glob("tokenize.unfinished/part-*/receipt.json")):
            actions.pop()()
        return real(*arguments)

    monkeypatch.setattr(Engine, "encode", encode)


def test_stop_ends_local_tokenizing_with_status_0(text, tmp_path, monkeypatch):
    out = tmp_path / "tokens"
    after_first_shard(monkeypatch, out, lambda: api.stop(out, wait=False))
    assert tokenize(text, out) == 0
    assert api.status(out)[0].state == "stopped"
    assert api.doctor(out).cause == "healthy"
    assert not api.stop(out)
    assert tokenize(text, out) == 0
    assert api.status(out)[0].state == "finished"
    assert_same_as_undisturbed(text, out)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 1), (signal.SIGINT, 130)])
def test_a_signal_is_not_taken_for_success(text, tmp_path, monkeypatch, number, status):
    out = tmp_path / "tokens"
    after_first_shard(monkeypatch, out, lambda: os.kill(os.getpid(), number))
    assert tokenize(text, out) == status
    assert api.status(out)[0].state == "stopped"
    assert api.doctor(out).cause == "cancelled"
    assert tokenize(text, out) == 0
    assert_same_as_undisturbed(text, out)


@pytest.mark.slurm
def test_tasks_survive_a_time_limit_and_a_kill_and_stop_when_asked(text, slurm, faults, tmp_path, monkeypatch):
    for task, fault in {"task-0": "dawdle", "task-1": "kill", "task-2": "dawdle"}.items():
        faults.plant(task, fault)
    faults.export(monkeypatch)
    out = tmp_path / "tokens"
    folder = TokenFolder(out)
    queueing = api.Queueing(write_site(tmp_path))
    api.submit_tokenizing(text, tokenizer="bytes", out=out, workers=1, queueing=queueing)
    array, merge = folder.submitted_jobs()

    def endings(task):
        return [attempt.cause or attempt.state for attempt in folder.task(task).history().attempts]

    slurm.until(lambda: faults.has_struck("task-0") and faults.has_struck("task-2"))
    slurm.run("scancel", "--batch", "--signal=USR1", f"{array}_0")
    slurm.wait(f"{array}_0", "PENDING")
    slurm.hurry(f"{array}_0")
    slurm.until(lambda: endings("0") == ["time-limit", "finished"])
    slurm.until(lambda: endings("1") == ["unknown", "finished"])
    assert api.status(out)[0].state == "running"

    assert api.stop(out)
    assert endings("2") == ["stopped"]
    assert slurm.field(merge, "State") == "CANCELLED"
    assert api.status(out)[0].state == "stopped"

    api.submit_tokenizing(text, tokenizer="bytes", out=out, workers=1, queueing=queueing)
    assert api.wait(out).state == "finished"
    assert_same_as_undisturbed(text, out)


@pytest.mark.slurm
def test_the_merge_says_that_there_was_no_text(slurm, tmp_path):
    (tmp_path / "empty.jsonl").write_text('{"text": ""}\n' * 3)
    out = tmp_path / "tokens"
    queueing = api.Queueing(write_site(tmp_path))
    api.submit_tokenizing(tmp_path / "empty.jsonl", tokenizer="bytes", out=out, workers=1, queueing=queueing)
    with pytest.raises(api.JobFailed, match="There is no text in"):
        api.wait_for_tokens(out)
    assert api.status(out)[0].state == "failed"
    assert tokenize(write_corpus(tmp_path / "text.jsonl", 5), out) == 0


@pytest.mark.slurm
def test_a_stop_during_the_submission_holds_and_outlives_a_refusal(text, slurm, tmp_path, monkeypatch):
    out = tmp_path / "tokens"
    real = TokenFolder.record_start

    def record_start(folder, **arguments):
        real(folder, **arguments)
        assert api.stop(out, wait=False)

    monkeypatch.setattr(TokenFolder, "record_start", record_start)
    words = ["tokenize", text, "--tokenizer", "bytes", "--out", out, "--workers", 1, "--site", write_site(tmp_path)]
    assert main([*map(str, words), "--wait"]) == 0
    assert not list(out.rglob("*.npy"))
    assert main([*map(str, words), "--eos", "999"]) == 2
    assert api.status(out)[0].state == "stopped"
    assert api.doctor(out).cause == "healthy"


def test_reading_past_saved_records_counts_as_progress(text, tmp_path, monkeypatch):
    out = tmp_path / "tokens"
    after_first_shard(monkeypatch, out, lambda: api.stop(out, wait=False))
    tokenize(text, out)
    calls = []
    monkeypatch.setattr(Task, "report", lambda *_: calls.append("report"))
    after_first_shard(monkeypatch, out, lambda: calls.append("encode"))
    tokenize(text, out)
    assert calls[0] == "report"
