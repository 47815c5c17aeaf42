"""Explaining why a job died by itself, from the last states of its ranks and from the findings of each node."""

import re
from dataclasses import replace

from rankwise.core.console import warn_signed
from rankwise.doctor.causes import CAUSES, verdict
from rankwise.doctor.logs.diagnose import LogFile, diagnose_logs, diagnose_text
from rankwise.errors import first_line
from rankwise.verdict import CauseId, Verdict
from rankwise.watch import stacks, stalls
from rankwise.watch.divergence import explain_divergence, explain_uneven_loaders
from rankwise.watch.evidence import describe_ranks
from rankwise.watch.peers import NodeState, list_ranks
from rankwise.watch.ranks import RankState

TIMED_OUT = re.compile(r"timed? ?out", re.IGNORECASE)
MIN_TIMEOUT_SECONDS = 1
MAX_RANKS_SHOWN = 4


def read_logs(sources: list[LogFile]) -> Verdict | None:
    """Diagnose the logs that exist. Never raise: not even a bug in rankwise may keep a job from being recovered."""
    try:
        existing = [source for source in sources if source.path.is_file()]
        if existing:
            return diagnose_logs(existing)
    except Exception as error:
        warn_signed(f"the log could not be read ({type(error).__name__}: {first_line(error)}).")
    return None


def explain_death(nodes: list[NodeState]) -> Verdict:
    """Return the cause of a job's death. The explanations are tried in order, the most certain first."""
    ranks = list_ranks(nodes)
    findings: list[Verdict] = []
    for node in nodes:
        findings += [finding for finding in node.findings if finding.cause != CauseId.HEALTHY]
    raised_first = sorted(ranks, key=lambda rank: rank.error_time)
    exceptions = [_diagnose_exception(rank, rank.error) for rank in raised_first if rank.error]

    found = _find_primary_cause(findings, exceptions, ranks) or explain_silent_node(nodes)
    if found:
        return found
    has_mismatch = any(finding.cause == CauseId.COLLECTIVE_MISMATCH for finding in findings)
    found = _explain_own_timeout(ranks) or _explain_fatal_divergence(ranks, has_mismatch)
    if found:
        return found
    for secondary in findings + exceptions:
        if secondary.cause != CauseId.UNKNOWN:
            return _add_host(secondary, ranks)
    with_rank_first = sorted(findings, key=lambda finding: finding.rank is None)
    return _describe_unexplained_death(ranks, with_rank_first + exceptions)


def explain_silent_node(nodes: list[NodeState]) -> Verdict | None:
    """Return a verdict if the watcher of a node has stopped posting."""
    for node in nodes:
        if node.silent:
            summary = f"{node.host} and all its ranks stopped reporting. It is down, or has lost the file system."
            shown = node.ranks[:MAX_RANKS_SHOWN]
            evidence = [f"rank {rank.rank} was last at {stacks.describe(rank.stack)}" for rank in shown]
            return verdict(CauseId.NODE_FAILURE, host=node.host, summary=summary, evidence=evidence)
    return None


def _diagnose_exception(rank: RankState, traceback: str) -> Verdict:
    found = diagnose_text(traceback, rank.rank)
    evidence = list(found.evidence)
    if rank.stack:
        evidence.append(f"rank {rank.rank} raised it at {stacks.describe(rank.stack)}")
    return replace(found, rank=rank.rank, host=rank.host, evidence=evidence)


def _find_primary_cause(findings: list[Verdict], exceptions: list[Verdict], ranks: list[RankState]) -> Verdict | None:
    """Return the first cause that cannot be just the effect of a fault elsewhere."""
    # A node's finding may explain an exception: a loader worker was killed, or a CUDA assertion failed. But a rank
    # knows its own traceback better than a log does, in which the lines of all ranks are mixed.
    explanations = [finding for finding in findings if finding.cause != CauseId.USER_EXCEPTION]
    for found in explanations + exceptions + findings:
        if CAUSES[found.cause].secondary:
            continue
        for exception in exceptions:
            if exception.cause == found.cause:
                return exception
        return _add_host(found, ranks)
    return None


def _explain_own_timeout(ranks: list[RankState]) -> Verdict | None:
    """Explain the stall of a job whose own timeout for collectives came before --stall-after."""
    timed_out = [rank for rank in ranks if rank.crash or TIMED_OUT.search(rank.error or "")]
    longest_wait = max((rank.waited for rank in timed_out), default=0)
    if longest_wait < MIN_TIMEOUT_SECONDS:
        return None
    return stalls.explain_stall([_state_before_timeout(rank, longest_wait) for rank in ranks])


def _state_before_timeout(rank: RankState, timeout: float) -> RankState:
    """Return the state that a rank had while the job was waiting, before the timeout ended all ranks."""
    had_ended = rank.status == 0 or rank.quiet < timeout / 2
    return replace(rank, gone=had_ended, frozen=None, error=None)


def _explain_fatal_divergence(ranks: list[RankState], has_mismatch: bool) -> Verdict | None:
    """Return a verdict if the ranks are known to have stopped calling the same collectives.

    Different lines alone do not show that, because a killed rank also leaves the others at different lines.
    `has_mismatch` says that a log reports collectives that did not match.
    """
    failed = [rank for rank in ranks if rank.error or (rank.crash and has_mismatch)]
    if not failed:
        return None
    finished = [rank for rank in ranks if _has_finished(rank)]
    if finished or has_mismatch:
        waiting = [replace(rank, pending=None) for rank in failed]
        absent = [replace(rank, status=0) for rank in finished]
        found = explain_divergence(waiting, absent)
        if found:
            return found
    return explain_uneven_loaders(ranks, describe_ranks(ranks))


def _has_finished(rank: RankState) -> bool:
    return rank.joined and not rank.error and (rank.status == 0 or rank.left)


def _add_host(found: Verdict, ranks: list[RankState]) -> Verdict:
    """Add the host of the rank that the verdict names."""
    for rank in ranks:
        if rank.rank == found.rank:
            return replace(found, host=rank.host)
    return found


def _describe_unexplained_death(ranks: list[RankState], findings: list[Verdict]) -> Verdict:
    """Say as much as is known about a death without a cause: which rank ended first, and where it was."""
    if findings:
        found = findings[0]
    else:
        found = verdict(CauseId.UNKNOWN, summary="The job failed, and its output does not say why.")
    culprit = _find_vanished_rank(ranks, found.rank)
    if culprit is None:
        return replace(_add_host(found, ranks), evidence=found.evidence + describe_ranks(ranks))

    if found.rank == culprit.rank:
        summary = found.summary
    elif culprit.status:
        summary = f"Rank {culprit.rank} exited with status {culprit.status} and raised no exception."
    else:
        summary = f"Rank {culprit.rank} died of {culprit.crash or 'a signal'} and raised no exception."
    evidence = [*found.evidence, f"rank {culprit.rank} was last seen at {stacks.describe(culprit.stack)}"]
    return replace(found, rank=culprit.rank, host=culprit.host, summary=summary, evidence=evidence)


def _find_vanished_rank(ranks: list[RankState], rank_in_log: int | None) -> RankState | None:
    """Return the rank that died without an exception. If there are several, return the one that the log names."""
    vanished = [rank for rank in ranks if rank.has_died and not rank.error]
    # A rank with neither a crash nor an exit status was probably killed by its launcher afterwards.
    suspects = [rank for rank in vanished if rank.crash or rank.status] or vanished
    if len(suspects) == 1:
        return suspects[0]
    for rank in suspects:
        if rank.rank == rank_in_log:
            return rank
    return None
