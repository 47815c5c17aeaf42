"""What our own trainer does about a failed attempt."""

import re
from pathlib import Path

import pytest
import torch

from rankwise import api
from rankwise.jobs import recovery
from rankwise.store.events import Action, CheckpointEvent, RecoveryEvent, StartEvent
from rankwise.store.run import RunFolder
from rankwise.verdict import Verdict
from tests.tiny import rankwise, state, train_words


def train_with(fault, tokens, folder, *extra, status=0):
    """Train with a fault from planted/sitecustomize.py. Return the messages and the run's status."""
    env = {"PYTHONPATH": str(Path(__file__).with_name("planted")), "PLANT": fault, "PLANTED": str(folder / "planted")}
    done = rankwise(*train_words(tokens, folder / "run", *extra), env=env, status=status)
    assert "Traceback" not in done.err
    return done.err, api.status(folder / "run")[0]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_hung_rank_is_named_and_the_run_resumes(ranks, tokens, finished_run, tmp_path):
    err, status = train_with("hang-once 15", tokens, tmp_path, "--ranks", ranks, "--stall-after", 5)
    assert status.state == "finished"
    assert status.attempts == ["rank-stalled", "finished"]
    assert f"ank {ranks - 1}" in err
    assert re.search(r"sitecustomize.py:\d+ in cause_fault", err)
    assert "Resuming from step 10" in err
    torch.testing.assert_close(state(tmp_path / "run"), state(finished_run), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_running_out_of_gpu_memory_halves_the_micro_batch_and_keeps_the_batch(tokens, finished_run, tmp_path):
    _, status = train_with("small-gpu 15", tokens, tmp_path, "train.micro_batch=4")
    assert status.attempts == ["cuda-oom", "cuda-oom", "finished"]
    attempts = RunFolder(tmp_path / "run").history().attempts
    assert [attempt.start.pass_size for attempt in attempts] == [4, 2, 1]
    torch.testing.assert_close(state(tmp_path / "run"), state(finished_run), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_a_stale_file_handle_inside_a_library_restarts_the_run(tokens, tmp_path):
    _, status = train_with("stale-once 15", tokens, tmp_path)
    assert status.attempts == ["file-system-error", "finished"]


@pytest.mark.slow
def test_a_cause_that_would_only_repeat_stops_at_once(tokens, tmp_path):
    err, status = train_with("bug 15", tokens, tmp_path, "--ranks", 2, status=1)
    assert status.state == "failed"
    assert status.attempts == ["user-exception"]
    assert "Cause: user-exception, rank 1" in err
    assert "ZeroDivisionError: planted" in err
    assert err.endswith("The checkpoint of step 10 is safe.\n")


@pytest.mark.slow
def test_three_attempts_without_progress_stop(tokens, tmp_path):
    err, status = train_with("crash 3", tokens, tmp_path, status=1)
    assert status.attempts == ["unknown"] * 3
    assert "3 attempts in a row saved no checkpoint" in err


SAVED = CheckpointEvent(step=1)


def after(cause):
    return RecoveryEvent(cause=cause, action=Action.RESTART)


@pytest.mark.parametrize(
    ("cause", "events", "action"),
    [
        ("unknown", [after("unknown"), after("unknown")], "stop"),
        ("unknown", [after("unknown"), after("unknown"), SAVED], "restart"),
        ("unknown", [after("preempted")] * 9, "restart"),
        ("preempted", [after("unknown")] * 2, "requeue"),
        ("time-limit", [SAVED, after("time-limit")] * 99 + [SAVED], "requeue"),
        ("time-limit", [after("time-limit")] * 2, "stop"),
        ("gpu-hardware", [], "requeue"),
        ("host-oom", [], "stop"),
        ("host-oom", [SAVED], "restart"),
        ("disk-full", [SAVED], "stop"),
        ("cuda-oom", [StartEvent(pass_size=1)], "stop"),
        ("cuda-oom", [StartEvent(pass_size=1, layout={"keep_weights": True})], "restart"),
    ],
)
def test_what_follows_each_cause_on_a_cluster(cause, events, action):
    decision = recovery.for_own_job(Verdict(cause, "", "", host="n7"), events, can_requeue=True)
    assert decision.action == action
    assert decision.exclude == ("n7" if cause == "gpu-hardware" else None)
