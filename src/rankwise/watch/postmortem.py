"""Why a job died by itself, from the last state of its ranks and what each node found in its own log and kernel."""

import re
from dataclasses import replace

from rankwise.core.console import warn_signed
from rankwise.doctor.causes import CAUSES, verdict
from rankwise.doctor.logs.diagnose import LogFile, diagnose_logs, diagnose_text
from rankwise.errors import first_line
from rankwise.verdict import CauseId, Verdict
from rankwise.watch import stacks, stalls
from rankwise.watch.peers import NodeState
from rankwise.watch.ranks import RankState

SECONDARY = {cause for cause, row in CAUSES.items() if row.secondary}
TIMED_OUT = re.compile(r"timed? ?out", re.IGNORECASE)


def read_logs(sources: list[LogFile]) -> Verdict | None:
    """A log that cannot be read, even through a bug of ours, must not keep a job from being recovered."""
    try:
        return diagnose_logs(present) if (present := [each for each in sources if each.path.is_file()]) else None
    except Exception as error:
        warn_signed(f"the log could not be read ({type(error).__name__}: {first_line(error)}).")
        return None


def explain_death(nodes: list[NodeState]) -> Verdict:
    ranks = sorted((rank for node in nodes for rank in node.ranks), key=lambda rank: rank.rank)
    findings = [each for node in nodes for each in node.findings if each.cause != CauseId.HEALTHY]
    raised = [_from_exception(rank) for rank in sorted(ranks, key=lambda rank: rank.error_time) if rank.error]
    # A node's findings may explain an exception (a loader worker was killed, a CUDA assertion), but a rank knows its
    # own traceback better than a log in which all ranks' lines are mixed.
    explaining = [each for each in findings if each.cause != CauseId.USER_EXCEPTION]
    for found in explaining + raised + findings:
        if found.cause not in SECONDARY:
            same = next((each for each in raised if each.cause == found.cause), None)
            return same or _placed(found, ranks)
    if lost := explain_silence(nodes):
        return lost
    if parted := _parting(ranks, any(each.cause == CauseId.COLLECTIVE_MISMATCH for each in findings)):
        return parted
    if named := [each for each in findings + raised if each.cause != CauseId.UNKNOWN]:
        return _placed(named[0], ranks)
    return _unexplained(ranks, sorted(findings, key=lambda each: each.rank is None) + raised)


def explain_silence(nodes: list[NodeState]) -> Verdict | None:
    for node in nodes:
        if node.silent:
            summary = f"{node.host} stopped reporting, with all its ranks. It is down, or has lost the file system."
            evidence = [f"rank {rank.rank} was last at {stacks.describe(rank.stack)}" for rank in node.ranks[:4]]
            return verdict(CauseId.NODE_FAILURE, host=node.host, summary=summary, evidence=evidence)
    return None


def _from_exception(rank: RankState) -> Verdict:
    found = diagnose_text(rank.error or "", rank.rank)
    place = [f"rank {rank.rank} raised it at {stacks.describe(rank.stack)}"] if rank.stack else []
    return replace(found, rank=rank.rank, host=rank.host, evidence=found.evidence + place)


def _parting(ranks: list[RankState], sizes_differed: bool) -> Verdict | None:
    """Only where the ranks are known to have parted: a killed rank also leaves the others at different lines."""
    longest = max((rank.waited for rank in ranks if rank.crash or TIMED_OUT.search(rank.error or "")), default=0)
    if longest >= 1:  # the job's own timeout came before ours: judge the ranks as they stood until then
        as_before = [replace(rank, gone=rank.status == 0 or rank.quiet < longest / 2, frozen=None) for rank in ranks]
        return stalls.explain_stall([replace(rank, error=None) for rank in as_before])
    failed = [rank for rank in ranks if rank.error or (rank.crash and sizes_differed)]
    done = [rank for rank in ranks if rank.joined and not rank.error and (rank.status == 0 or rank.left)]
    if failed and (done or sizes_differed):
        waiting = [replace(rank, pending=None) for rank in failed]
        if found := stalls.explain_parting(waiting, [replace(rank, status=0) for rank in done]):
            return found
    return stalls.uneven_loaders(ranks, stalls.whereabouts(ranks, [])) if failed else None


def _placed(found: Verdict, ranks: list[RankState]) -> Verdict:
    host = next((rank.host for rank in ranks if rank.rank == found.rank), found.host)
    return replace(found, host=host)


def _unexplained(ranks: list[RankState], findings: list[Verdict]) -> Verdict:
    found = (
        findings[0]
        if findings
        else verdict(CauseId.UNKNOWN, summary="The job failed, and its output does not say why.")
    )
    vanished = [rank for rank in ranks if rank.gone and not rank.error and rank.status != 0]
    suspects = [rank for rank in vanished if rank.crash or rank.status] or vanished
    culprit = suspects[0] if len(suspects) == 1 else next((rank for rank in suspects if rank.rank == found.rank), None)
    if culprit is None:
        return replace(_placed(found, ranks), evidence=found.evidence + stalls.whereabouts(ranks, []))
    how = f"exited with status {culprit.status}" if culprit.status else f"died of {culprit.crash or 'a signal'}"
    summary = found.summary if found.rank == culprit.rank else f"Rank {culprit.rank} {how} and raised no exception."
    evidence = [*found.evidence, f"rank {culprit.rank} was last seen at {stacks.describe(culprit.stack)}"]
    return replace(found, rank=culprit.rank, host=culprit.host, summary=summary, evidence=evidence)
