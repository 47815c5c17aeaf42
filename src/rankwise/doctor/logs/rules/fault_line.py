"""Choosing, among the lines that name a cause, the one that ended the job.

That is usually the first such line after the last step. This module handles the cases in which it is not: errors
that follow from a signal or from a dead process, warnings, and steps that reached the log late.
"""

import re
from collections import Counter

from rankwise.doctor.causes import Trait, causes_with
from rankwise.doctor.logs.attempt import LogAttempt
from rankwise.doctor.logs.kinds import (
    CONNECTION_FAULTS,
    ERRORS,
    FAULTS,
    GENERAL_FAULTS,
    SCHEDULED_STOPS,
    SIGNALS,
    STOPS,
    SYMPTOMS,
    Kinds,
)
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.rules.finish import find_finish_line
from rankwise.doctor.logs.rules.stops import find_stop_line
from rankwise.doctor.logs.signs import Kind, Sign
from rankwise.verdict import CauseId

# An InfiniBand error that also appears when the peer is dead or missing.
FAILED_COMPLETION = re.compile(r"Got (completion|CQE)|IBV_WC_|got completion")
RENDEZVOUS_SUCCEEDED = re.compile(r"NCCL INFO|processes registered")
BACKGROUND_FRAME = re.compile("wandb|__del__|atexit|logging/")

REPORTED_LATE = causes_with(Trait.REPORTED_LATE)
BLOCKS_STARTUP = causes_with(Trait.BLOCKS_STARTUP)
FATAL_WITHIN_A_STEP = causes_with(Trait.FATAL_WITHIN_A_STEP)
# After these, a process may raise any exception.
LOSSES = frozenset({Sign.KILLED, Sign.LOST_WORKER, Sign.TIMEOUT, Sign.LOST_PEER, Sign.CUDA_ERROR})

MAX_LINES_PER_KIND = 50
MAX_BUFFERED_STEPS = 2
MAX_BUFFERED_LINES = 400


def find_fault_line(attempt: LogAttempt) -> LogLine | None:
    """Return the line that names the cause of the failure, if there is one."""
    faults = _list_candidates(attempt)
    unhandled = [line for line in faults if not line.handled]
    direct = [line for line in unhandled if not _may_follow_from_dead_peer(line)]
    if direct:
        return _choose_earliest(direct, attempt)
    if find_finish_line(attempt):
        return None
    hidden = _find_fault_before_late_steps(attempt)
    if hidden:
        return hidden
    if process_died_first(attempt):
        return None

    warnings = _list_warnings_that_count(faults, attempt)
    # A port that is in use explains the connection errors of the other ranks.
    port_warnings = [line for line in warnings if line.kind is CauseId.PORT_IN_USE]
    remaining = port_warnings + unhandled + warnings
    return remaining[0] if remaining else None


def process_died_first(attempt: LogAttempt) -> bool:
    """Return whether a process died by itself: before any other error, and without being told to stop."""
    has_other_explanation = bool(attempt.in_end(Sign.TIMEOUT, *FAULTS))
    for line in attempt.end:
        if line.kind in (Sign.KILLED, Sign.CRASHED):
            return True
        if line.kind is Sign.EXIT:
            earlier_errors = {earlier.kind for earlier in attempt.before(line)} & ERRORS
            return earlier_errors <= {Sign.CUDA_ERROR}  # which does not show that it was waiting for another process
        if line.kind in STOPS or line.kind in SIGNALS:
            return False
        if line.kind is Sign.CLEANUP and has_other_explanation:
            return False
    return False


def _list_candidates(attempt: LogAttempt) -> list[LogLine]:
    """List the faults in the end, without those that are only an effect of something else."""
    counts: Counter[tuple[Kind, bool]] = Counter()
    faults = []
    for line in attempt.in_end(*FAULTS):
        counts[line.kind, line.handled] += 1
        if counts[line.kind, line.handled] <= MAX_LINES_PER_KIND:
            faults.append(line)

    if attempt.progress:  # the ranks had connected, so something else broke a connection that fails now
        faults = [line for line in faults if line.kind not in CONNECTION_FAULTS]

    stops = attempt.in_end(*STOPS, Sign.SIGTERM, Sign.INTERRUPT)
    if stops:
        before_stop = set(attempt.before(stops[0]))
        still_count = _faults_that_count_after(stops[0], attempt)
        faults = [line for line in faults if line in before_stop or line.kind in still_count]
    return [line for line in faults if not _is_later_exception(line, attempt)]


def _faults_that_count_after(stop: LogLine, attempt: LogAttempt) -> Kinds:
    """Return the faults that can be the cause although they come after a stop, when programs raise many errors."""
    if attempt.in_end(*SCHEDULED_STOPS):
        return REPORTED_LATE
    if any(line.kind is Sign.EXIT for line in attempt.before(stop)):
        return FAULTS  # the job was stopped because a process had failed
    if stop.kind in STOPS and "*** STEP" not in stop.message:
        return REPORTED_LATE
    # srun also sends a signal or cancels a step when a task has failed.
    return FAULTS - GENERAL_FAULTS


