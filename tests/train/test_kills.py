"""After SIGKILL, the same command ends where an undisturbed run does, bit for bit.

Each layout gets another kind of kill.
"""

import time
from contextlib import suppress

import psutil
import pytest

from rankwise.store.run import RunFolder
from tests.tiny import assert_identical, curve, last_step, saved_steps, state, train_words
from tests.train.forked_ranks import rankwise_on_ranks

pytestmark = pytest.mark.slow

STEPS = 40
COMMON = [f"train.steps={STEPS}", "train.batch=9", "train.micro_batch=2", "checkpoint.every=3"]


class Experiment:
    """A run to disturb, and the same run undisturbed."""

    def __init__(self, tokens, folder, ranks, *settings):
        self.ranks = ranks
        self.run = folder / "run"
        self.words = train_words(tokens, self.run, *COMMON, *settings, "--ranks", ranks)
        self.undisturbed = folder / "undisturbed"
        rankwise_on_ranks(ranks, *train_words(tokens, self.undisturbed, *COMMON, *settings))

    def resume(self):
        step = RunFolder(self.run).checkpoints.newest().step
        assert step < STEPS
        assert f"Resuming from step {step}" in rankwise_on_ranks(self.ranks, *self.words).err

    def assert_as_if_undisturbed(self):
        assert_identical(state(self.run), state(self.undisturbed))
        assert curve(self.run) == curve(self.undisturbed)
        assert [row["step"] for row in curve(self.run)] == list(range(1, STEPS + 1))
        folders = {path.name for path in (self.run / "checkpoints").iterdir()}
        assert folders == {f"step-{step}" for step in saved_steps(self.undisturbed)}


def is_between_checkpoints(run):
    """Tell whether the run has a checkpoint, and steps after it that a kill will lose."""
    saved = saved_steps(run)
    return bool(saved) and last_step(run) > saved[-1]


def half_written(run):
    """Return the folders of checkpoints that are being written."""
    newest = max(saved_steps(run), default=0)
    return [path for path in run.glob("checkpoints/.partial-*") if int(path.name.split("-")[1]) > newest]


def kill_during_a_save(command, run):
    """Freeze the ranks as a save appears, and kill only once it is certain that they were caught inside it."""
    command.until(lambda: saved_steps(run))
    ranks = command.ranks()
    while True:
        command.until(lambda: half_written(run), pause=0.002)
        for rank in ranks:
            rank.suspend()
        command.until(lambda: all(rank.status() == psutil.STATUS_STOPPED for rank in ranks))
        if half_written(run):
            command.kill()
            return
        for rank in ranks:
            rank.resume()


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_hsdp_is_killed_during_a_save(tokens, tmp_path, start):
    experiment = Experiment(tokens, tmp_path, 4, "train.parallel=hsdp", "optim.name=muon")
    kill_during_a_save(start(*experiment.words), experiment.run)
    assert half_written(experiment.run)
    experiment.resume()
    experiment.assert_as_if_undisturbed()


def test_fsdp_loses_a_rank_and_the_launcher_restarts_all(tokens, tmp_path, start):
    experiment = Experiment(tokens, tmp_path, 2, "train.parallel=fsdp", "optim.name=adamw")
    command = start(*experiment.words).until(lambda: is_between_checkpoints(experiment.run))
    command.ranks()[1].kill()
    err = command.finish(0).err
    assert "Rank 1 was killed by SIGKILL. Memory was not short" in err
    assert "Traceback" not in err
    assert err.count("Resuming from step") == 1
    experiment.assert_as_if_undisturbed()


def test_ddp_loses_its_launcher_and_the_ranks_end_too(tokens, tmp_path, start):
    # Two ranks' gradients add up alike in any order, so this needs three.
    experiment = Experiment(tokens, tmp_path, 3, "train.parallel=ddp", "optim.name=muon")
    command = start(*experiment.words).until(lambda: is_between_checkpoints(experiment.run))
    ranks = command.ranks()
    command.process.kill()
    deadline = time.monotonic() + 60
    while not all(is_gone(rank) for rank in ranks):
        assert time.monotonic() < deadline, "a rank has outlived its launcher"
        time.sleep(0.02)
    experiment.resume()
    experiment.assert_as_if_undisturbed()
