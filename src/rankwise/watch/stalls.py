"""Whether ranks are stuck, and why they parted ways.

A stall needs a rank that waits for another while no rank's collectives move. So steps may be as slow as they like, and
all ranks together may prepare data for as long as they need.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from rankwise.core.console import format_duration
from rankwise.doctor.causes import verdict
from rankwise.doctor.logs.diagnose import diagnose_text
from rankwise.verdict import CauseId, Verdict
from rankwise.watch import calls, stacks
from rankwise.watch.ranks import STOPPED, Loader, RankState

JOINING_SECONDS, IMPORTING_SECONDS, COMPILING_SECONDS = 20, 1800, 7200
SHOWN_GROUPS = 6


def waiters(ranks: list[RankState]) -> list[RankState]:
    """With the recorder off, a rank is also known to wait when it has begun more collectives than another."""
    slowest = min((rank.enqueued for rank in ranks), default=0)
    alive = [rank for rank in ranks if not rank.gone and not rank.frozen]
    return [rank for rank in alive if rank.waited > 0 or (not rank.recorded and rank.enqueued > slowest)]


def is_stalled(ranks: list[RankState], seconds: float) -> bool:
    waiting = waiters(ranks)
    alive = [rank for rank in ranks if not rank.gone]
    seconds = max([seconds, *map(least_patience, alive)])
    has_waited = any((rank.waited or rank.quiet) >= seconds for rank in waiting)
    return has_waited and all(rank.quiet >= seconds for rank in alive)


def least_patience(rank: RankState) -> float:
    """However low --stall-after is. Even these can hang, on a lock file or a dead file server."""
    if rank.frozen == STOPPED:  # it is at no work, whatever it was last seen at
        return 0
    if stacks.is_compiling(rank.stack):
        return COMPILING_SECONDS
    return IMPORTING_SECONDS if stacks.is_importing(rank.stack) else JOINING_SECONDS * rank.joining


def explain_stall(ranks: list[RankState]) -> Verdict:
    waiting = waiters(ranks)
    absent = [rank for rank in ranks if rank not in waiting]
    if found := explain_parting(waiting, absent):
        return found
    evidence, size = whereabouts(ranks, waiting), max(rank.size or 0 for rank in ranks)
    unseen = sorted(set(range(size)) - {rank.rank for rank in ranks})
    if gone := [rank for rank in absent if rank.gone and rank.status != 0]:
        summary = f"{_names(gone).capitalize()} died without a word, and the others went on waiting."
        return _blame(CauseId.UNKNOWN, gone[0], summary, evidence, suspects=[CauseId.HOST_OOM])
    if unseen and all(rank.joining for rank in ranks):
        summary = f"The ranks wait for {size} to join, and only {len(ranks)} were started under watch."
        return verdict(CauseId.TASK_COUNT_MISMATCH, summary=summary, evidence=evidence)
    if unseen:
        summary = f"{len(unseen)} of {size} ranks are not watched, and the rest wait. Run watch on every node."
        return verdict(
            CauseId.UNKNOWN, summary=summary, evidence=evidence, suspects=[CauseId.RANK_STALLED, CauseId.NODE_FAILURE]
        )
    if all(rank.joining for rank in ranks):
        summary = "All ranks were started and wait in init_process_group, but they do not reach each other."
        return verdict(CauseId.RENDEZVOUS_FAILED, summary=summary, evidence=evidence)
    summary = "The ranks wait in collectives that do not finish, and none is known to have called a wrong one."
    suspects = [CauseId.NETWORK_INTERFACE, CauseId.INFINIBAND_ERROR, CauseId.GPU_HARDWARE, CauseId.COLLECTIVE_MISMATCH]
    return verdict(CauseId.UNKNOWN, summary=summary, evidence=evidence, suspects=suspects)


def explain_parting(waiting: list[RankState], absent: list[RankState]) -> Verdict | None:
    """`waiting` are, or last were, in a collective. `absent` are busy elsewhere, or have ended."""
    ranks = sorted(waiting + absent, key=lambda rank: rank.rank)
    evidence = whereabouts(ranks, waiting)
    if not waiting or any(rank.gone and rank.status != 0 for rank in absent):
        return None
    camps = sorted(_grouped(waiting, _position), key=len, reverse=True)
    for rank in absent + [rank for camp in camps[1:] + camps[:1] for rank in camp if len(camps) > 1]:
        cleaning_up = rank.handling and any("/torch/distributed/" in frame.file for frame in rank.stack)
        if cleaning_up and (found := diagnose_text(rank.handling or "", rank.rank)).cause != CauseId.UNKNOWN:
            summary = f"Rank {rank.rank} raised an exception, and hung while it cleaned up. {found.summary}"
            return _blame(found.cause, rank, summary, found.evidence + evidence)
    if calls.agree(waiting, absent):
        return None
    if uneven := uneven_loaders(ranks, evidence):
        return uneven
    for rank in absent:
        behind = camps[0][0].stack
        ended = rank.status == 0
        if stacks.in_loop(behind) if ended else stacks.has_left_loop(rank.stack, behind, for_good=True):
            summary = f"Rank {rank.rank} left its loop early, and {_names(waiting)} went on and waited for it."
            return _blame(CauseId.UNEVEN_BATCHES, rank, summary, evidence)
    if stalled := [rank for rank in absent if not rank.gone and rank.status is None]:
        summary = f"{_names(waiting).capitalize()} waited for {_names(stalled)}, at {stacks.line_of(stalled[0].stack)}."
        return _blame(CauseId.RANK_STALLED, stalled[0], summary, evidence)
    if absent:
        odd = min(waiting, absent, key=len)[0]
        summary = f"{_names(waiting).capitalize()} called a collective after {_names(absent)} had finished."
        return _blame(CauseId.COLLECTIVE_MISMATCH, odd, summary, evidence)
    return _different_collectives(camps, evidence) if len(camps) > 1 else None


def whereabouts(ranks: list[RankState], waiting: list[RankState]) -> list[str]:
    """A line for each set of ranks that stand alike, the smallest first."""

    def doing(rank: RankState) -> str:
        place = stacks.describe(rank.stack)
        if rank.gone and rank.status == 0:
            return f"exited normally after {rank.enqueued} collectives"
        if rank.gone:
            return f"{'failed' if rank.error else rank.crash or 'ended'} at {place}"
        if rank not in waiting:
            return f"{rank.frozen or 'busy'} after {rank.enqueued} collectives, at {place}"
        if pending := rank.pending:
            return f"waiting in {pending['operation']}({pending['shapes']}), collective {pending['number']}, at {place}"
        return f"waiting at {place}"

    groups = sorted(_grouped(ranks, doing), key=len)
    lines = [f"{_names(group)} on {_hosts(group)}: {doing(group[0])}" for group in groups[:SHOWN_GROUPS]]
    quiet = min((rank.quiet for rank in ranks if not rank.gone), default=0)
    return lines + [f"no collective has begun or ended for {format_duration(quiet)}"] * (quiet >= 1)


def uneven_loaders(ranks: list[RankState], evidence: list[str]) -> Verdict | None:
    for number in sorted({loader.number for rank in ranks for loader in rank.loaders}):
        loaders = [(loader, rank) for rank in ranks for loader in rank.loaders if loader.number == number]
        short, rank = min(loaders, key=lambda pair: (-pair[0].passes, pair[0].ended_at))
        longer = [(it, other) for it, other in loaders if _outlasts(it, short) and it.used == _last_use(other)]
        if short.passes and longer:
            counts = [f"rank {rank.rank}: its DataLoader ended pass {short.passes} after {short.length} batches"]
            counts += [
                f"rank {other.rank}: has drawn {it.batches} batches in all, against {short.ended_at} by then"
                for it, other in longer[:3]
            ]
            others = _names(other for _, other in longer)
            summary = f"Rank {rank.rank} ran out of batches before {others}, and left its loop early."
            return _blame(CauseId.UNEVEN_BATCHES, rank, summary, counts + evidence)
    return None


def _outlasts(loader: Loader, short: Loader) -> bool:
    if loader.passes < short.passes:
        return loader.batches > short.ended_at
    # A trainer that reads a batch ahead may already have seen the end of the longer pass too.
    return loader.ended_at > short.ended_at >= short.batches - 2


def _last_use(rank: RankState) -> int:
    return max(loader.used for loader in rank.loaders)


def _different_collectives(camps: list[list[RankState]], evidence: list[str]) -> Verdict:
    """`camps` is largest first."""
    pairs = [(one[0], other[0]) for one in camps[::-1] for other in camps if one is not other]
    odd = next((one for one, other in pairs if stacks.for_some_ranks(one.stack, other.stack)), None)
    for ahead, behind in () if odd else pairs:
        # The loaders, where there are any, have already said that no rank's data ran out early.
        if stacks.has_left_loop(ahead.stack, behind.stack, for_good=bool(ahead.loaders)):
            summary = f"Rank {ahead.rank} left its loop early, and its next collective is not the others'."
            return _blame(CauseId.UNEVEN_BATCHES, ahead, summary, evidence)
    odd = odd or (camps[-1][0] if len(camps[-1]) < len(camps[0]) else None)
    odd = odd or next((one for one, other in pairs if stacks.strays(one.stack, other.stack)), None)
    if odd is None:
        return verdict(
            CauseId.COLLECTIVE_MISMATCH, summary="The ranks are in different collectives.", evidence=evidence
        )
    summary = f"Rank {odd.rank} is in a collective that the others did not call, at {stacks.line_of(odd.stack)}."
    return _blame(CauseId.COLLECTIVE_MISMATCH, odd, summary, evidence)


def _position(rank: RankState) -> Hashable:
    frames = tuple(stacks.users_frames(rank.stack))
    if pending := rank.pending:
        return pending["number"], calls.signature(pending["operation"], pending["shapes"]), frames
    return frames


def _grouped(ranks: list[RankState], key: Callable[[RankState], Hashable]) -> list[list[RankState]]:
    groups = defaultdict(list)
    for rank in ranks:
        groups[key(rank)].append(rank)
    return list(groups.values())


def _blame(
    cause: CauseId, rank: RankState, summary: str, evidence: list[str], suspects: Iterable[CauseId] = ()
) -> Verdict:
    return verdict(cause, rank=rank.rank, host=rank.host, summary=summary, evidence=evidence, suspects=list(suspects))


def _names(ranks: Iterable[RankState]) -> str:
    """As in "ranks 0-2, 5"."""
    numbers = sorted(rank.rank for rank in ranks)
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    spans = [f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True)]
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(spans)}"


def _hosts(ranks: list[RankState]) -> str:
    hosts = sorted({rank.host for rank in ranks})
    return ", ".join(hosts) if len(hosts) <= 3 else f"{len(hosts)} hosts"
