"""The rule for a log in which a line names the cause. It adds the rank, the host and the details of some causes."""

import re
from collections import Counter
from dataclasses import replace

from rankwise.doctor.causes import CAUSES, Trait
from rankwise.doctor.logs.attempt import LogAttempt
from rankwise.doctor.logs.exceptions import SPARE_LAUNCHER, has_own_frame
from rankwise.doctor.logs.kinds import SCHEDULED_STOPS
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.progress import is_at_last_step
from rankwise.doctor.logs.rules.fault_line import FAILED_COMPLETION, find_fault_line
from rankwise.doctor.logs.rules.finding import Finding, describe_line
from rankwise.doctor.logs.rules.memory import describe_gpu_memory, describe_host_memory
from rankwise.doctor.logs.signs import Sign
from rankwise.verdict import CauseId

DEAD_NODE = re.compile(r"(?:Node failure on|failure of node|on failed node) ([\w.-]*\w)")
RANK_PAIR = re.compile(r"rank (\d{1,6}) and rank (\d{1,6})")
FINGERPRINT = re.compile(r"Rank (\d{1,6}) is running (?:inconsistent )?collective: CollectiveFingerPrint\(([^)]*)")
PEER = re.compile(r"from peer ([\w.-]+)<")

MAX_WITNESSES = 20
MAX_ECHOES = 3
MAX_LINES_TO_EXCEPTION = 30  # from NCCL's own warning to the exception that it causes
MAX_SUMMARY_CHARACTERS = 200


def first_fault(attempt: LogAttempt) -> Finding | None:
    """Name the cause in the first error that explains the rest."""
    fault = find_fault_line(attempt)
    if fault is None:
        return None
    cause = CauseId(fault.kind)
    row = CAUSES[cause]
    from_fault = attempt.lines[attempt.lines.index(fault) :]
    errors = [line for line in from_fault if line.kind is cause]
    if fault in attempt.end:  # an echo can come before a fault that is reported late
        echoes = attempt.in_end(*row.echoes)
    else:
        echoes = [line for line in from_fault if line.kind in row.echoes]

    fault_template = fault.template
    other_wordings = [line for line in errors if line.template != fault_template]
    finding = describe_line(fault, [*other_wordings[-1:], *echoes[:1]])
    if SPARE_LAUNCHER in fault.message:
        return _describe_spare_launchers(finding, attempt)
    if Trait.NO_RANK in row.traits:
        return replace(finding, host=_find_dead_node(errors))

    culprit = attempt.topology.find_culprit(_list_witnesses(errors, echoes, from_fault), attempt.end)
    finding = replace(finding, rank=culprit.rank, host=culprit.host)
    match cause:
        case CauseId.CUDA_OOM:
            return describe_gpu_memory(finding, errors, from_fault, attempt)
        case CauseId.HOST_OOM:
            return describe_host_memory(finding, attempt)
        case CauseId.USER_EXCEPTION:
            return _describe_exception(finding, errors, attempt)
        case CauseId.COLLECTIVE_MISMATCH:
            return replace(finding, rank=_find_odd_rank(errors), host=None)
        case CauseId.DUPLICATE_GPU:
            return _blame_second_rank(finding, fault, attempt)
        case CauseId.INFINIBAND_ERROR:
            return _blame_link(finding, errors, attempt)
        case _:
            return finding


def _find_dead_node(errors: list[LogLine]) -> str | None:
    for line in errors:
        match = DEAD_NODE.search(line.message)
        if match:
            return match[1]
    return None


def _list_witnesses(errors: list[LogLine], echoes: list[LogLine], from_fault: list[LogLine]) -> list[LogLine]:
    """List the lines that may give the rank and the host at fault, the most reliable first."""
    fault = errors[0]
    if fault.kind is CauseId.HOST_OOM:  # the killed process is a better witness than Slurm's report
        witnesses = echoes[:1] + errors + echoes[1:MAX_ECHOES]
    else:
        witnesses = errors[:MAX_WITNESSES] + echoes[:MAX_ECHOES]
    if not fault.raised:
        nearby = from_fault[:MAX_LINES_TO_EXCEPTION]
        nccl_exceptions = [line for line in nearby if line.kind is Sign.NCCL_ERROR and line.raised]
        witnesses += nccl_exceptions[:1]
    return witnesses


