import json
import math
import os
import pty
import re
import shutil
import threading
from contextlib import suppress

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rankwise.core.files import read_jsonl
from rankwise.train import trackers
from tests.tiny import last_step, metrics, rankwise, train_words


def test_metrics_have_each_step_and_show_learning(finished_run):
    rows = metrics(finished_run)
    assert [row["step"] for row in rows] == list(range(1, 41))
    assert [row["step"] for row in rows if "val_loss" in row] == [20, 40]
    assert rows[0]["loss"] == pytest.approx(math.log(257), abs=0.2)
    assert rows[-1]["val_loss"] < 3
    assert (rows[-1]["tokens"], rows[3]["lr"], rows[-1]["lr"]) == (40 * 7 * 16, 0.01, 0.001)
    assert all(row["tokens_per_s"] > 0 and row["grad_norm"] > 0 and row["mfu"] >= 0 for row in rows)


def test_attempts_say_where_and_with_what_the_run_was_made(finished_run):
    start, ready, *saves, end = read_jsonl(finished_run / "attempts.jsonl")
    assert [save["step"] for save in saves] == [10, 20, 30, 40]
    assert torch.__version__.startswith(start["versions"]["torch"])
    assert {"git_commit", "job_id", "layout"} < start.keys()
    assert (ready["hosts"], end["state"], end["step"]) == ([os.uname().nodename], "finished", 40)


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


def wandb_history(folder):
    """From the offline client's own file: a 7-byte header, then blocks of 32 KiB with framed protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    raw, at, payload, rows = next(folder.glob("*.wandb")).read_bytes(), 7, b"", []
    while at + 7 <= len(raw):
        length, kind = int.from_bytes(raw[at + 4 : at + 6], "little"), raw[at + 6]
        payload += raw[at + 7 : at + 7 + length]
        at += 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # a whole record, or its last part
            if items := Record.FromString(payload).history.item:
                rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in items})
            payload = b""
    return rows


@pytest.mark.slow
def test_wandb_and_tensorboard_mirror_the_record_across_a_rollback(tokens, tmp_path):
    run = tmp_path / "run"
    words = train_words(tokens, run, "log.wandb=lab/project", "log.tensorboard=true")
    env = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    rankwise(*words, env=env)
    shutil.rmtree(run / "checkpoints/step-40")
    rankwise(*words, env=env)

    losses = {row["step"]: row["loss"] for row in metrics(run)}
    pieces = sorted(run.glob("wandb/offline-run-*"))
    assert [piece.name.split("-")[-1] for piece in pieces] == [json.loads((run / "run.json").read_text())["id"]] * 2
    first, second = ({row["_step"]: row["loss"] for row in wandb_history(piece)} for piece in pieces)
    assert first == losses
    assert second == {step: losses[step] for step in range(31, 41)}
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == list(losses.items())


@pytest.mark.slow
def test_failing_mirrors_do_not_stop_training(tokens, tmp_path):
    (tmp_path / "tensorboard").write_text("a file in the way")
    words = train_words(tokens, tmp_path, "log.wandb=lab/not:a#project", "log.tensorboard=true")
    err = rankwise(*words).err
    assert "goes on without wandb" in err
    assert "goes on without tensorboard" in err
    assert last_step(tmp_path) == 40


def test_a_hung_mirror_holds_up_neither_steps_nor_the_end(monkeypatch, caplog):
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 0.01)
    release = threading.Event()
    mirror = trackers.Tracker("stuck", lambda job, rows: release.wait(), job=None)
    for step in range(2 * trackers.MAX_WAITING_ROWS):
        mirror.send({"step": step})
    mirror.close()
    release.set()
    assert "stuck did not finish" in caplog.text
