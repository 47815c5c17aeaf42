"""A run whose supervisor was killed with it leaves no verdict, only traces."""

import shutil
from dataclasses import asdict

import pytest

from rankwise import api
from rankwise.core import files
from rankwise.store.run import RunFolder
from rankwise.store.sweep import SweepManifest
from rankwise.verdict import Verdict
from tests.stored_events import add_event

STALLED = asdict(Verdict("rank-stalled", "Rank 0 waited for rank 1.", "", rank=1))


@pytest.fixture
def run(tmp_path):
    run = RunFolder(tmp_path)
    for folder in (run.ranks, run.logs):
        folder.mkdir()
    files.write_json(run.watch_file, {"format": 1, "program": "torchrun"})
    add_event(run.path, "start", job_id=None, log="logs/out.log")
    return run


def test_a_suspicion_stands_unless_the_job_moved_again(run):
    add_event(run.path, "warning", message="nothing has moved", verdict=STALLED)
    assert (api.doctor(run.path).cause, api.doctor(run.path).rank) == ("rank-stalled", 1)
    add_event(run.path, "moving")
    assert api.doctor(run.path).cause == "unknown"


@pytest.mark.parametrize(("used", "expected"), [(97, ("host-oom", 1)), (50, ("unknown", None))])
def test_memory_at_its_limit_explains_a_silent_death(used, expected, run):
    for rank, workers in enumerate((5, 60)):
        row = {"time": 9, "memory": 9, "worker_memory": workers, "job_memory": used, "memory_limit": 100}
        files.append_jsonl(run.ranks / f"rank-{rank}.jsonl", row)
    assert (api.doctor(run.path).cause, api.doctor(run.path).rank) == expected


def test_the_log_is_read(run):
    (run.logs / "out.log").write_text("[rank2]: OSError: [Errno 122] Disk quota exceeded\n")
    assert (api.doctor(run.path).cause, api.doctor(run.path).rank) == ("disk-full", 2)


def test_only_the_last_attempt_is_judged(run):
    add_event(run.path, "end", state="failed", verdict=STALLED)
    add_event(run.path, "start", job_id=None)
    add_event(run.path, "end", state="finished")
    assert api.doctor(run.path).cause == "healthy"
    assert "earlier attempts ended with 1: rank-stalled" in api.doctor(run.path).evidence


def test_a_sweep_is_diagnosed_by_its_failed_trial(finished_run, tmp_path):
    names = ["lr-0.001", "lr-1e+12", "lr-1e+13"]
    SweepManifest(trials={name: {} for name in names}).write(tmp_path)
    for name in names:
        shutil.copytree(finished_run, tmp_path / name)
    assert api.doctor(tmp_path).cause == "healthy"

    for name in names[1:]:
        add_event(tmp_path / name, "start", job_id=None)
        add_event(tmp_path / name, "end", state="failed", verdict={"cause": "loss-diverged", "summary": "It is NaN."})
    found = api.doctor(tmp_path)
    assert found.cause == "loss-diverged"
    assert found.summary == "Trial lr-1e+12: It is NaN."
    evidence = "\n".join(found.evidence)
    assert str(tmp_path / "lr-1e+12/logs/train.log") in evidence
    assert "lr-1e+13" in evidence
    assert "lr-0.001" not in evidence


def test_rows_that_are_damaged_or_from_a_later_version_are_passed_over(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    add_event(run, "teleported", to="the moon")
    add_event(run, "end", state=["finished"])
    add_event(run, "checkpoint")
    assert api.doctor(run).cause == "healthy"
    add_event(run, "end", state="failed", mood="sad", verdict={"cause": "cosmic-ray", "summary": "Zap.", "new": 1})
    assert api.doctor(run).cause == "unknown"
    assert api.doctor(run).summary == "Zap."
