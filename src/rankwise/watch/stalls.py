"""Deciding from the states of the ranks whether a job has stalled, and why.

A job has stalled when one rank waits for another, while no rank begins or ends a collective. So a step may take any
time, and all ranks together may prepare data for as long as they need.
"""

from rankwise.doctor.causes import verdict
from rankwise.verdict import CauseId, Verdict
from rankwise.watch import stacks
from rankwise.watch.divergence import explain_divergence
from rankwise.watch.evidence import blame, describe_ranks, name_ranks
from rankwise.watch.ranks import FreezeReason, RankState, select_alive

JOINING_SECONDS = 20
IMPORTING_SECONDS = 1800
COMPILING_SECONDS = 7200


def find_waiting(ranks: list[RankState]) -> list[RankState]:
    """Return the ranks that are waiting in a collective."""
    fewest_enqueued = min((rank.enqueued for rank in ranks), default=0)
    waiting = []
    for rank in select_alive(ranks):
        # Without the flight recorder, a rank is also known to wait when it has begun more collectives than another.
        is_ahead = not rank.recorded and rank.enqueued > fewest_enqueued
        if not rank.frozen and (rank.waited > 0 or is_ahead):
            waiting.append(rank)
    return waiting


def seconds_waited(rank: RankState) -> float:
    """Return how long a waiting rank has waited. If its probe has not seen the wait, count from its last progress."""
    return rank.waited or rank.quiet


def is_stalled(ranks: list[RankState], seconds: float) -> bool:
    """Tell whether a rank has waited this long, while no rank has made progress."""
    alive = select_alive(ranks)
    for rank in alive:
        seconds = max(seconds, min_patience_seconds(rank))
    has_waited = any(seconds_waited(rank) >= seconds for rank in find_waiting(ranks))
    return has_waited and all(rank.quiet >= seconds for rank in alive)


def min_patience_seconds(rank: RankState) -> float:
    """Return the seconds that a rank gets for what it is doing, however low --stall-after is.

    They are finite, because even compiling and importing can hang, on a lock file or a dead file server.
    """
    if rank.frozen == FreezeReason.STOPPED:  # it is doing nothing, whatever its last stack shows
        return 0
    if stacks.is_compiling(rank.stack):
        return COMPILING_SECONDS
    if stacks.is_importing(rank.stack):
        return IMPORTING_SECONDS
    if rank.joining:
        return JOINING_SECONDS
    return 0


def explain_stall(ranks: list[RankState]) -> Verdict:
    """Return the cause of a stall."""
    waiting = find_waiting(ranks)
    absent = [rank for rank in ranks if rank not in waiting]
    found = explain_divergence(waiting, absent)
    if found:
        return found

    evidence = describe_ranks(ranks, waiting)
    dead = [rank for rank in absent if rank.has_died]
    if dead:
        summary = f"{name_ranks(dead).capitalize()} died without an error message, and the other ranks kept waiting."
        return blame(CauseId.UNKNOWN, dead[0], summary, evidence, suspects=[CauseId.HOST_OOM])

    world_size = max(rank.size or 0 for rank in ranks)
    unwatched = set(range(world_size)) - {rank.rank for rank in ranks}
    if all(rank.joining for rank in ranks):
        if unwatched:
            summary = f"The job waits for {world_size} ranks to join, but only {len(ranks)} started under watch."
            return verdict(CauseId.TASK_COUNT_MISMATCH, summary=summary, evidence=evidence)
        summary = "All ranks were started and wait in init_process_group, but they do not reach each other."
        return verdict(CauseId.RENDEZVOUS_FAILED, summary=summary, evidence=evidence)

    if unwatched:
        summary = f"{len(unwatched)} of {world_size} ranks are not watched, and the rest wait. Run watch on every node."
        suspects = [CauseId.RANK_STALLED, CauseId.NODE_FAILURE]
        return verdict(CauseId.UNKNOWN, summary=summary, evidence=evidence, suspects=suspects)

    summary = "The ranks wait in collectives that do not finish, and no rank is known to have called a wrong one."
    suspects = [CauseId.NETWORK_INTERFACE, CauseId.INFINIBAND_ERROR, CauseId.GPU_HARDWARE, CauseId.COLLECTIVE_MISMATCH]
    return verdict(CauseId.UNKNOWN, summary=summary, evidence=evidence, suspects=suspects)
