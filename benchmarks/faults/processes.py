"""Finding and signalling a job's processes. The campaign adopts orphans, so they are all its descendants."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

PREFIX = "job:"  # startup/sitecustomize.py puts it before a process's role, to name the process
POLL_SECONDS = 0.02


def find_processes() -> dict[psutil.Process, str]:
    """Return the job's living processes with their roles."""
    roles = {}
    for process in sorted(psutil.Process().children(recursive=True), key=lambda process: process.pid):
        with suppress(psutil.NoSuchProcess):
            name = process.name()
            if (name.startswith(PREFIX) or name == "srun") and process.status() != psutil.STATUS_ZOMBIE:
                roles[process] = name.removeprefix(PREFIX)
    return roles


def send(processes: list[psutil.Process], number: int) -> bool:
    """Signal the processes. Tell whether any of them still existed."""
    has_sent = False
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
            has_sent = True
    return has_sent


def kill_all() -> None:
    """Freeze all the job's processes, so that none sees another die, and kill them."""
    while find_processes():
        processes = list(find_processes())
        send(processes, signal.SIGSTOP)
        send(processes, signal.SIGKILL)
        time.sleep(POLL_SECONDS)


def reap_orphans() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def wait_until(condition: Callable[[], object], seconds: float, pause: float = POLL_SECONDS) -> bool:
    """Tell whether the condition came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True
