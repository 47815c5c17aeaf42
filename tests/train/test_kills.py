"""SIGKILL, again and again, and the same command still ends where an undisturbed run does, bit for bit."""

import itertools
import random
import time
from contextlib import suppress

import psutil
import pytest

from rankwise.store.run import RunFolder
from tests.tiny import assert_identical, curve, last_step, rankwise, saved_steps, state, train_words

pytestmark = pytest.mark.slow

# Two ranks' gradients add up alike in any order, so DDP needs three. FSDP with Muon is killed in the Slurm tests.
USUAL = [(2, "fsdp", "adamw"), (3, "ddp", "muon"), (4, "hsdp", "muon")]
FURTHER = [
    pytest.param(*layout, marks=pytest.mark.exhaustive)
    for layout in itertools.product((1, 2, 4), ("ddp", "fsdp"), ("muon", "adamw"))
    if layout not in USUAL
]


def half_written(run):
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
            return command.kill()
        for rank in ranks:
            rank.resume()


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(("ranks", "parallel", "optimizer"), [*USUAL, *FURTHER])
def test_a_run_killed_twice_ends_bit_identical(ranks, parallel, optimizer, tokens, tmp_path, start):
    chance = random.Random(f"{ranks} {parallel} {optimizer}")
    steps = 160 if ranks == 1 else 40  # so that the end is always some way off when a kill is due
    settings = [f"train.parallel={parallel}", f"optim.name={optimizer}", f"train.steps={steps}", "train.batch=9"]
    settings += ["train.micro_batch=2", "checkpoint.every=3", "--ranks", ranks]
    calm, run = tmp_path / "calm", tmp_path / "run"
    rankwise(*train_words(tokens, calm, *settings))

    kill_during_a_save(start(*train_words(tokens, run, *settings)), run)
    assert half_written(run)

    command, due = start(*train_words(tokens, run, *settings)), last_step(run) + chance.randint(4, 9)
    processes = command.until(lambda: last_step(run) >= due).ranks()
    time.sleep(chance.uniform(0, 0.03))
    if optimizer == "muon":  # one rank dies, and the launcher says which and starts them all again
        victim = chance.randrange(ranks)
        processes[victim].kill()
        assert f"Rank {victim} was killed by SIGKILL. Memory was not short" in command.finish(0).err
        assert "Traceback" not in command.err
        assert command.err.count("Resuming from step") == 2
    else:  # the launcher dies, and its ranks follow
        command.process.kill()
        psutil.wait_procs(processes, timeout=2)
        assert all(map(is_gone, processes))
        resumed = RunFolder(run).checkpoints.newest().step
        assert resumed < steps
        assert f"Resuming from step {resumed}" in rankwise(*train_words(tokens, run, *settings)).err

    assert_identical(state(run), state(calm))
    assert curve(run) == curve(calm)
    assert [row["step"] for row in curve(run)] == list(range(1, steps + 1))
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == sorted(
        f"step-{n}" for n in saved_steps(calm)
    )
