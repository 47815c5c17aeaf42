"""Damage, full disks, stop requests and divergence, in real jobs."""

import math
import os
import resource
import shutil
import signal
import subprocess
import sys
from functools import partial

import pytest
import torch

from rankwise import api
from rankwise.core.processes import host_name
from rankwise.train import startup
from rankwise.train.step import Trainer
from tests.stored_events import events
from tests.tiny import (
    assert_identical,
    curve,
    last_step,
    metrics,
    rankwise,
    saved_steps,
    snapshot,
    state,
    train_words,
)
from tests.train.forked_ranks import rankwise_on_ranks
from tests.train.trainers import ENDLESS, flip_last_bit
from tests.train.wandb_files import wandb_exit_codes, wandb_variables

pytestmark = pytest.mark.slow

PAGE_BYTES = 4096
DIVERGING = ["optim.lr=1e12", "optim.name=adamw"]


def test_damaged_checkpoints_are_named_and_the_one_before_is_used(tokens, tmp_path):
    words = train_words(tokens, tmp_path, "train.parallel=fsdp", "checkpoint.keep=3")
    rankwise_on_ranks(2, *words)
    expected_state = state(tmp_path)
    expected_curve = curve(tmp_path)
    newest = tmp_path / "checkpoints/step-40/rank-00001.safetensors"
    content = newest.read_bytes()
    newest.unlink()  # `expected_state` may be a view of it
    newest.write_bytes(content[:-1])
    flip_last_bit(tmp_path / "checkpoints/step-30/rank-00001.safetensors")

    err = rankwise_on_ranks(2, *words).err
    for step in (40, 30):
        assert f"step-{step} is damaged: rank-00001.safetensors" in err
        assert (tmp_path / f"checkpoints/damaged-step-{step}").is_dir()
    assert "Resuming from step 20" in err
    assert_identical(state(tmp_path), expected_state)
    assert curve(tmp_path) == expected_curve


def extend_words(run):
    return ["train", "train.steps=60", "checkpoint.keep=1", "--out", run]


def assert_resumes_from_step_40(run):
    assert "Resuming from step 40" in rankwise_on_ranks(1, *extend_words(run)).err
    assert saved_steps(run) == [60]
    assert [row["step"] for row in metrics(run)] == list(range(1, 61))


def mount_tmpfs(folder, options):
    """Return whether it worked."""
    return subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], capture_output=True).returncode == 0


