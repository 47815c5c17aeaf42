"""Working out which rank runs on which host, from what srun, torchrun and NCCL print anywhere in a log."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice, pairwise

from rankwise.core.units import parse_ranges
from rankwise.doctor.logs.kinds import DEATHS
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.signs import Sign
from rankwise.errors import ignore

NAME = r"[A-Za-z][\w.-]*"
SRUN_ERROR = re.compile(rf"srun: error: ({NAME}): tasks? ([\d,-]+): ")
TABLE_FIELD = re.compile(r"\s*(host|rank|exitcode) +: (\S+)(?: \(local_rank: (\d{1,6})\))?")
LAUNCHER = re.compile(
    r"torch[./]distributed[./](elastic|run|launch)|torchrun|accelerate[ /.](launch|commands)|\[launch\.py"
)
COMMUNICATOR = re.compile(r"\brank (\d{1,6}) n[rR]anks (\d{1,6})")
STATED_HOST = re.compile(
    rf"(?i)\b(?:host(?:name)?|node)(?:[=:] ?| )({NAME}\d[\w.-]*)|\bon (?!cuda|gpu ?\d\b)({NAME}\d\b)"
)
WORLD_SIZE = re.compile(r"(?i)world[ _]?size\W{1,3}(\d{1,6})|MEMBER: \d+/(\d{1,6})|\brank \d+(?: of |/)(\d{1,6})\b")
LOCAL_RANK = re.compile(r"failed \(exitcode: -?\d+\) local_rank: (\d{1,6})")
SPAWNED = re.compile(r"[Pp]rocess (\d{1,3}) terminated with")
FIRST_NODE = re.compile(rf"\*\*\* (?:JOB|STEP) \S+ ON ({NAME})")
STEP_DAEMON = re.compile(rf"slurmstepd-({NAME}):|\b({NAME}) kernel: ")
MANY_NODES = re.compile(r"(?i)(?:nodes|_nnodes)\W{1,3}(?:[2-9]|\d\d)|\b(?:[2-9]|\d\d+) nodes|[a-z]\d*\[\d+[-,]\d")
BANNER = re.compile(r"(?i)\W*(host(name)?|node|running on)\b")

MAX_TASKS = 4096
USUAL_GPUS_PER_NODE = 4
MAX_GPUS_PER_NODE = 8
MAX_LINES_BELOW_HEADING = 5  # in torchrun's table, from "Root Cause" to the rank


@dataclass(frozen=True)
class LogWriter:
    """The rank and the host that a line is about, as far as they are known."""

    rank: int | None = None
    host: str | None = None


@dataclass(frozen=True)
class _FailedRank:
    """An entry in torchrun's table of failures."""

    rank: int
    local_rank: int
    is_root_cause: bool  # it was the first to fail on its node


