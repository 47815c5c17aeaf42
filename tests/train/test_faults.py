"""Damage, full disks, stop requests and divergence, in real jobs."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rankwise.core.files import read_jsonl
from tests.tiny import (
    assert_identical,
    curve,
    free_port,
    last_step,
    metrics,
    rankwise,
    saved_steps,
    snapshot,
    state,
    torchrun,
    train_words,
)

pytestmark = pytest.mark.slow

ENDLESS = ["train.steps=1000000", "checkpoint.every=1000000", "optim.schedule=constant"]
FAULTY = Path(__file__).with_name("faulty.py")


def test_damaged_checkpoints_are_named_and_the_one_before_is_used(tokens, tmp_path):
    words = train_words(tokens, tmp_path, "train.parallel=fsdp", "checkpoint.keep=3", "--ranks", 2)
    rankwise(*words)
    expected, expected_curve = state(tmp_path), curve(tmp_path)
    cut, flipped = (tmp_path / f"checkpoints/step-{step}/rank-00001.safetensors" for step in (40, 30))
    for path in (cut, flipped):
        content = path.read_bytes()
        path.unlink()  # `expected` may be a view of it
        path.write_bytes(content[:-1] + (b"" if path == cut else bytes([content[-1] ^ 1])))

    err = rankwise(*words).err
    for step in (40, 30):
        assert f"step-{step} is damaged: rank-00001.safetensors" in err
        assert (tmp_path / f"checkpoints/damaged-step-{step}").is_dir()
    assert "Resuming from step 20" in err
    assert_identical(state(tmp_path), expected)
    assert curve(tmp_path) == expected_curve


def assert_survives_a_failed_save(run, ranks, make_room, **options):
    good = snapshot(run / "checkpoints")
    words = ["train", "train.steps=60", "checkpoint.keep=1", "--out", run]
    err = rankwise(*words, "--ranks", ranks, status=1, **options).err
    assert "Step 50 was not saved" in err
    assert "The checkpoint of step 40 is safe" in err
    assert "Traceback" not in err
    assert snapshot(run / "checkpoints") == good
    make_room()
    assert "Resuming from step 40" in rankwise(*words, "--ranks", 1).err
    assert saved_steps(run) == [60]
    assert [row["step"] for row in metrics(run)] == list(range(1, 61))
    return err


def test_a_full_disk_leaves_the_last_checkpoint_whole(finished_run, tmp_path):
    def mount(*options):
        return subprocess.run(["mount", "-t", "tmpfs", *options, "tmpfs", tmp_path], capture_output=True).returncode

    size = sum(-(-len(content) // 4096) * 4096 for content in snapshot(finished_run).values())
    if mount("-o", f"size={size + 80_000}"):  # room for logs and half a checkpoint
        pytest.skip("needs the right to mount a tmpfs")
    try:
        run = shutil.copytree(finished_run, tmp_path / "run")
        err = assert_survives_a_failed_save(run, 2, lambda: mount("-o", "remount,size=9M"))
        assert "No space left on device" in err
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_quota_leaves_the_last_checkpoint_whole(finished_run, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    run = shutil.copytree(finished_run, tmp_path / "run")
    err = assert_survives_a_failed_save(run, 1, lambda: None, preexec_fn=limit, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert "File too large" in err


def test_sigterm_ctrl_c_and_stop_each_save_and_lose_no_step(tokens, tmp_path, start):
    run, reached = tmp_path / "run", 0
    words = train_words(tokens, run, *ENDLESS, "--ranks", 2)
    ways = [
        lambda command: command.process.terminate(),
        lambda command: os.killpg(command.process.pid, signal.SIGINT),  # as a terminal does
        lambda command: command.ranks()[1].terminate(),
        lambda command: rankwise("stop", run),
    ]
    for stop in ways:
        command = start(*words).until(lambda due=reached + 3: last_step(run) >= due)
        stop(command)
        command.finish(0)
        reached = last_step(run)
        assert saved_steps(run)[-1] == reached
        assert f"stopped at step {reached}" in command.out
        assert "Traceback" not in command.err
    assert "not running" in rankwise("stop", run).out
    ends = [event["state"] for event in read_jsonl(run / "attempts.jsonl") if event["event"] == "end"]
    assert ends == ["stopped"] * 4

    rankwise(*train_words(tokens, tmp_path / "calm", *ENDLESS, f"train.steps={reached}", "--ranks", 2))
    assert_identical(state(run), state(tmp_path / "calm"))


def test_ctrl_c_during_start_up_ends_cleanly(tokens, tmp_path, start):
    command = start(*train_words(tokens, tmp_path, *ENDLESS, "--ranks", 2))
    command.until((tmp_path / "logs/rank-1.log").exists)
    os.killpg(command.process.pid, signal.SIGINT)
    assert "stopped at step 0" in command.finish(0).out
    assert "Traceback" not in command.err


def test_sigterm_to_torchrun_saves(tokens, tmp_path, start):
    command = start(*train_words(tokens, tmp_path, *ENDLESS), program=torchrun(2, "-m", "rankwise"))
    command.until(lambda: last_step(tmp_path) >= 3).process.terminate()
    command.process.wait(60)
    assert saved_steps(tmp_path) == [last_step(tmp_path)]


def test_a_second_writer_is_refused_and_the_first_goes_on(tokens, tmp_path, start):
    words = train_words(tokens, tmp_path, *ENDLESS)
    first = start(*words).until(lambda: last_step(tmp_path))
    assert f"in use by process {first.process.pid}" in rankwise(*words, status=2).err
    seen = last_step(tmp_path)
    first.until(lambda: last_step(tmp_path) > seen)
    rankwise("stop", tmp_path)
    assert [row["step"] for row in metrics(tmp_path)] == list(range(1, saved_steps(tmp_path)[-1] + 1))
    first.finish(0)


def test_nan_on_one_rank_skips_that_step_on_all_and_nan_weights_are_never_saved(tokens, tmp_path):
    words = train_words(tokens, tmp_path, "train.parallel=fsdp", "checkpoint.every=1", "checkpoint.keep=9")
    err = rankwise(3, 7, *words, "log.every=100", program=torchrun(2, FAULTY), status=1).err
    assert "Step 3 was skipped" in err
    assert [(row["step"], row["loss"]) for row in metrics(tmp_path) if row.get("skipped")] == [(3, None)]
    assert "Step 7 was not saved: embed_tokens.weight is not finite" in err
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [f"step-{n}" for n in (1, 2, 4, 5, 6)]
    assert state(tmp_path)["adamw.updates"] == 5
    assert all(tensor.isfinite().all() for tensor in state(tmp_path).values())


@pytest.mark.parametrize(("reading", "ranks"), [("checkpoint.every=1", 1), ("log.every=100", 2)])
def test_a_diverged_run_ends_with_one_message(reading, ranks, tokens, tmp_path):
    """Whether the losses are read at each step or several at a time."""
    words = train_words(tokens, tmp_path, "optim.lr=1e12", "optim.name=adamw", reading, "--ranks", ranks)
    err = rankwise(*words, status=1).err
    assert err.count("has diverged") == 1
    assert "Traceback" not in err
    assert [row.get("skipped") for row in metrics(tmp_path)[-10:]] == [True] * 10
    first_skipped = metrics(tmp_path)[-10]["step"]
    assert saved_steps(tmp_path)[-1:] == ([first_skipped - 1] if reading == "checkpoint.every=1" else [])
    assert all(tensor.isfinite().all() for step in saved_steps(tmp_path) for tensor in state(tmp_path, step).values())


def test_data_that_vanishes_under_a_run_is_named(tokens, tmp_path, start):
    copy, run = shutil.copytree(tokens, tmp_path / "tokens"), tmp_path / "run"
    command = start(*train_words(copy, run, *ENDLESS, "--ranks", 2)).until(lambda: last_step(run))
    os.truncate(copy / "train-00000.npy", 0)
    assert "train-00000.npy has become shorter" in command.finish(1).err
    assert "Traceback" not in command.err


def test_a_rank_that_cannot_see_the_run_folder_is_named_before_any_step(tokens, tmp_path, start):
    """Rank 1 gets an empty file system over the folder, as a second node would have for /tmp."""
    private = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    words, program = train_words(tokens, tmp_path / "run"), [sys.executable, "-m", "rankwise"]
    first = start(*words, env=env | {"RANK": "0"})
    start(*words, program=[*private, *program], env=env | {"RANK": "1"})
    assert "a file system that all nodes share" in first.finish(2).err
    assert metrics(tmp_path / "run") == []


def test_a_live_run_can_be_exported_while_it_replaces_its_checkpoints(tokens, tmp_path, start):
    run = tmp_path / "run"
    start(*train_words(tokens, run, *ENDLESS, "checkpoint.every=5", "checkpoint.keep=1")).until(
        lambda: saved_steps(run)
    )
    rankwise("export", run, "--out", tmp_path / "model")
    assert rankwise("generate", run, "--prompt", "the").out.startswith("the")
