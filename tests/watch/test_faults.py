"""Faults planted in real jobs that know nothing of rankwise."""

import re
import signal
import time

import psutil
import pytest
import torch

from rankwise import api
from rankwise.store.run import RunFolder
from tests.tiny import rankwise
from tests.watch.watched import job, line_with, survivors, warnings, watch_words

pytestmark = pytest.mark.slow


def diagnose(run, command, *flags, **options):
    done = rankwise(*watch_words(run, command, *flags), status=1, **options)
    found = api.doctor(run)
    assert f"rankwise: Cause: {found.cause}" in done.err
    assert "watching failed" not in done.err
    assert survivors(run) == []
    return found


@pytest.mark.parametrize(
    ("launcher", "fault", "rank", "cause", "line"),
    [
        ("torchrun", "uneven", 1, "uneven-batches", "dist.barrier()"),
        ("torchrun", "mismatch", 0, "collective-mismatch", "only one rank logs"),
        ("torchrun", "exception", 1, "user-exception", "no such column"),
        ("spawn", "stall", 1, "rank-stalled", "a long evaluation"),
        ("spawn", "stuck-loader", 0, "rank-stalled", "enumerate(loader)"),
        ("spawn", "segfault", 1, "unknown", "SIGSEGV"),
        ("lightning", "uneven", 1, "uneven-batches", "trainer.fit"),
        ("lightning", "mismatch", 0, "collective-mismatch", "save_checkpoint"),
        pytest.param("lightning", "stall", 0, "rank-stalled", "uploading samples", marks=pytest.mark.exhaustive),
        pytest.param("lightning", "exception", 1, "user-exception", "too long", marks=pytest.mark.exhaustive),
    ],
)
def test_the_cause_the_rank_and_the_line_are_named(launcher, fault, rank, cause, line, tmp_path):
    found = diagnose(tmp_path, job(launcher, fault, rank, tmp_path), "--stall-after", 4)
    assert (found.cause, found.rank) == (cause, rank)
    assert line_with("lit.py" if launcher == "lightning" else "ddp.py", line) in "\n".join(found.evidence)


def test_a_rank_that_is_frozen_whole_is_named(tmp_path):
    found = diagnose(tmp_path, job("spawn", "frozen", 1, tmp_path), "--stall-after", 4)
    assert (found.cause, found.rank) == ("rank-stalled", 1)
    assert "stopped by a signal" in "\n".join(found.evidence)


def test_a_job_that_dies_of_its_own_timeout_is_judged_as_it_stood(tmp_path):
    found = diagnose(tmp_path, job("spawn", "uneven", 0, tmp_path), env={"JOB_TIMEOUT": "12"})
    assert (found.cause, found.rank) == ("uneven-batches", 0)


def test_a_leak_in_loader_workers_is_announced_and_then_named(tmp_path):
    limit = "3000M" if torch.version.cuda else "1800M"  # that build takes more to begin with
    found = diagnose(tmp_path, job("lightning", "leak", 1, tmp_path), "--memory-limit", limit)
    assert (found.cause, found.rank) == ("host-oom", 1)
    assert "loader workers" in found.summary
    assert re.search(r"grows .*/h, in rank 1's loader workers; limit in about", "\n".join(warnings(tmp_path)))


def test_a_straggler_is_named_and_a_signal_ends_the_job_without_a_verdict(tmp_path, start):
    command = start(*watch_words(tmp_path, job("spawn", "straggler", 1, tmp_path)))
    command.until(lambda: warnings(tmp_path))
    assert re.match(r"rank 1 on \S+ is a straggler.*DataLoader", warnings(tmp_path)[0])
    assert (api.status(tmp_path)[0].state, api.doctor(tmp_path).cause) == ("running", "healthy")
    row = RunFolder(tmp_path).newest_telemetry()[0]
    assert min(row[key] for key in ("collectives", "batches", "memory", "memory_limit", "files", "waiting")) > 0
    command.process.terminate()
    assert "Cause:" not in command.finish(128 + signal.SIGTERM).err
    assert (api.status(tmp_path)[0].state, api.doctor(tmp_path).cause) == ("stopped", "cancelled")
    assert survivors(tmp_path) == []


@pytest.mark.parametrize(("launcher", "fault"), [("torchrun", "slow"), ("lightning", "none")])
def test_a_healthy_job_raises_no_alarm(launcher, fault, tmp_path):
    done = rankwise(*watch_words(tmp_path, job(launcher, fault, 0, tmp_path), "--stall-after", 4))
    assert done.out.count("is done") == 2
    assert len(re.findall("rankwise:", done.err)) == done.err.count("no GPU metrics") <= 1
    assert (api.doctor(tmp_path).cause, warnings(tmp_path)) == ("healthy", [])
    assert sorted(RunFolder(tmp_path).newest_telemetry()) == [0, 1]


def test_a_job_that_was_suspended_whole_is_not_stalled(tmp_path, start):
    command = start(*watch_words(tmp_path, job("spawn", "endless", 0, tmp_path), "--stall-after", 4))
    command.until(lambda: "step 100" in command.out)
    processes = [psutil.Process(command.process.pid), *psutil.Process(command.process.pid).children(recursive=True)]
    processes[-1].suspend()
    time.sleep(1.5)  # so that the other rank is seen to wait
    for action, seconds in (("suspend", 6), ("resume", 0)):
        for process in processes:
            getattr(process, action)()
        time.sleep(seconds)
    command.until(lambda: "step 300" in command.out)
    assert warnings(tmp_path) == []
