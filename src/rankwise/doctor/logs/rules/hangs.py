"""The rules for ranks that waited for each other.

A timeout alone does not show which rank is at fault. So each cause here needs a difference between what the ranks
printed.
"""

import re

from rankwise.doctor.logs.attempt import LogAttempt
from rankwise.doctor.logs.kinds import SYMPTOMS
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.rules.finding import Finding, name_ranks
from rankwise.doctor.logs.rules.symptoms import STARTUP_TIMEOUT, find_independent_failure
from rankwise.doctor.logs.rules.uneven import find_uneven_batches
from rankwise.doctor.logs.rules.waits import WaitComparison, compare_waits, find_busy_ranks
from rankwise.doctor.logs.signs import Sign
from rankwise.verdict import CauseId

NAMED_ABSENT = re.compile(r"Ranks? (\d{1,6})[\d, ]* failed to pass monitoredBarrier|\[(\d{1,6})[\d, ]*\] finished coll")
MAX_RANKS = 4096
SIGTERM_EXIT_CODE = "-15"


def uneven_batches(attempt: LogAttempt) -> Finding | None:
    """Find that the ranks timed out or lost a peer because one of them ran out of batches."""
    lost_peer = bool(attempt.in_end(Sign.LOST_PEER)) and not find_independent_failure(attempt)
    if not lost_peer and not _has_hung(attempt):
        return None
    waits = compare_waits(attempt)
    finding = find_uneven_batches(attempt, waits)
    if finding:
        finding.evidence += waits.evidence or attempt.in_end(Sign.TIMEOUT, Sign.LOST_PEER)[:1]
    return finding


def different_collectives(attempt: LogAttempt) -> Finding | None:
    """Find that the ranks timed out in different calls at the same point."""
    if not _has_hung(attempt):
        return None
    waits = compare_waits(attempt)
    if not waits.odd_ranks:
        return None
    busy = find_busy_ranks(attempt)
    other_work = [busy[rank] for rank in waits.odd_ranks if rank in busy]
    summary = f"{name_ranks(waits.odd_ranks)} called a different collective than the other ranks at the same point."
    culprit = waits.odd_ranks[0] if len(waits.odd_ranks) == 1 else None
    return Finding(CauseId.COLLECTIVE_MISMATCH, other_work[:1] + waits.evidence, summary, rank=culprit)


def stalled_rank(attempt: LogAttempt) -> Finding | None:
    """Find a rank that was alive, but never entered the collective that the others waited in."""
    if not _has_hung(attempt):
        return None
    waits = compare_waits(attempt)
    return _find_named_stall(attempt, waits) or _infer_stall(attempt, waits)


def unexplained_timeout(attempt: LogAttempt) -> Finding | None:
    """Describe a timeout in which nothing shows which rank is at fault."""
    if not _has_hung(attempt):
        return None
    waits = compare_waits(attempt)
    absent = _list_absent_ranks(attempt, waits)
    if waits.waiting and absent:
        summary = (
            f"{name_ranks(list(waits.waiting))} timed out. "
            f"The log does not show what happened to {name_ranks(absent).lower()}."
        )
        suspects = [CauseId.RANK_STALLED, CauseId.HOST_OOM, CauseId.NODE_FAILURE, CauseId.UNEVEN_BATCHES]
    elif len(waits.waiting) > 1 and _wait_at_same_point(waits):
        summary = "All ranks timed out in the same operation, and the log shows no difference between them."
        suspects = [CauseId.INFINIBAND_ERROR, CauseId.GPU_HARDWARE, CauseId.COLLECTIVE_MISMATCH]
    else:
        summary = "Ranks timed out while they waited for each other, and the log does not show why."
        suspects = [CauseId.RANK_STALLED, CauseId.COLLECTIVE_MISMATCH, CauseId.UNEVEN_BATCHES]
    other_work = list(find_busy_ranks(attempt).values())
    timeouts = waits.evidence or attempt.in_end(Sign.TIMEOUT)[:1]
    return Finding(CauseId.UNKNOWN, other_work[-1:] + timeouts, summary, suspects=suspects)


def _has_hung(attempt: LogAttempt) -> bool:
    """Return whether ranks timed out after they had connected, and no process had failed before that."""
    if not attempt.in_end(Sign.TIMEOUT) or find_independent_failure(attempt):
        return False
    return not any(STARTUP_TIMEOUT.search(line.message) for line in attempt.in_end(*SYMPTOMS))


def _find_named_stall(attempt: LogAttempt, waits: WaitComparison) -> Finding | None:
    """Find a timeout whose message says which rank was late."""
    for line in attempt.in_end(Sign.TIMEOUT):
        match = NAMED_ABSENT.search(line.message)
        if match:
            return Finding(CauseId.RANK_STALLED, [line], rank=int(match[1] or match[2]))
        if "DataLoader timed out" in line.message and line.rank is not None and set(waits.waiting) - {line.rank}:
            summary = f"Rank {line.rank} waited for its data loader."
            return Finding(CauseId.RANK_STALLED, [line, *waits.evidence], summary, rank=line.rank)
    return None


def _infer_stall(attempt: LogAttempt, waits: WaitComparison) -> Finding | None:
    """Find a rank that is missing from the waiting ranks and shows a sign of life."""
    if not waits.waiting:
        return None
    if not waits.idle and not _wait_at_same_point(waits):
        return None
    absent = _list_absent_ranks(attempt, waits)
    busy = {rank: line for rank, line in find_busy_ranks(attempt).items() if rank in absent}
    late = _list_late_ranks(attempt, waits, absent, busy)
    if not late:
        return None

    late_and_busy = [rank for rank in late if rank in busy]
    rank = (late_and_busy or late)[0]
    own_lines = [line for line in (busy.get(rank), waits.idle.get(rank)) if line]
    summary = None
    if len(late) == 1:
        summary = f"Rank {rank} was alive, but never entered the collective that the other ranks waited in."
    return Finding(CauseId.RANK_STALLED, own_lines + waits.evidence, summary, rank=rank)


def _list_late_ranks(
    attempt: LogAttempt, waits: WaitComparison, absent: list[int], busy: dict[int, LogLine]
) -> list[int]:
    """List the absent ranks that are known to have been alive."""
    if 0 < len(waits.idle) <= len(waits.waiting):
        return list(waits.idle)
    if len(busy) == 1:
        [(rank, line)] = busy.items()
        if line.rank is not None or len(absent) == 1:  # otherwise it is only a guess that rank 0 wrote the line
            return [rank]
    if len(absent) == 1 and len(waits.waiting) > 1:
        was_stopped_by_torchrun = attempt.topology.exit_codes.get(absent[0]) == SIGTERM_EXIT_CODE
        if was_stopped_by_torchrun:
            return absent
    return []


def _list_absent_ranks(attempt: LogAttempt, waits: WaitComparison) -> list[int]:
    """List the job's ranks that did not report a wait in a collective."""
    world_size = attempt.topology.world_size
    if not world_size:
        ranks = [line.rank for line in attempt.end if line.rank is not None and line.kind is not Sign.PLAIN]
        world_size = max([*ranks, *attempt.topology.exit_codes], default=-1) + 1
    return [rank for rank in range(min(world_size, MAX_RANKS)) if rank not in waits.waiting]


def _wait_at_same_point(waits: WaitComparison) -> bool:
    return len({wait.number for wait in waits.waiting.values()}) == 1