def _is_later_exception(fault: LogLine, attempt: LogAttempt) -> bool:
    """Return whether this is an exception after a kill, or after its rank had timed out or lost a peer."""
    if fault.kind not in GENERAL_FAULTS:
        return False
    for line in attempt.end:
        if line.kind in FAULTS:
            return False
        if line.handled:
            continue
        if line.kind is Sign.KILLED:
            return True
        lost_peer = line.kind is Sign.LOST_PEER and line.raised and line.rank is not None
        if (lost_peer or line.kind is Sign.TIMEOUT) and line.rank == fault.rank:
            return True
    return False


def _may_follow_from_dead_peer(fault: LogLine) -> bool:
    return fault.kind in CONNECTION_FAULTS or bool(FAILED_COMPLETION.search(fault.message))


def _choose_earliest(faults: list[LogLine], attempt: LogAttempt) -> LogLine:
    """Return the first fault, unless it is a general exception that a later line explains."""
    first = faults[0]
    if first.kind not in GENERAL_FAULTS:
        return first
    follows_a_loss = any(line.kind in LOSSES for line in attempt.before(first))
    for line in faults:
        if line.kind is CauseId.GPU_HARDWARE and "CUDA" in first.message:
            return line
        if follows_a_loss and line.kind not in GENERAL_FAULTS and (line.kind in REPORTED_LATE or line.raised):
            return line
    return first


def _find_fault_before_late_steps(attempt: LogAttempt) -> LogLine | None:
    """Find a fault that only seems survived, because steps from a buffer or another rank reached the log after it."""
    if not attempt.in_end(*SYMPTOMS) or find_stop_line(attempt):
        return None
    direct_faults = FAULTS - CONNECTION_FAULTS
    faults = [line for line in attempt.past if line.kind in direct_faults and not line.handled]
    if not faults:
        return None

    # Take the last group of faults that has no step inside it.
    step_lines = {entry.line for entry in attempt.progress}
    index = attempt.past.index(faults[-1])
    earlier_steps = [line for line in attempt.past[:index] if line in step_lines]
    if not _later_steps_came_late(attempt, index, has_earlier_steps=bool(earlier_steps)):
        return None
    if not earlier_steps:
        return faults[0]
    since_last_step = set(attempt.past[attempt.past.index(earlier_steps[-1]) :])
    return next(line for line in faults if line in since_last_step)


def _later_steps_came_late(attempt: LogAttempt, fault_index: int, *, has_earlier_steps: bool) -> bool:
    """Return whether the job probably died of the fault at this index of its past, despite the steps after it."""
    fault = attempt.past[fault_index]
    later_lines = set(attempt.past[fault_index:])
    later_steps = [entry for entry in attempt.progress if entry.line in later_lines]
    if len(later_steps) == 1 and fault.kind in FATAL_WITHIN_A_STEP:
        return True

    first_symptom = attempt.in_end(*SYMPTOMS)[0]
    ended_by_exception = fault.raised and first_symptom.kind in (Sign.EXIT, Sign.LOST_PEER)
    if not ended_by_exception or attempt.in_end(Sign.KILLED, Sign.CRASHED):
        return False
    if not has_earlier_steps:  # all of standard output was in the buffer
        return True
    return len(later_steps) <= MAX_BUFFERED_STEPS or len(later_lines) < MAX_BUFFERED_LINES


def _list_warnings_that_count(faults: list[LogLine], attempt: LogAttempt) -> list[LogLine]:
    """List the faults that were only warnings or were caught, but after which the job got no further."""
    has_failed = bool(attempt.in_end(*SYMPTOMS)) and not find_stop_line(attempt)
    ruled_out = _rule_out_warnings(attempt)
    warnings = []
    for line in faults:
        if not line.handled or line.kind in ruled_out:
            continue
        if line.kind is CauseId.USER_EXCEPTION and not _left_ranks_waiting(line, attempt):
            continue
        blocked_startup = line.kind in BLOCKS_STARTUP and not attempt.progress
        if has_failed or line.raised or blocked_startup:
            warnings.append(line)
    return warnings


def _rule_out_warnings(attempt: LogAttempt) -> set[CauseId]:
    """Return the causes that the rest of the log disproves, if they were only warnings."""
    causes = set()
    if attempt.progress and attempt.in_end(Sign.TIMEOUT):
        causes.add(CauseId.NO_INTERNET)
    if any(RENDEZVOUS_SUCCEEDED.search(line.message) for line in attempt.end):
        causes.update([CauseId.PORT_IN_USE, CauseId.RENDEZVOUS_FAILED])
    return causes


def _left_ranks_waiting(exception: LogLine, attempt: LogAttempt) -> bool:
    """Return whether ranks timed out after this exception, which was caught or ended only a thread."""
    if BACKGROUND_FRAME.search(" ".join(exception.frames)):
        return False
    return bool(attempt.in_end(Sign.TIMEOUT))
