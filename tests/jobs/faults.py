"""Planting a fault in a task, so that no test has to race against the task's end."""

import time
from contextlib import suppress
from pathlib import Path

import psutil


class Faults:
    def __init__(self, folder):
        self._folder = folder
        self.env = {"PYTHONPATH": str(Path(__file__).with_name("planted")), "PLANTED_FAULTS": str(folder)}

    def plant(self, task, fault):
        """After its first save, the task will `kill` itself, `raise`, `hang`, or `dawdle` until it is stopped."""
        (self._folder / task).write_text(fault)

    def has_struck(self, task):
        return not (self._folder / task).exists()

    def export(self, monkeypatch):
        """Pass the faults on to the jobs that this process submits."""
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
