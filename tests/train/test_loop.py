"""What the loop does between steps. It runs in this process, as the only rank, so that its calls can be counted."""

import gc
import resource
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from rankwise.train import garbage, loop, metrics, stopping
from rankwise.train.distributed import join
from rankwise.train.job import Outcome
from rankwise.train.prepare import TrainRequest, prepare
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
    """Trains for 40 steps, and calls `during(step)` inside each."""
    monkeypatch.setattr(metrics, "UNREAD_SECONDS", 1e9)  # so the results are read every ten steps, on any CPU
    real_step = Trainer.step

    def train(during, signalled=lambda: False):
        def step(trainer, number, batch):
            result = real_step(trainer, number, batch)
            during(number)
            return result

        monkeypatch.setattr(Trainer, "step", step)
        with prepare(TrainRequest(tmp_path / "run", "tiny", SETTINGS | RARELY | {"data.path": tokens}, 1)) as job:
            return loop.train(job, world, signalled)

    return train


def test_between_readings_the_loop_calls_no_collective_and_leaves_the_disk_alone(train, monkeypatch):
    calls, calls_by_step = [], {}

    def count(owner, name):
        real = getattr(owner, name)

        def counted(*args, **options):
            if threading.current_thread() is threading.main_thread():
                calls.append(name)
            return real(*args, **options)

        monkeypatch.setattr(owner, name, counted)

    def note(step):
        calls_by_step[step] = calls.copy()
        calls.clear()

    count(dist, "all_reduce")
    count(Path, "stat")
    count(torch.Tensor, "tolist")
    train(note)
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


def test_an_error_of_the_file_server_does_not_end_the_polling(world):
    class StopFile:
        answers = iter([False, OSError("Stale file handle"), True])

        def exists(self):
            if isinstance(answer := next(self.answers), OSError):
                raise answer
            return answer

    before = set(threading.enumerate())
    with stopping.StopVote(lambda: False, StopFile()) as vote:
        for thread in set(threading.enumerate()) - before:
            thread.join(60)
        assert vote.cast()()


def test_garbage_is_collected_only_between_steps_after_the_first(train, monkeypatch):
    monkeypatch.setattr(garbage, "FULL_COLLECTION_STEPS", 25)
    enabled, generations = [], {}

    def note_collection(phase, facts):
        if phase == "start" and not gc.isenabled():
            generations.setdefault(len(enabled), []).append(facts["generation"])

    gc.callbacks.append(note_collection)
    try:
        train(lambda step: enabled.append(gc.isenabled()))
    finally:
        gc.callbacks.remove(note_collection)
    assert enabled == [True] + [False] * 39
    assert generations == {step: [2] if step in (1, 25) else [1] for step in range(1, 41)}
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
