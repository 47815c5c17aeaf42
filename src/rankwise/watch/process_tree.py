"""All processes of a job on this node: finding them, weighing them and ending them."""

import os
import signal
import time
from collections.abc import Collection, Iterable
from pathlib import Path

import psutil

from rankwise.errors import ignore

MARK = "RANKWISE_WATCHER"  # in the environment of every descendant, even one that has left its parent


class ProcessTree:
    def __init__(self, mark: str) -> None:
        self._mark = mark
        self._members: dict[int, psutil.Process] = {}

    def adopt(self, pid: int) -> None:
        if pid not in self._members:
            with ignore(psutil.Error):
                self._members[pid] = psutil.Process(pid)

    def refresh(self) -> dict[int, int]:
        """Take in new descendants, and return each member's parent."""
        self._members = {pid: process for pid, process in self._members.items() if _is_alive(process)}
        parents: dict[int, int] = {}
        for process in {*self._members.values(), *psutil.Process().children(recursive=True)}:
            with ignore(psutil.Error):
                parents[process.pid] = process.ppid()
        while born := [pid for pid, parent in parents.items() if parent in self._members and pid not in self._members]:
            for pid in born:
                self.adopt(pid)
                if pid not in self._members:
                    del parents[pid]
        return {pid: parents.get(pid, 0) for pid in self._members}

    def resident(self) -> int:
        """Quick to read, but pages that several members share are counted for each."""
        total = 0
        for process in self._members.values():
            with ignore(psutil.Error):
                total += process.memory_info().rss
        return total

    def running(self, program: str) -> list[int]:
        found = []
        for pid, process in self._members.items():
            with ignore(psutil.Error):
                found += [pid] if process.name() == program else []
        return found

    def send(self, pids: Iterable[int], number: int) -> None:
        for pid in pids:
            self.adopt(pid)
            with ignore(psutil.Error, KeyError):
                self._members[pid].send_signal(number)

    def end(self, patience: float) -> None:
        """SIGTERM, and SIGKILL for whatever is left after `patience`."""
        if patience:
            pids = self._everyone()
            self.send(pids, signal.SIGTERM)
            self.send(pids, signal.SIGCONT)
            self.wait(patience)
        for _ in range(5):  # one may fork while the others are killed
            if not (left := self._everyone()):
                return
            self.send(left, signal.SIGKILL)
            self.wait(2)

    def wait(self, seconds: float, pids: Collection[int] | None = None) -> None:
        deadline = time.monotonic() + seconds
        awaited = [process for pid, process in self._members.items() if pids is None or pid in pids]
        while time.monotonic() < deadline and any(map(_is_alive, awaited)):
            time.sleep(0.02)

    def _everyone(self) -> list[int]:
        for pid in psutil.pids():
            with ignore(psutil.Error, OSError):
                process = psutil.Process(pid)
                if process.uids().real == os.getuid() and process.environ().get(MARK) == self._mark:
                    self.adopt(pid)
        return list(self.refresh())


def proportional_memory(pid: int) -> int:
    """PSS, which divides a shared page among its users, without file pages, which the kernel can drop at any time."""
    with ignore(OSError, KeyError):
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
        sizes = {name: int(size) for name, size, *_ in map(str.split, lines)}
        return (sizes["Pss:"] - sizes.get("Pss_File:", 0)) * 1024
    with ignore(psutil.Error):  # a kernel before 4.14, or not Linux
        sizes_of = psutil.Process(pid).memory_full_info()
        return getattr(sizes_of, "pss", sizes_of.uss)
    return 0


def open_files(pid: int) -> tuple[int, int]:
    """How many, and the limit."""
    with ignore(psutil.Error, AttributeError):  # only Linux has rlimit()
        process = psutil.Process(pid)
        return process.num_fds(), process.rlimit(psutil.RLIMIT_NOFILE)[0]
    return 0, 0


def catches(pid: int, number: int) -> bool:
    """Whether the process has a handler for that signal. True where the system does not say."""
    with ignore(OSError, IndexError):
        mask = Path(f"/proc/{pid}/status").read_text(errors="replace").partition("SigCgt:")[2].split()[0]
        return bool(int(mask, 16) >> (number - 1) & 1)
    return True


def _is_alive(process: psutil.Process) -> bool:
    with ignore(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
