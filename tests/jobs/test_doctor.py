"""A run whose supervisor was killed with it leaves no verdict, only traces."""

from dataclasses import asdict

import pytest

from rankwise import api
from rankwise.core import files
from rankwise.store.run import RunFolder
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
