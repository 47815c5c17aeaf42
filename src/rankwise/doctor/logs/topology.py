"""Which rank and host a line is about, from what srun, torchrun and NCCL say elsewhere in the log."""

import re
from collections.abc import Iterable
from itertools import pairwise

from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.patterns import DEATHS

NAME = r"[A-Za-z][\w.-]*"
SRUN = re.compile(rf"srun: error: ({NAME}): tasks? ([\d,-]+): ")
FIELD = re.compile(r"\s*(host|rank|exitcode) +: (\S+)(?: \(local_rank: (\d{1,6})\))?")
LAUNCHER = re.compile(
    r"torch[./]distributed[./](elastic|run|launch)|torchrun|accelerate[ /.](launch|commands)|\[launch\.py"
)
COMMUNICATOR = re.compile(r"\brank (\d{1,6}) n[rR]anks (\d{1,6})")
STATED_HOST = re.compile(
    rf"(?i)\b(?:host(?:name)?|node)(?:[=:] ?| )({NAME}\d[\w.-]*)|\bon (?!cuda|gpu ?\d\b)({NAME}\d\b)"
)
WORLD = re.compile(r"(?i)world[ _]?size\W{1,3}(\d{1,6})|MEMBER: \d+/(\d{1,6})|\brank \d+(?: of |/)(\d{1,6})\b")
LOCAL_RANK = re.compile(r"failed \(exitcode: -?\d+\) local_rank: (\d{1,6})")
SPAWNED = re.compile(r"[Pp]rocess (\d{1,3}) terminated with")
FIRST_NODE = re.compile(rf"\*\*\* (?:JOB|STEP) \S+ ON ({NAME})")
STEP_DAEMON = re.compile(rf"slurmstepd-({NAME}):|\b({NAME}) kernel: ")
MANY_NODES = re.compile(r"(?i)(?:nodes|_nnodes)\W{1,3}(?:[2-9]|\d\d)|\b(?:[2-9]|\d\d+) nodes|[a-z]\d*\[\d+[-,]\d")
BANNER = re.compile(r"(?i)\W*(host(name)?|node|running on)\b")
MOST_TASKS = 4096
USUAL_GPUS = 4


