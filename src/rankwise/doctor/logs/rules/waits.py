"""What each rank was doing when a job hung: the collective that it waited in, or its other work."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from rankwise.doctor.logs.attempt import LogAttempt
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.signs import Sign

WORK = re.compile(
    r"WorkNCCL\((?:SeqNum=(\d{1,15}), )?OpType=(\w+)(?:, NumelIn=(\d{1,15}))?(?:, TensorShape=(\[.*?\]))?"
)
COUNTERS = re.compile(r"(?i)last enqueued (?:NCCL )?work: (-?\d{1,15}), last completed (?:NCCL )?work: (-?\d{1,15})")
GROUP = re.compile(r"\[PG (?:ID \d+ PG )?GUID (\w+)")  # unlike a group's ID, its GUID is the same on all ranks
CALL = re.compile(r'distributed_c10d\.py", line \d+, in ([a-z]\w+)|_tensor\.py", line \d+, in (backward)|dist\.(\w+)\(')
POINT_TO_POINT = re.compile("SEND|RECV")
SIZES_MAY_DIFFER = re.compile(r"ALLTOALL|^GATHER|^SCATTER|COALESCED")
GLOO_TIMEOUT = re.compile("Timed out waiting|timeout caused pair")
NOT_IN_A_COLLECTIVE = re.compile("DataLoader|watchdog got stuck")
WORK_DONE = re.compile(r"(?i)\b(saved|wrote|written|done|finished|completed?|took|loss|ppl|acc\w*)\b|100%")

RECENT_LINES = 200
MAX_SHOWN_CALLS = 3


@dataclass(frozen=True)
class CollectiveWait:
    """One rank's wait in a collective."""

    line: LogLine
    number: int | None = None  # NCCL's sequence number
    call: str = ""  # what must be the same on every rank; empty if the log does not show it
    size: int = 0  # in elements


@dataclass(frozen=True)
class WaitComparison:
    waiting: dict[int, CollectiveWait]  # by rank
    idle: dict[int, LogLine]  # the ranks that report that they were in no collective
    odd_ranks: list[int]  # if the ranks made different calls at the same point, the smallest group of them
    evidence: list[LogLine]  # one line for each different call


def compare_waits(attempt: LogAttempt) -> WaitComparison:
    """Read which collective each rank waited in, and find the ranks whose call differs."""
    waiting, idle = _read_timeouts(attempt)
    _add_disconnected_ranks(waiting, attempt)
    idle = {rank: line for rank, line in idle.items() if rank not in waiting}

    # If two groups are equally small, suspect the one that was busy with other work, and then the smaller tensor.
    busy = find_busy_ranks(attempt)
    groups = _group_by_call(waiting, attempt)
    groups.sort(key=lambda ranks: (len(ranks), ranks[0] not in busy, waiting[ranks[0]].size))
    odd_ranks = groups[0] if len(groups) > 1 else []

    shown_ranks = [ranks[0] for ranks in groups[:MAX_SHOWN_CALLS]] or list(waiting)[:1]
    return WaitComparison(waiting, idle, odd_ranks, [waiting[rank].line for rank in shown_ranks])


def find_busy_ranks(attempt: LogAttempt) -> dict[int, LogLine]:
    """Return, by rank, the work that a rank began after its last step and did not report as done.

    A line without a rank counts as rank 0's, because often only rank 0 prints.
    """
    training_lines = _find_training_lines(attempt)
    timeouts = attempt.in_end(Sign.TIMEOUT)
    until_timeout = attempt.before(timeouts[0]) if timeouts else attempt.end
    latest: dict[int, LogLine] = {}
    for line in attempt.past[-RECENT_LINES:] + until_timeout:
        if line.kind is Sign.BUSY or line in training_lines or _reports_work_done(line):
            latest[line.rank or 0] = line
    for line in attempt.in_end(Sign.BUSY):  # a busy rank's line may reach the log after the timeout
        latest.setdefault(line.rank or 0, line)
    return {rank: line for rank, line in latest.items() if line.kind is Sign.BUSY}


def _find_training_lines(attempt: LogAttempt) -> set[LogLine]:
    """Return the lines of training steps. A shorter loop without a loss is other work, such as an evaluation."""
    longest_loop = max((entry.total or 0 for entry in attempt.progress), default=0)
    return {entry.line for entry in attempt.progress if entry.loss is not None or (entry.total or 0) == longest_loop}