class Topology:
    """The ranks, tasks and hosts of a job. Building it also fills in `rank` on the lines where that can be inferred."""

    def __init__(self, lines: list[LogLine]) -> None:
        self.world_size: int | None = None
        self.task_hosts: dict[int, str] = {}
        self.exit_codes: dict[int, str] = {}  # by rank, as torchrun lists them
        self.has_launcher = False  # each of srun's tasks starts several ranks; otherwise a task is a rank
        self._hosts: set[str] = set()
        self._rank_hosts: dict[int, str] = {}
        self._rank_tasks: dict[int, int] = {}
        self._first_rank_on_host: dict[str, int] = {}
        self._failed_ranks: list[_FailedRank] = []
        self._has_many_nodes = False

        self._read_failure_tables(lines)
        for line in lines:
            self._read_line(line)
        self._hosts.update(self._rank_hosts.values(), self.task_hosts.values())
        if any(rank != task for rank, task in self._rank_tasks.items()):
            self.has_launcher = True
        if not self.has_launcher:
            for line in lines:
                if line.rank is None and "slurmstepd" not in line.message:
                    line.rank = line.task

    def host_of(self, rank: int | None) -> str | None:
        """Return the host of a rank, if the log shows it. If the rank is None, return the job's only host."""
        if rank is None:
            return self._only_host()
        host = self._rank_hosts.get(rank) or self._host_by_task(rank) or self._host_by_numbering(rank)
        if host:
            return host
        # A script's banner and Slurm's last line name only the first node, so a high rank may be on another one.
        if rank < USUAL_GPUS_PER_NODE or self.task_hosts or self._rank_hosts:
            return self._only_host()
        return None

    def find_culprit(self, witnesses: Iterable[LogLine], end: list[LogLine]) -> LogWriter:
        """Return the rank and the host at fault.

        Each comes from the first of `witnesses` that gives it, or else from the first process that died in `end`.
        A line that contradicts an earlier one is ignored.
        """
        rank = None
        host = None
        for line in [*witnesses, *_first_deaths(end)]:
            writer = self._find_writer(line)
            if _contradicts(rank, writer.rank) or _contradicts(host, writer.host):
                continue
            if rank is None:
                rank = writer.rank
            host = host or writer.host
        return LogWriter(rank, host or self.host_of(rank))

    def _only_host(self) -> str | None:
        """Return the job's host, if it seems to have only one."""
        has_several_launchers = self.has_launcher and max(self.task_hosts, default=0) > 0
        short_names = {host.partition(".")[0] for host in self._hosts}
        if self._has_many_nodes or has_several_launchers or len(short_names) != 1:
            return None
        return min(self._hosts, key=len)

    def _host_by_task(self, rank: int) -> str | None:
        if rank in self._rank_tasks:
            return self.task_hosts.get(self._rank_tasks[rank])
        if self.has_launcher:
            return None
        return self.task_hosts.get(rank)

    def _host_by_numbering(self, rank: int) -> str | None:
        """Infer a rank's host from the fact that torchrun numbers the ranks node by node."""
        first_ranks = sorted(self._first_rank_on_host.values())
        if len(first_ranks) > 1:
            gaps = [later - earlier for earlier, later in pairwise(first_ranks)]
            ranks_per_node = min(*gaps, MAX_GPUS_PER_NODE)
            for host, first_rank in self._first_rank_on_host.items():
                if first_rank <= rank < first_rank + ranks_per_node:
                    return host
        if self.has_launcher and self.world_size == len(self.task_hosts) * USUAL_GPUS_PER_NODE:
            return self.task_hosts.get(rank // USUAL_GPUS_PER_NODE)
        return None

    def _find_writer(self, line: LogLine) -> LogWriter:
        """Return the rank and the host that one line is about."""
        stated = self._read_subject(line)
        host = stated.host
        if host is None and line.task is not None:
            host = self.task_hosts.get(line.task)
        if not host and stated.rank is not None:
            host = self.host_of(stated.rank)
        return LogWriter(stated.rank, host)

    def _read_subject(self, line: LogLine) -> LogWriter:
        """Return the process that a launcher's message names. Any other line is about the process that wrote it."""
        match = SRUN_ERROR.search(line.message)
        if match:
            tasks = _parse_tasks(match[2])
            if len(tasks) == 1 and not self.has_launcher:
                return LogWriter(tasks[0], match[1])
            return LogWriter(None, match[1])
        match = LOCAL_RANK.search(line.message)
        if match:
            return LogWriter(self._global_rank(int(match[1])), line.host)
        match = SPAWNED.search(line.message)
        if match and not self._has_many_nodes and len(self._hosts) < 2:
            return LogWriter(int(match[1]), line.host)
        match = STEP_DAEMON.search(line.message)
        if match:
            return LogWriter(line.rank, match[1] or match[2])
        return LogWriter(line.rank, line.host)

    def _global_rank(self, local_rank: int) -> int | None:
        """Return the rank of the process that torchrun reports as failed by its local rank."""
        if self._failed_ranks:
            root_causes_first = sorted(self._failed_ranks, key=lambda failed: not failed.is_root_cause)
            for failed in root_causes_first:
                if failed.local_rank == local_rank:
                    return failed.rank
            return None
        knows_no_nodes = not self._hosts and not self._has_many_nodes
        if knows_no_nodes or self._only_host():
            return local_rank
        return None

    def _read_line(self, line: LogLine) -> None:
        message = line.message
        if line.host:
            self._hosts.add(line.host)
        if line.kind in (Sign.OWN_MESSAGE, Sign.VERDICT, Sign.NEW_ATTEMPT):
            return
        if line.kind is not Sign.PLAIN:
            self._read_slurm_message(message)
        if not self.has_launcher and ("torch" in message or "launch" in message):
            self.has_launcher = bool(LAUNCHER.search(message))
        if line.kind is Sign.FRAME or "loss" in message:
            return

        self._read_job_size(message)
        self._read_host(line)
        if line.rank is not None and line.task is not None and f"[rank{line.rank}]:" in line.text:
            self._rank_tasks[line.rank] = line.task

    def _read_job_size(self, message: str) -> None:
        if not self._has_many_nodes:
            self._has_many_nodes = bool(MANY_NODES.search(message))
        match = WORLD_SIZE.search(message)
        if match:
            self.world_size = max(self.world_size or 0, int(match[1] or match[2] or match[3]))

    def _read_slurm_message(self, message: str) -> None:
        match = SRUN_ERROR.search(message)
        if match:
            self.task_hosts.update(dict.fromkeys(_parse_tasks(match[2]), match[1]))
            return
        match = FIRST_NODE.search(message)
        if match:
            self._hosts.add(match[1])

    def _read_host(self, line: LogLine) -> None:
        """Record the host that NCCL, a rank or the job script names in this line."""
        if line.host:
            match = COMMUNICATOR.search(line.message)
            if match:
                group_size = int(match[2])
                if group_size >= (self.world_size or 0):  # a smaller group has its own rank numbers
                    self.world_size = group_size
                    self._rank_hosts[int(match[1])] = line.host
                return

        if line.rank is None:
            if line.kind is Sign.START or BANNER.match(line.message):
                host = _stated_host(line.message)
                if host:
                    self._hosts.add(host)
        elif " NCCL " not in line.message:
            host = line.host
            if not host and line.kind in (Sign.PLAIN, Sign.START):
                host = _stated_host(line.message)
            if host:
                self._rank_hosts.setdefault(line.rank, host)

    def _read_failure_tables(self, lines: list[LogLine]) -> None:
        """Read the table of failed ranks that each torchrun prints at its end, and give its lines their ranks."""
        # The entry that each task is printing. The tables of several tasks can be mixed.
        hosts: dict[int | None, str] = {}
        ranks: dict[int | None, int] = {}
        for index, line in enumerate(lines):
            if line.task in ranks and _is_quoted_in_table(line):
                line.rank = ranks[line.task]
            if " : " not in line.message:
                continue
            match = TABLE_FIELD.match(line.message)
            if match is None:
                continue
            name, value, local_rank = match.groups()
            if name == "host":
                hosts[line.task] = value
            elif name == "rank" and local_rank and value.isdecimal():
                failed = _FailedRank(int(value[:6]), int(local_rank), _is_under_root_cause(lines, index))
                self._add_failed_rank(failed, hosts.get(line.task))
                ranks[line.task] = failed.rank
                line.rank = None  # torchrun wrote the line, and not that rank
            elif name == "exitcode" and line.task in ranks:
                line.rank = ranks[line.task]
                self.exit_codes[line.rank] = value

    def _add_failed_rank(self, failed: _FailedRank, host: str | None) -> None:
        self.has_launcher = True
        self._failed_ranks.append(failed)
        if host:
            self._rank_hosts[failed.rank] = host
            self._first_rank_on_host[host] = failed.rank - failed.local_rank
            if failed.rank != failed.local_rank:
                self._has_many_nodes = True


def _is_quoted_in_table(line: LogLine) -> bool:
    """Return whether the line is part of a rank's traceback that torchrun's table repeats."""
    if line.raised and line.rank is None and line.message.startswith("  "):
        return True
    return " : " in line.message and line.message.lstrip().startswith("traceback :")


def _is_under_root_cause(lines: list[LogLine], index: int) -> bool:
    lines_above = lines[max(index - MAX_LINES_BELOW_HEADING, 0) : index]
    return any("Root Cause" in line.message for line in lines_above)


def _first_deaths(end: list[LogLine]) -> list[LogLine]:
    """Return the first report of a dead process by a launcher, and then the first one by srun."""
    by_launcher = []
    by_srun = []
    for line in end:
        if line.kind is Sign.PLAIN:
            continue
        if LOCAL_RANK.search(line.message) or SPAWNED.search(line.message):
            by_launcher.append(line)
        if line.kind in DEATHS and "Terminated" not in line.message and SRUN_ERROR.search(line.message):
            by_srun.append(line)
    return by_launcher[:1] + by_srun[:1]


def _contradicts(known: int | str | None, new: int | str | None) -> bool:
    return known is not None and new is not None and known != new


def _stated_host(message: str) -> str | None:
    match = STATED_HOST.search(message)
    if match is None:
        return None
    return (match[1] or match[2]).rstrip(".")


def _parse_tasks(text: str) -> list[int]:
    """Return the tasks in a list of srun's, such as "1-3,7". A garbled list is empty."""
    with ignore(ValueError):
        return list(islice(chain(*parse_ranges(text)), MAX_TASKS))
    return []
