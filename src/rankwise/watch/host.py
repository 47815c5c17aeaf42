"""The job's use of this node: memory by rank and loader workers, open files and /dev/shm.

Reading PSS walks a process's page tables, about 10 ms for each GiB. So it is read as often as a fixed share of one core
allows, and sooner when the resident size, which is cheap, shows that the limit may be near.
"""

import shutil
import time
from dataclasses import dataclass, replace

from rankwise.core.console import format_bytes
from rankwise.doctor.causes import verdict
from rankwise.errors import ignore
from rankwise.verdict import CauseId, Verdict
from rankwise.watch.limits import count_oom_kills, find_limit
from rankwise.watch.process_tree import ProcessTree, open_files, proportional_memory
from rankwise.watch.ranks import RankState
from rankwise.watch.trends import MemoryTrend

REST, SHORT_REST = 500, 20  # times the cost of a reading, before the next
NEARLY_FULL = 0.8
RECENT_SECONDS = 3600  # a kill older than the longest usual timeout did not end the job


@dataclass
class _Use:
    memory: int = 0
    worker_memory: int = 0
    workers: int = 0
    files: int = 0


class Host:
    def __init__(self, name: str, family: ProcessTree, asked_limit: int | None) -> None:
        self._name, self._family = name, family
        self.limit = find_limit(asked_limit)
        self.total = self.shm = 0
        self.warnings: dict[str, str] = {}  # by subject
        self._uses: dict[int, _Use] = {}
        self._fullest: tuple[int, dict[int, _Use]] = (0, {})
        self._trend = MemoryTrend()
        self._started = time.monotonic()
        self._read_at, self._cost, self._resident = 0.0, 0.0, 0
        self._kills, self._killed_at = count_oom_kills(), -float("inf")

    def sample(self, ranks: list[RankState]) -> None:
        """Fills in the ranks' use."""
        now, resident = time.monotonic(), self._family.resident()
        room = self.limit.size - self.total
        urgent = resident - self._resident > room / 4 or self.total > NEARLY_FULL * self.limit.size
        rest = max(SHORT_REST * self._cost, 0 if urgent else min(REST * self._cost, (now - self._started) / 30))
        if now - self._read_at >= rest or resident - self._resident > room > 0 or not self._uses:
            self._read(ranks)
            self._read_at, self._resident = now, self._family.resident()
        for rank in ranks:
            vars(rank).update(vars(self._uses.get(rank.rank, _Use())))

    def over_own_limit(self) -> Verdict | None:
        if self.limit.enforced_here and self.total > self.limit.size:
            return self._out_of_memory("The job went over its limit of host memory, and was killed.")
        return None

    def killed_by_kernel(self) -> Verdict | None:
        self._note_kills()
        if time.monotonic() - self._killed_at < RECENT_SECONDS:
            return self._out_of_memory("The kernel killed a process of the job for want of host memory.")
        return None

    def nearly_out(self) -> Verdict | None:
        """For a kill without a reason: Slurm can enforce a limit by polling, which leaves no trace in the kernel."""
        if self._fullest[0] >= 0.9 * self.limit.size and self.total >= 0.5 * self.limit.size:
            return self._out_of_memory("A process was killed while the job was at its limit of host memory.")
        return None

    def with_memory(self, kill: Verdict) -> Verdict:
        """What the memory says about a SIGKILL that it does not explain."""
        if kill.cause != CauseId.UNKNOWN or not self._fullest[0]:
            return kill
        use = f"at most {format_bytes(self._fullest[0])} in use, of {format_bytes(self.limit.size)} ({self.limit.name})"
        kill = replace(kill, evidence=[*kill.evidence, f"{self._name}: {use}, and the kernel counted no OOM kill"])
        if self._fullest[0] >= 0.5 * self.limit.size:
            return kill
        summary = f"{kill.summary} Memory was not short, so a person or another program sent the signal."
        fix = f"If it was not you, ask the admins what ends processes on {self._name}, such as a login node's limits."
        return replace(kill, summary=summary, fix=fix, symptoms="", suspects=kill.suspects[1:])

    def _read(self, ranks: list[RankState]) -> None:
        started = time.thread_time()
        parents = self._family.refresh()
        owners = {rank.pid: rank.rank for rank in ranks if not rank.gone}
        uses = {number: _Use() for number in owners.values()}
        total = 0
        for pid in parents:
            size, owner = proportional_memory(pid), pid
            total += size
            while owner in parents and owner not in owners:  # under Lightning the other ranks are rank 0's children
                owner = parents[owner]
            if use := uses.get(owners.get(owner, -1)):
                files, most = open_files(pid)
                use.files = max(use.files, files)
                if files > NEARLY_FULL * most > 0:
                    self.warnings["files"] = f"rank {owners[owner]} has {files} files open, and ulimit -n is {most}"
                if owner == pid:
                    use.memory = size
                else:
                    use.worker_memory, use.workers = use.worker_memory + size, use.workers + 1
        self._uses, self.total = uses, max(total, self.limit.charged())
        self._fullest = max(self._fullest, (self.total, uses), key=lambda pair: pair[0])
        self._note_kills()
        self._check_shm()
        parts = {(number, False): use.memory for number, use in uses.items()}
        parts |= {(number, True): use.worker_memory for number, use in uses.items()}
        working = any(rank.enqueued > 2 or rank.loaders for rank in ranks)  # loading data at the start is no leak
        if working and (warning := self._trend.add(time.monotonic(), self.total, parts, self.limit.size)):
            self.warnings[f"memory {time.monotonic()}"] = warning
        self._cost = time.thread_time() - started

    def _note_kills(self) -> None:
        if (kills := count_oom_kills()) > self._kills:
            self._kills, self._killed_at = kills, time.monotonic()

    def _check_shm(self) -> None:
        with ignore(OSError):
            size, self.shm, _ = shutil.disk_usage("/dev/shm")
            if self.shm > NEARLY_FULL * size:
                self.warnings["shm"] = (
                    f"/dev/shm holds {format_bytes(self.shm)} of {format_bytes(size)}; use fewer loader workers"
                )

    def _out_of_memory(self, summary: str) -> Verdict:
        total, uses = self._fullest
        order = sorted(uses.items(), key=lambda item: -item[1].memory - item[1].worker_memory)
        sizes = [use.memory + use.worker_memory for _, use in order]
        evidence = [
            f"{self._name}: {format_bytes(total)} in use, of {format_bytes(self.limit.size)} ({self.limit.name})"
        ]
        for number, use in order[:8]:
            workers = f", and {format_bytes(use.worker_memory)} in its loader workers" if use.workers else ""
            evidence.append(f"rank {number}: {format_bytes(use.memory)}{workers}")
        culprit = order[0][0] if len(sizes) == 1 or (sizes and sizes[0] > 1.1 * sizes[-1]) else None
        if order:
            who = "The ranks held about the same" if culprit is None else f"Rank {culprit} held the most"
            summary += f" {who}{', mainly in loader workers' * (order[0][1].worker_memory > order[0][1].memory)}."
        return verdict(CauseId.HOST_OOM, rank=culprit, host=self._name, evidence=evidence, summary=summary)
