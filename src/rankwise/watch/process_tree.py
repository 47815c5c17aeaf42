"""All the processes of a job on this node: finding them, measuring them and ending them."""

import os
import signal
import time
from collections.abc import Collection, Iterable
from pathlib import Path

import psutil

from rankwise.errors import ignore

MARK = "RANKWISE_WATCHER"  # every process of the job inherits this variable, even one that detaches from its parent
KILL_ROUNDS = 5  # a process may fork while the others are being killed
KILL_SECONDS = 2
POLL_SECONDS = 0.02


class ProcessTree:
    """The processes that were adopted, and their descendants. `mark` is the value of MARK in their environment."""

    def __init__(self, mark: str) -> None:
        self._mark = mark
        self._members: dict[int, psutil.Process] = {}

    def adopt(self, pid: int) -> None:
        """Add a process to the tree, unless it has ended."""
        if pid not in self._members:
            with ignore(psutil.Error):
                self._members[pid] = psutil.Process(pid)

    def refresh(self) -> dict[int, int]:
        """Drop the members that have ended and add new descendants. Return the parent of each member, by pid."""
        self._members = {pid: process for pid, process in self._members.items() if _is_alive(process)}
        parents: dict[int, int] = {}
        for process in {*self._members.values(), *psutil.Process().children(recursive=True)}:
            with ignore(psutil.Error):
                parents[process.pid] = process.ppid()
        self._adopt_descendants(parents)
        return {pid: parents.get(pid, 0) for pid in self._members}

    def resident_memory(self) -> int:
        """Return the sum of the resident sizes. This is quick, but counts a shared page once for each process."""
        total = 0
        for process in self._members.values():
            with ignore(psutil.Error):
                total += process.memory_info().rss
        return total

    def find_by_name(self, program: str) -> list[int]:
        """Return the pids of the members that run this program."""
        pids = []
        for pid, process in self._members.items():
            with ignore(psutil.Error):
                if process.name() == program:
                    pids.append(pid)
        return pids

    def send(self, pids: Iterable[int], number: int) -> None:
        """Send a signal to those of these processes that still exist."""
        for pid in pids:
            self.adopt(pid)
            with ignore(psutil.Error, KeyError):
                self._members[pid].send_signal(number)

    def end(self, grace_seconds: float) -> None:
        """Send SIGTERM to all processes, and SIGKILL to those left after `grace_seconds`. With 0, send only SIGKILL."""
        if grace_seconds:
            pids = self._find_all()
            self.send(pids, signal.SIGTERM)
            self.send(pids, signal.SIGCONT)  # a stopped process could not handle the SIGTERM
            self.wait(grace_seconds)
        for _ in range(KILL_ROUNDS):
            pids = self._find_all()
            if not pids:
                return
            self.send(pids, signal.SIGKILL)
            self.wait(KILL_SECONDS)

    def wait(self, seconds: float, pids: Collection[int] | None = None) -> None:
        """Wait at most `seconds` until these members have ended. Without `pids`, wait for all members."""
        deadline = time.monotonic() + seconds
        awaited = [process for pid, process in self._members.items() if pids is None or pid in pids]
        while time.monotonic() < deadline and any(map(_is_alive, awaited)):
            time.sleep(POLL_SECONDS)

    def _adopt_descendants(self, parents: dict[int, int]) -> None:
        """Adopt the children of the members, then their children, and so on."""
        candidates = {pid for pid in parents if pid not in self._members}
        while True:
            children = [pid for pid in candidates if parents[pid] in self._members]
            if not children:
                return
            for pid in children:
                candidates.remove(pid)
                self.adopt(pid)

    def _find_all(self) -> list[int]:
        """Return the pids of all members, after a search of the whole node for processes that carry our mark."""
        for pid in psutil.pids():
            with ignore(psutil.Error, OSError):
                process = psutil.Process(pid)
                if process.uids().real == os.getuid() and process.environ().get(MARK) == self._mark:
                    self.adopt(pid)
        return list(self.refresh())


def proportional_memory(pid: int) -> int:
    """Return a process's proportional set size (PSS), which divides each shared page among its users.

    Pages of files are left out, because the kernel can drop them at any time.
    """
    with ignore(OSError, KeyError):
        kilobytes = {}
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]:
            name, size, *_ = line.split()
            kilobytes[name] = int(size)
        return (kilobytes["Pss:"] - kilobytes.get("Pss_File:", 0)) * 1024
    with ignore(psutil.Error):  # a kernel before 4.14, or not Linux
        sizes = psutil.Process(pid).memory_full_info()
        return getattr(sizes, "pss", sizes.uss)
    return 0


def count_open_files(pid: int) -> tuple[int, int]:
    """Return how many files a process has open, and its limit. Both are 0 if they cannot be read."""
    with ignore(psutil.Error, AttributeError):  # only Linux has rlimit()
        process = psutil.Process(pid)
        soft_limit, _ = process.rlimit(psutil.RLIMIT_NOFILE)
        return process.num_fds(), soft_limit
    return 0, 0


def handles_signal(pid: int, number: int) -> bool:
    """Tell whether a process has a handler for this signal. Return True if the system does not say."""
    with ignore(OSError, IndexError):
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
        caught_mask = int(status.partition("SigCgt:")[2].split()[0], 16)
        signal_bit = 1 << (number - 1)
        return bool(caught_mask & signal_bit)
    return True


def _is_alive(process: psutil.Process) -> bool:
    with ignore(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
