"""Reading the posts of the probes on this node, and adding what the kernel says about their processes."""

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from rankwise.errors import ignore
from rankwise.watch.probe import shared_state
from rankwise.watch.probe.reporter import STACK_SIGNAL
from rankwise.watch.ranks import Frame, FreezeReason, RankState, sort_by_rank

FROZEN_SECONDS = 3  # without a new post; a probe normally posts twice a second
DUMP_SECONDS = 0.3  # for a process to write its stack

# The format of faulthandler's dumps.
THREAD_HEADING = re.compile(r"^(?:Current t|T)hread .*$", re.MULTILINE)
FRAME_LINE = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
FATAL_ERROR = re.compile(r"Fatal Python error: (.*)")


@dataclass
class _ProbedProcess:
    rank: RankState
    process: psutil.Process | None
    heartbeat: int  # the probe counts its posts
    heard_at: float  # when we first saw that heartbeat


class ProbeReader:
    """Follows all the probes that post in one folder."""

    def __init__(self, folder: Path, host: str) -> None:
        self._folder = folder
        self._host = host
        self._probes: dict[int, _ProbedProcess] = {}  # by pid, oldest first

    def read(self) -> list[RankState]:
        """Return the current state of each rank on this node."""
        for path in sorted(self._folder.glob("*.state"), key=lambda path: int(path.stem)):
            with ignore(OSError):
                self._update(int(path.stem), path)

        chosen = self._choose_process_of_each_rank()
        for pid, probe in list(self._probes.items()):
            if probe.rank.gone and chosen[probe.rank.rank] is not probe.rank:
                del self._probes[pid]

        # Once the ranks have joined, the other claims are wrong. mp.spawn numbers its children from 0 on every node,
        # and their parent looks like a rank 0 too.
        joined = [rank for rank in chosen.values() if rank.joined]
        if joined and not any(rank.joining for rank in chosen.values()):
            return sort_by_rank(joined)
        return sort_by_rank(chosen.values())

    def discount_pause(self, seconds: float) -> None:
        """Do not count these seconds as silence of any probe, because the whole job was suspended."""
        for probe in self._probes.values():
            probe.heard_at += seconds

    def dump_frozen_stacks(self, ranks: list[RankState]) -> None:
        """Update the stacks of the frozen ranks. This sends a signal that can disturb them, so it is for a lost job."""
        frozen = [rank for rank in ranks if rank.frozen and rank.pid in self._probes and rank.host == self._host]
        if not frozen:
            return
        for rank in frozen:
            with ignore(OSError):
                os.kill(rank.pid, STACK_SIGNAL)
        time.sleep(DUMP_SECONDS)
        for rank in frozen:
            self._read_stack_dump(rank)

    def _choose_process_of_each_rank(self) -> dict[int, RankState]:
        """Choose the newest process that has joined as a rank, or else the newest that claims to be that rank."""
        states = [probe.rank for probe in self._probes.values()]
        states.sort(key=lambda rank: rank.joined or rank.joining)
        return {rank.rank: rank for rank in states}  # the last one of each rank stays

    def _update(self, pid: int, path: Path) -> None:
        """Read one probe's file, and remove it if its process has ended."""
        now = time.monotonic()
        previous = self._probes.get(pid)
        if previous and not previous.rank.gone:
            process = previous.process
        else:
            process = _find_process(pid)
        # Ask the kernel first. If the process has ended by now, the post that we read next is certainly its last.
        status, cpu_seconds = _query_process(process)
        posted = shared_state.read(str(path))
        if posted is None:
            return

        rank = RankState.of(posted | {"host": self._host, "pid": pid})
        rank.cpu_seconds = cpu_seconds
        if previous and not cpu_seconds:
            rank.cpu_seconds = previous.rank.cpu_seconds
        heard_at = now
        if previous and previous.heartbeat == posted["beat"]:
            heard_at = previous.heard_at
        self._probes[pid] = _ProbedProcess(rank, process, posted["beat"], heard_at)

        silent_seconds = now - heard_at
        if status is None:
            rank.gone = True
            if rank.status is None:
                self._read_stack_dump(rank)
            path.unlink()
            path.with_suffix(".stack").unlink()
        elif silent_seconds > FROZEN_SECONDS or status == psutil.STATUS_STOPPED:
            rank.frozen = _explain_freeze(rank, status)
            rank.quiet += silent_seconds
            rank.waited = 0

    def _read_stack_dump(self, rank: RankState) -> None:
        """Take the rank's stack and fatal signal from what faulthandler wrote."""
        with ignore(OSError):
            text = Path(shared_state.path(str(self._folder), rank.pid, "stack")).read_text(errors="replace")
            # faulthandler lists the main thread last, and the innermost frame first.
            main_thread = THREAD_HEADING.split(text)[-1]
            stack = []
            for file, line, function in reversed(FRAME_LINE.findall(main_thread)):
                if not file.startswith(str(self._folder)):  # the probe's own code
                    stack.append(Frame(file, int(line), function))
            if stack:
                rank.stack = stack
            fatal_error = FATAL_ERROR.search(text)
            rank.crash = fatal_error[1] if fatal_error else None


def _find_process(pid: int) -> psutil.Process | None:
    with ignore(psutil.Error):
        return psutil.Process(pid)
    return None


def _query_process(process: psutil.Process | None) -> tuple[str | None, float]:
    """Return the status of a process and its CPU seconds. The status is None if the process has ended."""
    with ignore(psutil.Error):
        if process and process.is_running():
            status = process.status()
            if status != psutil.STATUS_ZOMBIE:
                times = process.cpu_times()
                return status, times.user + times.system
    return None, 0


def _explain_freeze(rank: RankState, process_status: str) -> FreezeReason:
    if process_status == psutil.STATUS_STOPPED:
        return FreezeReason.STOPPED
    if process_status == psutil.STATUS_DISK_SLEEP:
        return FreezeReason.DISK
    if rank.status is not None:
        return FreezeReason.EXITING
    return FreezeReason.NATIVE_CALL
