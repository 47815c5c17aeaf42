"""metrics.jsonl, attempts.jsonl, the progress line, and the copies for W&B and TensorBoard."""

import json
import math
import os
import pty
import re
import shutil
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rankwise.core.files import read_jsonl
from rankwise.store.run import RunFolder
from rankwise.train import trackers
from tests.tiny import last_step, metrics, rankwise, train_words
from tests.train.wandb_files import wandb_exit_codes, wandb_losses, wandb_variables


def test_metrics_have_each_step_and_show_learning(finished_run):
    rows = metrics(finished_run)
    assert [row["step"] for row in rows] == list(range(1, 41))
    assert [row["step"] for row in rows if "val_loss" in row] == [20, 40]
    assert rows[0]["loss"] == pytest.approx(math.log(257), abs=0.2)
    assert rows[-1]["val_loss"] < 3
    assert rows[-1]["tokens"] == 40 * 7 * 16
    assert rows[3]["lr"] == 0.01  # at the end of the warm-up
    assert rows[-1]["lr"] == 0.001
    for row in rows:
        assert row["tokens_per_s"] > 0
        assert row["grad_norm"] > 0
        assert row["mfu"] >= 0


def test_attempts_say_where_and_with_what_the_run_was_made(finished_run):
    start, ready, *saves, end = read_jsonl(finished_run / "attempts.jsonl")
    assert [save["step"] for save in saves] == [10, 20, 30, 40]
    assert torch.__version__.startswith(start["versions"]["torch"])
    assert {"git_commit", "job_id", "layout"} < start.keys()
    assert ready["hosts"] == [os.uname().nodename]
    assert end["state"] == "finished"
    assert end["step"] == 40


@pytest.mark.slow
def test_a_terminal_gets_a_live_line_and_a_log_gets_plain_ones(finished_run, tokens, tmp_path, start):
    ours, theirs = pty.openpty()
    command = start(*train_words(tokens, tmp_path, "train.steps=200"), stderr=theirs, env={"TERM": "xterm"})
    os.close(theirs)
    screen = b""
    with suppress(OSError):  # which is how a terminal says that the other side has gone
        while chunk := os.read(ours, 4096):
            screen += chunk
    os.close(ours)
    command.finish()
    line = r"step \d+/\d+  loss \d\.\d+  val \d\.\d+  \S+ tok/s  MFU \d+%  \d:\d\d:\d\d left"
    assert re.search("━.* " + line, screen.decode())
    log = (finished_run / "logs/train.log").read_text()
    assert re.search(f"^{line}$", log, re.MULTILINE)
    assert "\x1b" not in log


@pytest.mark.slow
def test_wandb_and_tensorboard_copy_the_metrics_across_a_rollback(tokens, tmp_path):
    run = tmp_path / "run"
    words = train_words(tokens, run, "log.wandb=lab/project", "log.tensorboard=true")
    env = wandb_variables(tmp_path)
    rankwise(*words, env=env)
    shutil.rmtree(run / "checkpoints/step-40")
    rankwise(*words, env=env)

    losses = {row["step"]: row["loss"] for row in metrics(run)}
    pieces = sorted(run.glob("wandb/offline-run-*"))
    assert [piece.name.split("-")[-1] for piece in pieces] == [json.loads((run / "run.json").read_text())["id"]] * 2
    assert wandb_losses(pieces[0]) == losses
    assert wandb_losses(pieces[1]) == {step: losses[step] for step in range(31, 41)}
    assert wandb_exit_codes(run) == [0, 0]
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == list(losses.items())


def test_wandb_goes_offline_after_a_timeout_and_shows_an_early_end(finished_run, tmp_path, monkeypatch, caplog):
    """The client is offline all the time. Only the answer to its first start is replaced, with that of a timeout."""
    import wandb
    from wandb.errors.util import ProtobufErrorHandler

    answers = iter([wandb.errors.CommError("Timed out initializing run"), None])
    monkeypatch.setattr(ProtobufErrorHandler, "to_exception", lambda _: next(answers))
    for name, value in wandb_variables(tmp_path).items():
        monkeypatch.setenv(name, value)
    run = RunFolder(shutil.copytree(finished_run, tmp_path / "run"))
    config = SimpleNamespace(steps=40, log=SimpleNamespace(wandb="lab/project", tensorboard=False))
    (tracker,) = trackers.start_trackers(SimpleNamespace(run=run, run_id="abc", start_step=0, config=config))
    tracker.send({"step": 1, "loss": 2.5})
    tracker.close()
    wandb.teardown()
    assert "W&B records this run offline, because it could not connect: Timed out" in caplog.text
    assert wandb_losses(max(run.path.glob("wandb/offline-run-*"))) == {1: 2.5}
    assert wandb_exit_codes(run.path)[-1] == 255


@pytest.mark.slow
def test_failing_trackers_do_not_stop_training(tokens, tmp_path):
    (tmp_path / "tensorboard").write_text("a file in the way")
    words = train_words(tokens, tmp_path, "log.wandb=lab/not:a#project", "log.tensorboard=true")
    err = rankwise(*words).err
    assert "continues without wandb" in err
    assert "continues without tensorboard" in err
    assert last_step(tmp_path) == 40


def test_a_hung_tracker_holds_up_neither_steps_nor_the_end(monkeypatch, caplog):
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 0.01)
    release = threading.Event()
    tracker = trackers.Tracker("stuck", lambda *_: release.wait(), plan=None)
    for step in range(2 * trackers.MAX_WAITING_ROWS):
        tracker.send({"step": step})
    tracker.close()
    release.set()
    assert "stuck did not finish" in caplog.text
