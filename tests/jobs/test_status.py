"""`status` on folders alone. What it says of live Slurm jobs is in test_recovery.py."""

import json
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise import api
from rankwise.core import files
from rankwise.store.run import RunFolder
from tests.stored_events import add_event
from tests.tiny import last_step, metrics, rankwise, train_words


def test_a_folder_of_runs_takes_one_call_to_slurm(finished_run, tmp_path):
    for number, name in enumerate(["done", "group/queued", "group/running", "group/gone\x1b[2J"]):
        run = RunFolder(shutil.copytree(finished_run, tmp_path / "runs" / name))
        if number:
            add_event(run.path, "submitted", job_id=str(number), ranks=1)
        if number > 1:
            add_event(run.path, "start", job_id=str(number), step=40)
    (tmp_path / "squeue").write_text(
        f"#!/bin/sh\necho >>{tmp_path}/calls\necho '1|1|PENDING|1:00||Priority'; echo '2|2|RUNNING|2:00:00|n1|None'"
    )
    (tmp_path / "squeue").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    shown = json.loads(rankwise("status", tmp_path / "runs", "--json", env=env).out)
    assert (tmp_path / "calls").read_text() == "\n"
    assert [(run["state"], run["reason"], run["job_seconds_left"]) for run in shown["runs"]] == [
        ("finished", "", None),
        ("failed", "killed", None),
        ("queued", "Priority", None),
        ("running", "", 7200),
    ]
    assert (shown["runs"][0]["step"], shown["runs"][0]["loss"]) == (40, metrics(finished_run)[-1]["loss"])
    table = rankwise("status", tmp_path / "runs", env=env).out
    assert "queued (Priority)" in table
    assert "2: finished, killed" in table
    assert "\x1b" not in table


def test_a_folder_without_runs_is_said_to_be_one(tmp_path):
    (tmp_path / "run.json").write_text("{}")
    assert "There is no run in" in rankwise("status", tmp_path, status=2).err


@pytest.mark.slow
def test_follow_shows_the_ranks_until_the_run_is_killed(tokens, tmp_path, start):
    training = start(*train_words(tokens, tmp_path, "train.steps=1000000", "--ranks", 2))
    training.until(lambda: last_step(tmp_path) and len(RunFolder(tmp_path).newest_telemetry()) == 2)
    following = start("status", tmp_path, "--follow")
    following.until(lambda: "COLLECTIVES" in following.out)
    training.kill()
    assert api.status(tmp_path)[0].state == "failed"
    assert "failed (killed)" in following.finish(0).out.rpartition("STATE")[2]


@given(st.lists(st.integers(0, 10**9)), st.integers(1, 99))
def test_the_tail_of_a_file_is_its_last_whole_records(tmp_path_factory, numbers, size):
    lines = [b'{"n":%d}\n' % number for number in numbers]
    path = tmp_path_factory.getbasetemp() / "tail.jsonl"
    path.write_bytes(b"".join(lines))
    inside = [number for at, number in enumerate(numbers) if len(b"".join(lines[at:])) <= size]
    assert [row["n"] for row in files.tail_jsonl(path, size)] == inside
