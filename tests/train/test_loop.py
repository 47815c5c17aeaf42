"""What the loop does between steps. It runs in this process, as the only rank, so that its calls can be counted."""

import gc
import resource
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from rankwise.train import garbage, loop, metrics, stopping
from rankwise.train.distributed import join
from rankwise.train.job import Outcome, TrainRequest
from rankwise.train.prepare import prepare
from rankwise.train.step import Trainer
from tests.tiny import SETTINGS, last_step, saved_steps, train_words

RARELY = {"log.every": 1000, "checkpoint.every": 1000, "eval.every": 0}


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    yield join(f"file://{tmp_path / 'ranks'}")
    dist.destroy_process_group()


@pytest.fixture
def train(world, tokens, tmp_path, monkeypatch):
    """Return a function that trains for 40 steps, and calls `during(step)` inside each."""
    monkeypatch.setattr(metrics, "UNREAD_SECONDS", 1e9)  # so the results are read every ten steps, on any CPU
    real_step = Trainer.step

    def train(during, signalled=lambda: False):
        def step(trainer, number, batch):
            result = real_step(trainer, number, batch)
            during(number)
            return result

        monkeypatch.setattr(Trainer, "step", step)
        settings = SETTINGS | RARELY | {"data.path": tokens}
        with prepare(TrainRequest(tmp_path / "run", "tiny", settings, ranks=1)) as plan:
            return loop.train(plan, world, signalled)

    return train


def test_between_readings_the_loop_calls_no_collective_and_leaves_the_disk_alone(train, monkeypatch):
    calls = []
    calls_by_step = {}

    def count(owner, name):
        real = getattr(owner, name)

        def counted(*args, **options):
            if threading.current_thread() is threading.main_thread():
                calls.append(name)
            return real(*args, **options)

        monkeypatch.setattr(owner, name, counted)

    def record_calls(step):
        calls_by_step[step] = calls.copy()
        calls.clear()

    count(dist, "all_reduce")
    count(Path, "stat")
    count(torch.Tensor, "tolist")
    train(record_calls)
    of_the_step_itself = calls_by_step[3]
    assert "stat" not in of_the_step_itself
    assert [step - 1 for step in range(3, 41) if calls_by_step[step] != of_the_step_itself] == [11, 21, 31]
    assert calls_by_step[12] == ["all_reduce", "tolist", *of_the_step_itself]


@pytest.mark.parametrize(("unread_seconds", "stops_at"), [(1e-12, 5), (1e9, 11)], ids=["long steps", "short steps"])
def test_a_signal_stops_the_run_at_the_next_reading(unread_seconds, stops_at, train, tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "UNREAD_SECONDS", unread_seconds)
    steps = []
    assert train(steps.append, lambda: 5 in steps) == Outcome("stopped", stops_at)
    assert saved_steps(tmp_path / "run") == [stops_at]


def steps_with(due_field, tokens, folder, settings, rungs=None):
    """Return the steps after which something is due in a run of 40 steps."""
    with prepare(TrainRequest(folder, "tiny", SETTINGS | settings | {"data.path": tokens}, ranks=1)) as plan:
        schedule = loop.StepSchedule(replace(plan, rungs=rungs))
    return [step for step in range(1, 41) if getattr(schedule.at(step), due_field)]


def test_the_last_step_is_logged_evaluated_and_saved_whatever_the_intervals(tokens, tmp_path):
    settings = {"log.every": 25, "eval.every": 15, "checkpoint.every": 18}
    assert steps_with("log", tokens, tmp_path, settings) == [1, 15, 25, 30, 40]
    assert steps_with("evaluate", tokens, tmp_path, settings) == [15, 30, 40]
    assert steps_with("save", tokens, tmp_path, settings) == [18, 36, 40]


def test_with_evaluation_off_only_a_sweep_that_prunes_evaluates(tokens, tmp_path):
    rungs = SimpleNamespace(steps={10, 20})
    assert steps_with("evaluate", tokens, tmp_path, RARELY) == []
    assert steps_with("evaluate", tokens, tmp_path, RARELY, rungs) == [10, 20, 40]
    assert steps_with("compare_trials", tokens, tmp_path, RARELY, rungs) == [10, 20]


def test_an_error_of_the_file_server_does_not_end_the_polling(world):
    class StopFile:
        answers = iter([False, OSError("Stale file handle"), True])

        def exists(self):
            answer = next(self.answers)
            if isinstance(answer, OSError):
                raise answer
            return answer

    before = set(threading.enumerate())
    with stopping.StopVote(lambda: False, StopFile()) as vote:
        for thread in set(threading.enumerate()) - before:
            thread.join(60)
        vote.cast()
        assert vote.result()


def test_garbage_is_collected_only_between_steps_after_the_first(train, monkeypatch):
    monkeypatch.setattr(garbage, "FULL_COLLECTION_STEPS", 25)
    enabled = []
    generations = {}

    def record_collection(phase, facts):
        if phase == "start" and not gc.isenabled():
            generations.setdefault(len(enabled), []).append(facts["generation"])

    gc.callbacks.append(record_collection)
    try:
        train(lambda step: enabled.append(gc.isenabled()))
    finally:
        gc.callbacks.remove(record_collection)
    assert enabled == [True] + [False] * 39
    young_only = {step: [1] for step in range(1, 41)}
    assert generations == young_only | {1: [2], 25: [2]}
    assert gc.isenabled()


def test_automatic_collection_is_back_after_a_failure(train):
    with pytest.raises(ZeroDivisionError):
        train(lambda step: 1 / (3 - step))
    assert gc.isenabled()


@pytest.mark.slow
def test_all_ranks_stop_at_one_step_for_one_ranks_signal_and_may_open_more_files(tokens, tmp_path, start):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))

    settings = [f"{key}={10**6}" for key in ("train.steps", "log.every", "checkpoint.every", "eval.every")]
    command = start(*train_words(tokens, tmp_path, *settings, "--ranks", 2), preexec_fn=few_files)
    ranks = command.until(lambda: last_step(tmp_path)).ranks()
    assert [rank.rlimit(resource.RLIMIT_NOFILE) for rank in ranks] == [(1000, 1000)] * 2
    ranks[1].terminate()
    command.finish(0)
    (step,) = saved_steps(tmp_path)
    assert f"stopped at step {step}" in command.out