def test_a_full_disk_leaves_the_last_checkpoint_intact(finished_run, tmp_path):
    pages = sum(math.ceil(len(content) / PAGE_BYTES) for content in snapshot(finished_run).values())
    if not mount_tmpfs(tmp_path, f"size={pages * PAGE_BYTES + 80_000}"):  # room for logs and half a checkpoint
        pytest.skip("needs the right to mount a tmpfs")
    try:
        run = shutil.copytree(finished_run, tmp_path / "run")
        before = snapshot(run / "checkpoints")
        err = rankwise_on_ranks(2, *extend_words(run), status=1).err
        assert "Step 50 was not saved" in err
        assert "No space left on device" in err
        assert snapshot(run / "checkpoints") == before
        mount_tmpfs(tmp_path, "remount,size=9M")
        assert_resumes_from_step_40(run)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_quota_leaves_the_last_checkpoint_intact(finished_run, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    run = shutil.copytree(finished_run, tmp_path / "run")
    before = snapshot(run / "checkpoints")
    err = rankwise(*extend_words(run), status=1, preexec_fn=limit_file_size, env={"PYTHONDONTWRITEBYTECODE": "1"}).err
    assert "Step 50 was not saved" in err
    assert "File too large" in err
    assert "The checkpoint of step 40 is safe" in err
    assert "Traceback" not in err
    assert api.status(run)[0].attempts == ["finished", "disk-full"]
    assert snapshot(run / "checkpoints") == before
    assert_resumes_from_step_40(run)


def test_sigterm_ctrl_c_and_stop_each_save_and_lose_no_step(tokens, tmp_path, start):
    run = tmp_path / "run"
    ways_to_stop = [
        lambda command: command.process.terminate(),
        lambda command: os.killpg(command.process.pid, signal.SIGINT),  # as a terminal does
        lambda command: rankwise("stop", run),
    ]
    reached = 0
    for stop in ways_to_stop:
        command = start(*train_words(tokens, run, *ENDLESS, "--ranks", 2))
        command.until(lambda target=reached + 3: last_step(run) >= target)
        stop(command)
        command.finish(0)
        reached = last_step(run)
        assert saved_steps(run)[-1] == reached
        assert f"stopped at step {reached}" in command.out
        assert "Traceback" not in command.err
    assert "not running" in rankwise("stop", run).out
    assert [event["state"] for event in events(run) if event["event"] == "end"] == ["stopped"] * 3

    undisturbed = tmp_path / "undisturbed"
    rankwise_on_ranks(2, *train_words(tokens, undisturbed, *ENDLESS, f"train.steps={reached}"))
    assert_identical(state(run), state(undisturbed))


def test_ctrl_c_during_start_up_ends_cleanly(tokens, tmp_path, start):
    command = start(*train_words(tokens, tmp_path, *ENDLESS, "--ranks", 2))
    command.until((tmp_path / "logs/rank-1.log").exists)
    os.killpg(command.process.pid, signal.SIGINT)
    assert "stopped at step 0" in command.finish(0).out
    assert "Traceback" not in command.err


def test_a_live_run_refuses_a_second_writer_and_can_be_exported(tokens, tmp_path, start):
    run = tmp_path / "run"
    # With these settings, checkpoints are replaced while they are read.
    words = train_words(tokens, run, *ENDLESS, "checkpoint.every=5", "checkpoint.keep=1")
    first = start(*words).until(lambda: saved_steps(run))
    assert f"in use by process {first.process.pid}" in rankwise(*words, status=2).err
    rankwise_on_ranks(1, "export", run, "--out", tmp_path / "model")
    assert rankwise_on_ranks(1, "generate", run, "--prompt", "the").out.startswith("the")

    seen = last_step(run)
    first.until(lambda: last_step(run) > seen)
    api.stop(run)
    assert [row["step"] for row in metrics(run)] == list(range(1, saved_steps(run)[-1] + 1))
    first.finish(0)


def plant_nan_in_rank_1():
    """Put NaN into the gradients of step 3, and into a weight after step 7."""
    healthy_step = Trainer.step

    def step(trainer, number, batch):
        if number == 3:
            with trainer.model.module.layers[0].register_forward_hook(lambda _, __, output: output * torch.nan):
                return healthy_step(trainer, number, batch)
        result = healthy_step(trainer, number, batch)
        if number == 7:
            trainer.weights()["embed_tokens.weight"].local[-2] = torch.nan  # a byte that the text does not have
        return result

    if os.environ["RANK"] == "1":
        Trainer.step = step


def assert_all_saved_tensors_are_finite(run):
    for step in saved_steps(run):
        for name, tensor in state(run, step).items():
            assert tensor.isfinite().all(), (step, name)


def test_nan_on_one_rank_skips_that_step_on_all_and_nan_weights_are_never_saved(tokens, tmp_path):
    settings = ["train.parallel=fsdp", "checkpoint.every=1", "checkpoint.keep=9", "log.every=100"]
    err = rankwise_on_ranks(2, *train_words(tokens, tmp_path, *settings), setup=plant_nan_in_rank_1, status=1).err
    assert "Step 3 was skipped" in err
    (skipped,) = [row for row in metrics(tmp_path) if row.get("skipped")]
    assert skipped["step"] == 3
    assert skipped["loss"] is None
    assert "Step 7 was not saved: embed_tokens.weight is not finite" in err
    folders = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert folders == [f"step-{step}" for step in (1, 2, 4, 5, 6)]
    assert state(tmp_path)["adamw.updates"] == 5
    assert_all_saved_tensors_are_finite(tmp_path)


def test_a_diverged_run_keeps_the_checkpoint_before_its_first_skipped_step(tokens, tmp_path):
    err = rankwise_on_ranks(1, *train_words(tokens, tmp_path, *DIVERGING, "checkpoint.every=1"), status=1).err
    assert "has diverged" in err
    assert "lower optim.lr," in err
    last_rows = metrics(tmp_path)[-10:]
    assert [row.get("skipped") for row in last_rows] == [True] * 10
    assert saved_steps(tmp_path)[-1] == last_rows[0]["step"] - 1
    assert_all_saved_tensors_are_finite(tmp_path)


def test_a_diverged_run_ends_with_one_message_even_if_several_steps_are_read_at_once(tokens, tmp_path):
    words = train_words(tokens, tmp_path, *DIVERGING, "log.every=100", "log.wandb=lab/project", "--ranks", 2)
    err = rankwise(*words, status=1, env=wandb_variables(tmp_path / "wandb")).err
    assert err.count("has diverged") == 1
    assert wandb_exit_codes(tmp_path) == [1]
    assert "Traceback" not in err
    assert [row.get("skipped") for row in metrics(tmp_path)[-10:]] == [True] * 10
    assert saved_steps(tmp_path) == []


def test_data_that_vanishes_under_a_run_is_named(tokens, tmp_path, start):
    copy = shutil.copytree(tokens, tmp_path / "tokens")
    run = tmp_path / "run"
    command = start(*train_words(copy, run, *ENDLESS, "--ranks", 2)).until(lambda: last_step(run))
    os.truncate(copy / "train-00000.npy", 0)
    assert "train-00000.npy has become shorter" in command.finish(1).err
    assert "Traceback" not in command.err


def enter_own_folder(parent):
    """Give each rank another working directory, so that /proc/self/cwd differs as /tmp does between nodes."""
    startup.FOLDER_PATIENCE_SECONDS = 1
    folder = parent / os.environ["RANK"]
    folder.mkdir()
    os.chdir(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_rank_that_cannot_see_the_run_folder_is_named_before_any_step(tokens, tmp_path):
    words = train_words(tokens, "/proc/self/cwd/run")
    err = rankwise_on_ranks(2, *words, setup=partial(enter_own_folder, tmp_path), status=2).err
    assert f"is not visible on {host_name()}" in err
    assert "a file system that all nodes share" in err
    assert metrics(tmp_path / "0/run") == []
