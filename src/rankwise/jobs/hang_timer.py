"""Deciding whether a task hangs, from its reports of progress and its use of the CPU."""

import time

import psutil

from rankwise.core.console import format_duration
from rankwise.doctor.causes import verdict
from rankwise.errors import ignore
from rankwise.verdict import CauseId, Verdict

BUSY_SHARE = 0.02  # of one core. The watcher's probe alone takes less
SLOWDOWN = 10  # a busy task may take this many times its longest gap between two reports
SUSPENDED_SECONDS = 10  # a longer gap between two checks means that Slurm or the user has suspended the job


class HangTimer:
    """A task hangs if it has reported nothing for `stall_after` seconds, and one of these holds:

    - It has not used the CPU in that time either. So it is frozen, or waits for a lock or a file system.
    - It used to report much more often. A process that waits for a hung GPU keeps a core busy.
    """

    def __init__(self, pid: int, stall_after: float) -> None:
        self._process = psutil.Process(pid)
        self._stall_after = stall_after
        self._checked = time.monotonic()
        self._last_report: object = None
        self._silent = 0.0  # seconds since the last report
        self._longest_gap = 0.0
        self._idle = 0.0  # seconds since the task was last busy
        self._cpu_seconds = 0.0  # what it had used by then

    def check(self, report: object) -> Verdict | None:
        """Return a verdict if the task hangs. `report` changes with each report, and is None while none is due."""
        now = time.monotonic()
        elapsed = now - self._checked
        self._checked = now
        if elapsed > SUSPENDED_SECONDS:
            return None
        self._silent += elapsed
        self._idle += elapsed
        self._check_report(report)
        self._check_cpu()

        if self._silent < self._stall_after:
            return None
        is_overdue = report is not None and self._silent >= SLOWDOWN * self._longest_gap
        if self._idle < self._stall_after and not is_overdue:
            return None
        return verdict(CauseId.RANK_STALLED, summary=f"The task made no progress for {format_duration(self._silent)}.")

    def _check_report(self, report: object) -> None:
        if report == self._last_report:
            return
        # The time before the first report counts too: the first step may be as slow as loading was.
        self._longest_gap = max(self._longest_gap, self._silent)
        self._last_report = report
        self._silent = 0

    def _check_cpu(self) -> None:
        with ignore(psutil.Error):
            times = self._process.cpu_times()
            used = times.user + times.system
            if used - self._cpu_seconds > max(0.1, BUSY_SHARE * self._stall_after):
                self._cpu_seconds = used
                self._idle = 0
