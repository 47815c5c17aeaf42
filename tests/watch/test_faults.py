"""Faults in real jobs that know nothing of rankwise.

These tests check what the probe and the watcher observe. test_verdicts.py has more cases of what follows from that.
"""

import re
import signal
import sys
import time

import psutil
import pytest
import torch

from rankwise import api
from rankwise.store.run import RunFolder
from tests.tiny import rankwise
from tests.watch.watched import job, location, survivors, warnings, watch_words

pytestmark = pytest.mark.slow


def diagnose(run, command, *flags, **options):
    """Run a job that fails, check that it is ended cleanly, and return its verdict."""
    done = rankwise(*watch_words(run, command, *flags), status=1, **options)
    found = api.doctor(run)
    assert f"rankwise: Cause: {found.cause}" in done.err
    assert "watching failed" not in done.err
    assert survivors(run) == []
    return found


@pytest.mark.parametrize(
    ("launcher", "fault", "rank", "cause", "line"),
    [
        ("torchrun", "mismatch", 0, "collective-mismatch", "only one rank logs"),
        ("torchrun", "exception", 1, "user-exception", "no such column"),
        ("spawn", "segfault", 1, "unknown", "SIGSEGV"),
        ("lightning", "uneven", 1, "uneven-batches", "trainer.fit"),
    ],
)
def test_the_cause_the_rank_and_the_line_are_named(launcher, fault, rank, cause, line, tmp_path):
    found = diagnose(tmp_path, job(launcher, fault, rank, tmp_path), "--stall-after", 4)
    assert found.cause == cause
    assert found.rank == rank
    script = "lit.py" if launcher == "lightning" else "ddp.py"
    assert location(script, line) in "\n".join(found.evidence)


def test_a_rank_that_is_stopped_by_a_signal_is_named(tmp_path):
    found = diagnose(tmp_path, job("spawn", "frozen", 1, tmp_path), "--stall-after", 4)
    assert found.cause == "rank-stalled"
    assert found.rank == 1
    assert "stopped by a signal" in "\n".join(found.evidence)
    assert "what stopped the process" in found.fix


def test_a_job_that_dies_of_its_own_timeout_is_judged_by_its_state_before(tmp_path):
    found = diagnose(tmp_path, job("spawn", "uneven", 0, tmp_path), env={"JOB_TIMEOUT": "12"})
    assert found.cause == "uneven-batches"
    assert found.rank == 0


def test_a_leak_in_loader_workers_is_announced_and_then_named(tmp_path):
    limit = "3000M" if torch.version.cuda else "1800M"  # that build takes more to begin with
    found = diagnose(tmp_path, job("lightning", "leak", 1, tmp_path), "--memory-limit", limit)
    assert found.cause == "host-oom"
    assert found.rank == 1
    assert re.search("has a leak.*loader workers", found.summary)
    assert "Dataset" in found.fix
    assert re.search(r"grows .*/h, in rank 1's loader workers; limit in about", "\n".join(warnings(tmp_path)))


def test_a_silent_kill_at_the_limit_is_blamed_on_memory(tmp_path):
    program = "import os, time; held = b'x' * 2**27; time.sleep(3); os.kill(os.getpid(), 9)"
    words = watch_words(tmp_path, [sys.executable, "-c", program])
    rankwise(*words, status=128 + signal.SIGKILL, env={"SLURM_MEM_PER_NODE": "128"})
    assert api.doctor(tmp_path).cause == "host-oom"


def test_a_straggler_is_named_and_a_signal_ends_the_job_without_a_verdict(tmp_path, start):
    command = start(*watch_words(tmp_path, job("spawn", "straggler", 1, tmp_path)))
    command.until(lambda: warnings(tmp_path))
    assert re.match(r"rank 1 on \S+ is a straggler.*DataLoader", warnings(tmp_path)[0])
    assert api.status(tmp_path)[0].state == "running"
    assert api.doctor(tmp_path).cause == "healthy"
    row = RunFolder(tmp_path).newest_telemetry()[0]
    for key in ("collectives", "batches", "memory", "memory_limit", "files", "waiting"):
        assert row[key] > 0, key

    command.process.terminate()
    assert "Cause:" not in command.finish(128 + signal.SIGTERM).err
    assert api.status(tmp_path)[0].state == "stopped"
    assert api.doctor(tmp_path).cause == "cancelled"
    assert survivors(tmp_path) == []


def test_a_slow_but_healthy_job_raises_no_alarm(tmp_path):
    done = rankwise(*watch_words(tmp_path, job("torchrun", "slow", 0, tmp_path), "--stall-after", 4))
    assert done.out.count("is done") == 2
    assert len(re.findall("rankwise:", done.err)) == done.err.count("no GPU metrics") <= 1
    assert api.doctor(tmp_path).cause == "healthy"
    assert warnings(tmp_path) == []
    assert sorted(RunFolder(tmp_path).newest_telemetry()) == [0, 1]


def test_a_job_that_was_suspended_is_not_stalled(tmp_path, start):
    command = start(*watch_words(tmp_path, job("spawn", "endless", 0, tmp_path), "--stall-after", 4))
    command.until(lambda: "step 100" in command.out)
    processes = [psutil.Process(command.process.pid), *psutil.Process(command.process.pid).children(recursive=True)]
    processes[-1].suspend()
    time.sleep(1.5)  # so that the other rank is seen to wait
    for process in processes:
        process.suspend()
    time.sleep(6)
    for process in processes:
        process.resume()
    command.until(lambda: "step 300" in command.out)
    assert warnings(tmp_path) == []
