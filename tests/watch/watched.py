"""Helpers for running the jobs in jobs/ under `rankwise watch`."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.stored_events import events
from tests.tiny import free_port, torchrun

JOBS = Path(__file__).with_name("jobs")
RANKS = 2


def job(launcher, fault, rank, run):
    """Return the command of a job in which `rank` has this fault."""
    if launcher == "torchrun":
        return torchrun(RANKS, JOBS / "ddp.py", fault, rank)
    if launcher == "spawn":
        address = ["MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}"]
        return ["env", *address, sys.executable, JOBS / "ddp.py", fault, rank, RANKS]
    return [sys.executable, JOBS / "lit.py", fault, rank, run / "lightning"]


def watch_words(run, command, *flags):
    """Return the arguments of `rankwise watch`. They mark the job's processes for `survivors`."""
    return ["watch", "--out", run, *flags, "--", "env", f"TEST_JOB={run}", *command]


def survivors(run):
    """Return the command lines of the job's processes that still exist."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TEST_JOB") == str(run) and process.pid != os.getpid():
                found.append(process.cmdline())
    return found


def warnings(run):
    return [event["message"] for event in events(run) if event["event"] == "warning"]


def line_number(script, text):
    """Return the number of the only line of a job's script that contains this text."""
    lines = (JOBS / script).read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if text in line]
    return number


def location(script, text):
    """Return that line as a verdict shows it."""
    return f"{script}:{line_number(script, text)} "