def _reports_work_done(line: LogLine) -> bool:
    return line.kind is Sign.PLAIN and line.rank is not None and bool(WORK_DONE.search(line.message))


def _read_timeouts(attempt: LogAttempt) -> tuple[dict[int, CollectiveWait], dict[int, LogLine]]:
    """Return the ranks that waited in a collective, and the ranks that report that they were in none."""
    waiting: dict[int, CollectiveWait] = {}
    idle: dict[int, LogLine] = {}
    for line in attempt.in_end(Sign.TIMEOUT):
        if line.rank is None or "dump signal from another rank" in line.message:
            continue
        work = WORK.search(line.message)
        counters = COUNTERS.search(line.message)
        if work:
            if line.rank not in waiting or not waiting[line.rank].call:
                waiting[line.rank] = _read_nccl_wait(line, work)
        elif counters:
            enqueued, completed = counters.groups()
            if enqueued == completed:
                idle.setdefault(line.rank, line)
            else:
                waiting.setdefault(line.rank, CollectiveWait(line, number=int(completed) + 1))
        elif GLOO_TIMEOUT.search(line.message):
            waiting.setdefault(line.rank, _read_gloo_wait(line))
        elif not NOT_IN_A_COLLECTIVE.search(line.message):
            waiting.setdefault(line.rank, CollectiveWait(line))
    return waiting, idle


def _add_disconnected_ranks(waiting: dict[int, CollectiveWait], attempt: LogAttempt) -> None:
    """Add the gloo ranks that would have timed out too, had the first rank to time out not closed its connections.

    A rank that was in the same call is left out, because it may only have arrived late.
    """
    timed_out_calls = {wait.call for wait in waiting.values() if wait.call and wait.number is None}
    if not timed_out_calls:
        return
    for line in attempt.in_end(Sign.LOST_PEER):
        if line.rank is None or "gloo" not in line.message:
            continue
        wait = _read_gloo_wait(line)
        if wait.call and wait.call not in timed_out_calls:
            waiting.setdefault(line.rank, wait)


def _read_nccl_wait(line: LogLine, work: re.Match[str]) -> CollectiveWait:
    number, operation, elements, shape = work.groups()
    if POINT_TO_POINT.search(operation):
        call = "point to point"
    elif SIZES_MAY_DIFFER.search(operation):
        call = operation
    else:
        call = f"{operation} {elements or shape}"
    return CollectiveWait(line, int(number) if number else None, call, int(elements or 0))


def _read_gloo_wait(line: LogLine) -> CollectiveWait:
    """Read the collective from the traceback. Unlike NCCL, gloo waits inside the call."""
    match = CALL.search("\n".join(line.frames))
    if match is None:
        return CollectiveWait(line)
    call = (match[1] or match[2] or match[3]).replace("monitored_", "")
    # gloo prints no sizes, but the gradients are larger than the tensors of the other calls.
    size = 1 if call == "backward" else 0
    return CollectiveWait(line, call=call, size=size)


def _group_by_call(waiting: dict[int, CollectiveWait], attempt: LogAttempt) -> list[list[int]]:
    """Group the ranks by their call, at the point where most of them wait.

    A point is a sequence number in one process group, because each process group counts its own collectives.
    """
    process_groups: dict[int | None, str] = {}
    for line in attempt.in_end(Sign.TIMEOUT):
        match = GROUP.search(line.message)
        if match and "dump signal" not in line.message:
            process_groups.setdefault(line.rank, match[1])
    ranks = [rank for rank, wait in waiting.items() if wait.call]
    if not ranks:
        return []
    if any(rank not in process_groups for rank in ranks):
        process_groups = {}  # they can be compared only if the log gives all of them

    points = {rank: (waiting[rank].number or 0, process_groups.get(rank, "")) for rank in ranks}
    counts = Counter(points.values())
    most_common_point = max(counts, key=lambda point: (counts[point], point))
    by_call = defaultdict(list)
    for rank in ranks:
        if points[rank] == most_common_point:
            by_call[waiting[rank].call].append(rank)
    return list(by_call.values())
