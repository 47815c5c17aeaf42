"""What the job uses on this node: the memory of each rank and its loader workers, open files, and /dev/shm.

Memory is measured as PSS. Reading that walks the page tables of a process, which takes about 10 ms for each GiB. So it
is read only as often as a small share of one core allows. The resident size is cheap to read, and when it shows that
the limit may be near, PSS is read sooner.
"""

import math
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import psutil

from rankwise.core.console import format_bytes
from rankwise.doctor.causes import verdict
from rankwise.errors import ignore
from rankwise.verdict import CauseId, Verdict
from rankwise.watch.leaks import LeakDetector, MemoryOwner
from rankwise.watch.limits import count_oom_kills, find_limit
from rankwise.watch.pace import Pace
from rankwise.watch.process_tree import ProcessTree, count_open_files, proportional_memory
from rankwise.watch.ranks import RankState, select_alive

# The pause between two measurements, as a multiple of the CPU time that one of them takes.
USUAL_PAUSE_FACTOR = 500
MIN_PAUSE_FACTOR = 20
MAX_PAUSE_SHARE = 1 / 30  # of the job's age, so that a young job is measured more often

# Shares of a limit.
AT_LIMIT = 0.9
NEARLY_FULL = 0.8
HALF_FULL = 0.5

RECENT_KILL_SECONDS = 3600  # a kill that is older than the longest usual timeout did not end the job
CLEARLY_MORE = 1.1  # a rank is blamed if it holds this many times the memory of the smallest rank
MAX_RANKS_SHOWN = 8


@dataclass
class _RankUsage:
    memory: int = 0
    worker_memory: int = 0
    workers: int = 0
    files: int = 0

    @property
    def total_memory(self) -> int:
        return self.memory + self.worker_memory