def _describe_exception(finding: Finding, errors: list[LogLine], attempt: LogAttempt) -> Finding:
    """Quote the exception. A StopIteration for which other ranks waited means that the data ran out."""
    # A library such as pandas raises the same error twice, and only the second traceback reaches the user's code.
    repeats = [line for line in errors[:MAX_ECHOES] if line.message == errors[0].message]
    exception = max(repeats, key=has_own_frame)
    assertions = [line for line in attempt.before(exception) if line.kind is Sign.CUDA_ASSERTION]
    finding = replace(finding, evidence=[*assertions[-1:], exception, *attempt.in_end(*SCHEDULED_STOPS)[:1]])

    waiting_ranks = {line.rank for line in attempt.in_end(Sign.TIMEOUT, Sign.LOST_PEER)}
    raising_ranks = {line.rank for line in errors}
    if exception.message.startswith("StopIteration") and waiting_ranks - raising_ranks:
        return replace(finding, cause=CauseId.UNEVEN_BATCHES)
    message = exception.message.strip()
    if message.endswith(":"):
        message = " ".join([message, *exception.details[:1]])
    summary = f"The program raised {message[:MAX_SUMMARY_CHARACTERS].rstrip('.:')}"
    if not summary.endswith(("?", "!")):
        summary += "."
    return replace(finding, summary=summary)


def _describe_spare_launchers(finding: Finding, attempt: LogAttempt) -> Finding:
    summary = "More launchers were started than --nnodes allows. The spare ones had nothing to do, and then failed."
    if attempt.in_end(Sign.FINISHED) or is_at_last_step(attempt.progress):
        summary += " The training itself finished."
    fix = "Start one torchrun per node, with --ntasks-per-node=1. torchrun then starts one process for each GPU."
    return replace(finding, summary=summary, fix=fix)


def _find_odd_rank(errors: list[LogLine]) -> int | None:
    """Return the only rank with a different collective. TORCH_DISTRIBUTED_DEBUG=DETAIL prints each rank's call."""
    calls = {}
    for line in errors:
        for rank, call in FINGERPRINT.findall(line.message):
            calls[int(rank)] = call
    counts = Counter(calls.values())
    odd_ranks = [rank for rank, call in calls.items() if counts[call] == 1]
    return odd_ranks[0] if len(odd_ranks) == 1 else None


def _blame_second_rank(finding: Finding, fault: LogLine, attempt: LogAttempt) -> Finding:
    """Blame the higher of two ranks that share a GPU, because that one is not on its own GPU."""
    match = RANK_PAIR.search(fault.message)
    if match is None:
        return finding
    rank = max(int(match[1]), int(match[2]))
    host = fault.host or attempt.topology.host_of(rank) or finding.host
    return replace(finding, rank=rank, host=host)


def _blame_link(finding: Finding, errors: list[LogLine], attempt: LogAttempt) -> Finding:
    """Find the host whose InfiniBand link failed.

    A port error is about the host that prints it. If transfers fail on several hosts, their common peer is at fault.
    """
    fault = errors[0]
    if not FAILED_COMPLETION.search(fault.message):
        return replace(finding, host=fault.host or finding.host)

    reporting_hosts: dict[str, set[str | None]] = {}
    for line in errors:
        match = PEER.search(line.message)
        if match:
            reporting_hosts.setdefault(match[1], set()).add(line.host)
    if not reporting_hosts:
        return finding
    address = max(reporting_hosts, key=lambda peer: len(reporting_hosts[peer]))
    if len(reporting_hosts[address]) == 1:
        return finding
    return replace(finding, rank=None, host=_host_with_address(address, attempt))


def _host_with_address(address: str, attempt: LogAttempt) -> str | None:
    """Return the host on which NCCL said that it uses this address, or else the address itself."""
    for line in attempt.lines:
        if f":{address}<" in line.message and "Using" in line.message:
            return line.host
    return address
