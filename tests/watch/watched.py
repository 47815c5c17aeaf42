"""Running the jobs in jobs/ under `rankwise watch`."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.stored_events import events
from tests.tiny import free_port, torchrun

JOBS = Path(__file__).with_name("jobs")


def job(launcher, fault, rank, run, ranks=2):
    if launcher == "torchrun":
        return torchrun(ranks, JOBS / "ddp.py", fault, rank)
    if launcher == "spawn":
        place = ["MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}"]
        return ["env", *place, sys.executable, JOBS / "ddp.py", fault, rank, ranks]
    return [sys.executable, JOBS / "lit.py", fault, rank, run / "lightning"]


def watch_words(run, command, *flags):
    return ["watch", "--out", run, *flags, "--", "env", f"TEST_JOB={run}", *command]


def survivors(run):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TEST_JOB") == str(run) and process.pid != os.getpid():
                found.append(process.cmdline())
    return found


def warnings(run):
    return [event["message"] for event in events(run) if event["event"] == "warning"]


def line_with(script, text):
    (number,) = [n for n, line in enumerate((JOBS / script).read_text().splitlines(), 1) if text in line]
    return f"{script}:{number} "