class HostMonitor:
    """Measures the job on this node, warns before a resource runs out, and explains out-of-memory kills.

    `read_neighbours` returns the ranks that other watchers have on this node. They share the job's limit with ours.
    """

    def __init__(
        self,
        host: str,
        processes: ProcessTree,
        user_limit: int | None,
        pace: Pace,
        read_neighbours: Callable[[], list[RankState]],
    ) -> None:
        self.limit = find_limit(user_limit)
        self.job_memory = 0
        self.shm_bytes = 0
        self.warnings: dict[str, str] = {}  # by subject; the watcher takes them out

        self._host = host
        self._processes = processes
        self._pace = pace
        self._read_neighbours = read_neighbours
        self._leaks = LeakDetector()
        self._is_first_on_node = True
        self._usage: dict[int, _RankUsage] = {}  # by rank, with the neighbours
        self._peak_memory = 0
        self._peak_usage: dict[int, _RankUsage] = {}

        self._started_at = time.monotonic()
        self._measured_at = 0.0
        self._measuring_seconds = 0.0  # the CPU time of the last measurement
        self._resident_when_measured = 0
        self._oom_kills = count_oom_kills()
        self._oom_killed_at = -math.inf

    def sample(self, ranks: list[RankState]) -> None:
        """Fill in the memory and the open files of each rank. Measure them again if that is due."""
        now = time.monotonic()
        self._pace.update(ranks)
        if self._is_measurement_due(now):
            self._measure(ranks)
            self._measured_at = now
            self._resident_when_measured = self._processes.resident_memory()
        for rank in ranks:
            usage = self._usage.get(rank.rank, _RankUsage())
            rank.memory = usage.memory
            rank.worker_memory = usage.worker_memory
            rank.workers = usage.workers
            rank.files = usage.files

    def check_user_limit(self) -> Verdict | None:
        """Return a verdict if the job holds more memory than --memory-limit allows."""
        if self.limit.enforced_by_watcher and self.job_memory > self.limit.size:
            return self._out_of_memory("The job went over its limit of host memory, and was killed.")
        return None

    def check_kernel_kill(self) -> Verdict | None:
        """Return a verdict if the kernel has recently killed a process because memory ran out."""
        self._record_oom_kills()
        if time.monotonic() - self._oom_killed_at < RECENT_KILL_SECONDS:
            return self._out_of_memory("The kernel killed a process of the job because host memory ran out.")
        return None

    def check_kill_at_limit(self) -> Verdict | None:
        """Return a verdict for an unexplained kill, if the job was at its limit.

        Slurm can enforce a limit by polling, and that leaves no trace in the kernel.
        """
        if self._peak_memory >= AT_LIMIT * self.limit.size and self.job_memory >= HALF_FULL * self.limit.size:
            return self._out_of_memory("A process was killed while the job was at its limit of host memory.")
        return None

    def add_memory_evidence(self, kill: Verdict) -> Verdict:
        """Add the memory use to the verdict on a SIGKILL that memory does not explain. Its first suspect is memory."""
        if kill.cause != CauseId.UNKNOWN or not self._peak_memory:
            return kill
        line = f"{self._host}: at most {self._describe_peak()}, and the kernel counted no OOM kill"
        kill = replace(kill, evidence=[*kill.evidence, line])
        if self._peak_memory >= HALF_FULL * self.limit.size:
            return kill
        summary = f"{kill.summary} Memory was not short, so a person or another program sent the signal."
        fix = f"If it was not you, ask the admins what ends processes on {self._host}, such as a login node's limits."
        return replace(kill, summary=summary, fix=fix, symptoms="", suspects=kill.suspects[1:])

    def _is_measurement_due(self, now: float) -> bool:
        room = self.limit.size - self.job_memory
        growth = self._processes.resident_memory() - self._resident_when_measured
        may_have_crossed_limit = growth > room > 0
        if may_have_crossed_limit or not self._usage:
            return True

        pause = MIN_PAUSE_FACTOR * self._measuring_seconds
        is_urgent = growth > room / 4 or self.job_memory > NEARLY_FULL * self.limit.size
        if not is_urgent:
            age = now - self._started_at
            pause = max(pause, min(USUAL_PAUSE_FACTOR * self._measuring_seconds, MAX_PAUSE_SHARE * age))
        return now - self._measured_at >= pause

    def _measure(self, ranks: list[RankState]) -> None:
        started = time.thread_time()
        self._measure_processes(ranks)
        if self.job_memory > self._peak_memory:
            self._peak_memory = self.job_memory
            self._peak_usage = self._usage
        self._record_oom_kills()
        self._check_shm()
        if self._pace.progress:
            self._check_for_leak()
        self._measuring_seconds = time.thread_time() - started

    def _measure_processes(self, ranks: list[RankState]) -> None:
        """Measure every process of the job, and add it to the rank that it belongs to."""
        parents = self._processes.refresh()
        rank_by_pid = {rank.pid: rank.rank for rank in select_alive(ranks)}
        usage_by_rank = {number: _RankUsage() for number in rank_by_pid.values()}
        total = 0
        for pid in parents:
            memory = proportional_memory(pid)
            total += memory
            number = _find_owning_rank(pid, parents, rank_by_pid)
            if number is None:
                continue
            usage = usage_by_rank[number]
            usage.files = max(usage.files, self._check_open_files(pid, number))
            if pid in rank_by_pid:
                usage.memory = memory
            else:
                usage.worker_memory += memory
                usage.workers += 1
        if not self.limit.enforced_by_watcher:  # --memory-limit holds for each watcher alone
            for other in select_alive(self._read_neighbours()):
                usage = _RankUsage(other.memory, other.worker_memory, other.workers)
                usage_by_rank.setdefault(other.rank, usage)
                total += usage.total_memory
        self._is_first_on_node = min(usage_by_rank, default=None) in rank_by_pid.values()
        self._usage = usage_by_rank
        self.job_memory = max(total, self.limit.charged())

    def _check_open_files(self, pid: int, rank: int) -> int:
        """Return how many files a process has open, and warn if that is near its limit."""
        count, limit = count_open_files(pid)
        if limit > 0 and count > NEARLY_FULL * limit:
            self.warnings["files"] = f"rank {rank} has {count} files open, and ulimit -n is {limit}"
        return count

    def _check_shm(self) -> None:
        with ignore(OSError):
            shm = shutil.disk_usage("/dev/shm")
            self.shm_bytes = shm.used
            if shm.used > NEARLY_FULL * shm.total:
                amount = f"{format_bytes(shm.used)} of {format_bytes(shm.total)}"
                self.warnings["shm"] = f"/dev/shm holds {amount}; use fewer loader workers"

    def _check_for_leak(self) -> None:
        by_owner = {}
        for rank, usage in self._usage.items():
            by_owner[MemoryOwner(rank, is_workers=False)] = usage.memory
        for rank, usage in self._usage.items():
            by_owner[MemoryOwner(rank, is_workers=True)] = usage.worker_memory
        now = time.monotonic()
        limit = min(self.limit.size, self.job_memory + psutil.virtual_memory().available)  # other jobs hold some
        warning = self._leaks.add(now, self._pace.progress, self.job_memory, by_owner, limit)
        if warning and self._is_first_on_node:
            self.warnings[f"memory {now}"] = warning  # a new subject each time, because this warning may be repeated

    def _record_oom_kills(self) -> None:
        kills = count_oom_kills()
        if kills > self._oom_kills:
            self._oom_kills = kills
            self._oom_killed_at = time.monotonic()

    def _describe_peak(self) -> str:
        return f"{format_bytes(self._peak_memory)} in use, of {format_bytes(self.limit.size)} ({self.limit.name})"

    def _out_of_memory(self, summary: str) -> Verdict:
        """Build a verdict that shows which ranks held the memory at its peak."""
        largest_first = sorted(self._peak_usage.items(), key=lambda item: -item[1].total_memory)
        evidence = [f"{self._host}: {self._describe_peak()}"]
        for rank, usage in largest_first[:MAX_RANKS_SHOWN]:
            line = f"rank {rank}: {format_bytes(usage.memory)}"
            if usage.workers:
                line += f", and {format_bytes(usage.worker_memory)} in its loader workers"
            evidence.append(line)

        leak = self._leaks.leak
        if leak:
            summary += f" It has a leak: its memory grew by {leak.growth}."
            found = verdict(CauseId.HOST_OOM, rank=leak.rank, host=self._host, evidence=evidence, summary=summary)
            return replace(found, fix=f"{leak.advice} More memory would only delay the kill.")

        culprit = None
        if largest_first:
            largest_rank, largest = largest_first[0]
            _, smallest = largest_first[-1]
            if len(largest_first) == 1 or largest.total_memory > CLEARLY_MORE * smallest.total_memory:
                culprit = largest_rank
                summary += f" Rank {culprit} held the most"
            else:
                summary += " The ranks held about the same"
            if largest.worker_memory > largest.memory:
                summary += ", mainly in loader workers"
            summary += "."
        return verdict(CauseId.HOST_OOM, rank=culprit, host=self._host, evidence=evidence, summary=summary)


def _find_owning_rank(pid: int, parents: dict[int, int], rank_by_pid: dict[int, int]) -> int | None:
    """Return the nearest rank among a process and its ancestors. Under Lightning, ranks are children of rank 0."""
    while pid in parents and pid not in rank_by_pid:
        pid = parents[pid]
    return rank_by_pid.get(pid)