class Topology:
    def __init__(self, lines: list[LogLine]) -> None:
        self.world: int | None = None
        self.task_hosts: dict[int, str] = {}
        self.hosts: set[str] = set()
        self.exit_codes: dict[int, str] = {}  # by rank, as torchrun lists them
        self.launcher = False  # each of srun's tasks starts several ranks
        self._rank_hosts: dict[int, str] = {}
        self._rank_tasks: dict[int, int] = {}
        self._roots: list[tuple[int, int]] = []  # rank and local rank of each node's first failure
        self._first_ranks: dict[str, int] = {}
        self._many_nodes = False
        self._read_summaries(lines)
        for line in lines:
            self._read(line)
        self.launcher = self.launcher or any(rank != task for rank, task in self._rank_tasks.items())
        self.hosts |= {*self._rank_hosts.values(), *self.task_hosts.values()}
        if not self.launcher:
            for line in lines:
                line.rank = line.task if line.rank is None and "slurmstepd" not in line.message else line.rank

    @property
    def only_host(self) -> str | None:
        names = {host.partition(".")[0] for host in self.hosts}
        many = self._many_nodes or (self.launcher and max(self.task_hosts, default=0) > 0)
        return min(self.hosts, key=len) if len(names) == 1 and not many else None

    def host_of(self, rank: int | None) -> str | None:
        if rank is None:
            return self.only_host
        task = self._rank_tasks.get(rank, None if self.launcher else rank)
        host = self._rank_hosts.get(rank) or (None if task is None else self.task_hosts.get(task))
        firsts = sorted(self._first_ranks.items(), key=lambda pair: pair[1])
        if not host and len(firsts) > 1:  # torchrun numbers the ranks node by node
            size = min(b[1] - a[1] for a, b in pairwise(firsts))
            host = next((name for name, first in firsts if first <= rank < first + min(size, 8)), None)
        nodes = len(self.task_hosts)
        if not host and self.launcher and self.world == nodes * USUAL_GPUS:
            host = self.task_hosts.get(rank // USUAL_GPUS)
        # A script's banner and Slurm's last line name the first node, however many there are.
        return host or (self.only_host if rank < USUAL_GPUS or self.task_hosts or self._rank_hosts else None)

    def origin(self, line: LogLine) -> tuple[int | None, str | None]:
        """Of the line itself."""
        rank, host = line.rank, line.host
        if found := SRUN.search(line.message):
            tasks = numbers(found[2])
            rank, host = (tasks[0] if len(tasks) == 1 and not self.launcher else None), found[1]
        elif found := LOCAL_RANK.search(line.message):
            rank = next((rank for rank, local in self._roots if local == int(found[1])), None)
            if rank is None and not self._roots and (self.only_host or not (self.hosts or self._many_nodes)):
                rank = int(found[1])
        elif (found := SPAWNED.search(line.message)) and not self._many_nodes and len(self.hosts) < 2:
            rank = int(found[1])
        elif found := STEP_DAEMON.search(line.message):
            host = found[1] or found[2]
        if host is None and line.task is not None:
            host = self.task_hosts.get(line.task)
        return rank, host or (None if rank is None else self.host_of(rank))

    def culprit(self, witnesses: Iterable[LogLine], end: list[LogLine]) -> tuple[int | None, str | None]:
        """From the first of `witnesses` that tells, or else from the first process to die."""
        rank = host = None
        deaths = [line for line in end if line.kind in DEATHS and "Terminated" not in line.message]
        first_exit = [line for line in deaths if SRUN.search(line.message)][:1]
        others = [
            line for line in end if line.kind and (LOCAL_RANK.search(line.message) or SPAWNED.search(line.message))
        ][:1]
        for line in (*witnesses, *others, *first_exit):
            its_rank, its_host = self.origin(line)
            if (rank is None or its_rank in (None, rank)) and (host is None or its_host in (None, host)):
                rank, host = its_rank if rank is None else rank, host or its_host
        return rank, host or self.host_of(rank)

    def _read(self, line: LogLine) -> None:
        message = line.message
        if line.host:
            self.hosts.add(line.host)
        if line.kind in ("signed", "verdict", "attempt"):
            return
        if line.kind and (found := SRUN.search(message)):
            self.task_hosts |= dict.fromkeys(numbers(found[2]), found[1])
        elif line.kind and (found := FIRST_NODE.search(message)):
            self.hosts.add(found[1])
        if not self.launcher and ("torch" in message or "launch" in message):
            self.launcher = bool(LAUNCHER.search(message))
        if line.kind == "frame" or "loss" in message:
            return
        self._many_nodes = self._many_nodes or bool(MANY_NODES.search(message))
        if found := WORLD.search(message):
            self.world = max(self.world or 0, int(found[1] or found[2] or found[3]))
        if line.host and (found := COMMUNICATOR.search(message)):
            if int(found[2]) >= (self.world or 0):  # a smaller group numbers its ranks afresh
                self.world, self._rank_hosts[int(found[1])] = int(found[2]), line.host
        elif line.rank is not None and " NCCL " not in message:
            stated = STATED_HOST.search(message) if line.kind in ("", "start") else None
            if host := line.host or (stated and (stated[1] or stated[2]).rstrip(".")):
                self._rank_hosts.setdefault(line.rank, host)
        elif line.rank is None and (line.kind == "start" or BANNER.match(message)):
            self.hosts |= {(name or other).rstrip(".") for name, other in STATED_HOST.findall(message)[:1]}
        if line.rank is not None and line.task is not None and f"[rank{line.rank}]:" in line.text:
            self._rank_tasks[line.rank] = line.task

    def _read_summaries(self, lines: list[LogLine]) -> None:
        """torchrun ends with a table of its node's failures, the first of them last."""
        hosts: dict[int | None, str] = {}
        ranks: dict[int | None, int] = {}
        roots: dict[int | None, tuple[int, int]] = {}
        for at, line in enumerate(lines):
            if line.raised and line.rank is None and line.message.startswith("  "):  # quoted in the table
                line.rank = ranks.get(line.task)
            if " : " not in line.message:
                continue
            if line.message.lstrip().startswith("traceback :") and line.task in ranks:
                line.rank = ranks[line.task]
            if not (found := FIELD.match(line.message)):
                continue
            if found[1] == "host":
                hosts[line.task] = found[2]
            elif found[1] == "rank" and found[3] and found[2].isdecimal():
                rank = ranks[line.task] = int(found[2][:6])
                line.rank, self.launcher = None, True
                if host := hosts.get(line.task):
                    self._rank_hosts[rank], self._first_ranks[host] = host, rank - int(found[3])
                    self._many_nodes = self._many_nodes or rank != int(found[3])
                if any("Root Cause" in above.message for above in lines[max(at - 5, 0) : at]):
                    self._roots.append((rank, int(found[3])))
                else:
                    roots[at] = (rank, int(found[3]))
            elif found[1] == "exitcode" and line.task in ranks:
                line.rank = ranks[line.task]
                self.exit_codes[line.rank] = found[2]
        self._roots += roots.values()


def numbers(spans: str) -> list[int]:
    """srun's `1-3,7`."""
    found: list[int] = []
    for first, last in re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", spans):
        found += range(int(first), min(int(last or first) + 1, int(first) + MOST_TASKS - len(found)))
    return found
