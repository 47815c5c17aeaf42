"""Explaining why the ranks of a job stopped calling the same collectives.

In this module, `waiting` are the ranks that are in a collective, or were in one when they failed. `absent` are the
ranks that are busy with something else, or have ended.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace

from rankwise.doctor.causes import verdict
from rankwise.doctor.logs.diagnose import diagnose_text
from rankwise.verdict import CauseId, Verdict
from rankwise.watch import calls, stacks
from rankwise.watch.evidence import blame, describe_ranks, group_ranks, name_ranks
from rankwise.watch.ranks import FreezeReason, LoaderCounts, RankState, Stack, sort_by_rank

MAX_LOADERS_SHOWN = 3
MAX_BATCHES_READ_AHEAD = 2  # by a trainer that prefetches, such as Lightning

Group = list[RankState]  # ranks that wait in the same collective at the same line
STOPPED_FIX = (
    "Find out what stopped the process, such as a debugger or `kill -STOP`. Then resume from the last checkpoint."
)


def explain_divergence(waiting: list[RankState], absent: list[RankState]) -> Verdict | None:
    """Return the mistake in the program that makes some ranks wait, or None if the ranks show no such mistake."""
    if not waiting or any(rank.has_died for rank in absent):
        return None
    ranks = sort_by_rank(waiting + absent)
    evidence = describe_ranks(ranks, waiting)
    groups = sorted(group_ranks(waiting, _position), key=len, reverse=True)

    found = _explain_hang_in_cleanup(absent, groups, evidence)
    if found:
        return found
    if calls.are_consistent(waiting, absent):
        return None
    found = explain_uneven_loaders(ranks, evidence)
    if found:
        return found
    if absent:
        return _explain_absence(waiting, absent, groups[0], evidence)
    if len(groups) > 1:
        return _explain_different_collectives(groups, evidence)
    return None


def explain_uneven_loaders(ranks: list[RankState], evidence: list[str]) -> Verdict | None:
    """Return a verdict if a DataLoader ran out of batches on one rank, while other ranks are still using it."""
    by_number: dict[int, list[tuple[LoaderCounts, RankState]]] = {}
    for rank in ranks:
        for loader in rank.loaders:
            by_number.setdefault(loader.number, []).append((loader, rank))
    for number in sorted(by_number):
        found = _compare_loaders(by_number[number], evidence)
        if found:
            return found
    return None


def _compare_loaders(loaders: list[tuple[LoaderCounts, RankState]], evidence: list[str]) -> Verdict | None:
    """Compare the counts that the same DataLoader has on different ranks."""
    # The shortest one has ended the most epochs, and has done so after the fewest batches.
    shortest, culprit = min(loaders, key=lambda pair: (-pair[0].epochs, pair[0].batches_at_epoch_end))
    if shortest.epochs == 0:
        return None
    longer = [(loader, rank) for loader, rank in loaders if _is_longer(loader, shortest) and _is_in_use(loader, rank)]
    if not longer:
        return None

    counts = [f"rank {culprit.rank}: its DataLoader ended pass {shortest.epochs} after {shortest.epoch_length} batches"]
    for loader, rank in longer[:MAX_LOADERS_SHOWN]:
        comparison = f"rank {culprit.rank} had drawn {shortest.batches_at_epoch_end} when that pass ended"
        counts.append(f"rank {rank.rank}: has drawn {loader.batches} batches in all; {comparison}")
    others = name_ranks(rank for _, rank in longer)
    summary = f"Rank {culprit.rank} ran out of batches before {others}, and left its loop early."
    return blame(CauseId.UNEVEN_BATCHES, culprit, summary, counts + evidence)


def _is_longer(loader: LoaderCounts, shortest: LoaderCounts) -> bool:
    if loader.epochs < shortest.epochs:
        return loader.batches > shortest.batches_at_epoch_end
    # A trainer that reads ahead may already have seen the end of the longer epoch too.
    has_just_ended = shortest.batches - shortest.batches_at_epoch_end <= MAX_BATCHES_READ_AHEAD
    return has_just_ended and loader.batches_at_epoch_end > shortest.batches_at_epoch_end


def _is_in_use(loader: LoaderCounts, rank: RankState) -> bool:
    """Tell whether this is the loader that the rank used last."""
    return loader.used_at == max(other.used_at for other in rank.loaders)


def _position(rank: RankState) -> Hashable:
    """Return a key that is equal for ranks that wait in the same collective at the same line."""
    frames = tuple(stacks.user_frames(rank.stack))
    call = rank.pending
    if call:
        return call["number"], calls.signature(call["operation"], call["shapes"]), frames
    return frames


def _explain_hang_in_cleanup(absent: list[RankState], groups: list[Group], evidence: list[str]) -> Verdict | None:
    """Find a rank that raised an exception and then hung in torch.distributed, for example in a `finally` block."""
    candidates = list(absent)
    if len(groups) > 1:
        largest, *smaller = groups
        for group in [*smaller, largest]:
            candidates += group

    for rank in candidates:
        is_in_torch_distributed = any("/torch/distributed/" in frame.file for frame in rank.stack)
        if not rank.handling or not is_in_torch_distributed:
            continue
        found = diagnose_text(rank.handling, rank.rank)
        if found.cause != CauseId.UNKNOWN:
            summary = f"Rank {rank.rank} raised an exception, and hung while it cleaned up. {found.summary}"
            return blame(found.cause, rank, summary, found.evidence + evidence)
    return None


def _explain_absence(waiting: list[RankState], absent: list[RankState], largest: Group, evidence: list[str]) -> Verdict:
    """Explain why the absent ranks have not come to the collective."""
    waiting_names = name_ranks(waiting)
    for rank in absent:
        if _has_left_loop_early(rank, largest[0].stack):
            summary = f"Rank {rank.rank} left its loop early, while {waiting_names} continued and waited for it."
            return blame(CauseId.UNEVEN_BATCHES, rank, summary, evidence)

    busy = [rank for rank in absent if not rank.gone and rank.status is None]
    stopped = [rank for rank in busy if rank.frozen == FreezeReason.STOPPED]
    if stopped:
        summary = f"A signal such as SIGSTOP froze {name_ranks(stopped)}, and {waiting_names} waited for it."
        return replace(blame(CauseId.RANK_STALLED, stopped[0], summary, evidence), fix=STOPPED_FIX)
    if busy:
        location = stacks.format_location(busy[0].stack)
        summary = f"{waiting_names.capitalize()} waited for {name_ranks(busy)}, at {location}."
        return blame(CauseId.RANK_STALLED, busy[0], summary, evidence)

    minority = min(waiting, absent, key=len)
    summary = f"{waiting_names.capitalize()} called a collective after {name_ranks(absent)} had finished."
    return blame(CauseId.COLLECTIVE_MISMATCH, minority[0], summary, evidence)


def _has_left_loop_early(rank: RankState, waiting_stack: Stack) -> bool:
    if rank.status == 0:  # it has left the whole program
        return stacks.is_in_loop(waiting_stack)
    return stacks.has_left_loop(rank.stack, waiting_stack, for_good=True)


def _explain_different_collectives(groups: list[Group], evidence: list[str]) -> Verdict:
    """Decide which group is in the wrong collective. `groups` has the largest first."""
    pairs = _pair_groups(groups)
    culprit = _find_first_rank(pairs, stacks.is_under_rank_condition)
    if culprit:
        return _blame_extra_collective(culprit, evidence)

    for ahead, behind in pairs:
        # If the rank has DataLoaders, their counts have already shown that its data did not run out early.
        if stacks.has_left_loop(ahead.stack, behind.stack, for_good=bool(ahead.loaders)):
            summary = f"Rank {ahead.rank} left its loop early, and called another collective than the other ranks."
            return blame(CauseId.UNEVEN_BATCHES, ahead, summary, evidence)

    smallest = groups[-1]
    if len(smallest) < len(groups[0]):
        return _blame_extra_collective(smallest[0], evidence)
    culprit = _find_first_rank(pairs, stacks.is_extra_call)
    if culprit:
        return _blame_extra_collective(culprit, evidence)
    return verdict(CauseId.COLLECTIVE_MISMATCH, summary="The ranks are in different collectives.", evidence=evidence)


def _pair_groups(groups: list[Group]) -> list[tuple[RankState, RankState]]:
    """Pair one rank of each group with one rank of each other group. The smallest group is the first suspect."""
    pairs = []
    for group in reversed(groups):
        for other in groups:
            if other is not group:
                pairs.append((group[0], other[0]))
    return pairs


def _find_first_rank(
    pairs: list[tuple[RankState, RankState]], test: Callable[[Stack, Stack], bool]
) -> RankState | None:
    """Return the first rank whose stack passes the test against the stack of its partner."""
    for rank, other in pairs:
        if test(rank.stack, other.stack):
            return rank
    return None


def _blame_extra_collective(rank: RankState, evidence: list[str]) -> Verdict:
    location = stacks.format_location(rank.stack)
    summary = f"Rank {rank.rank} is in a collective that the others did not call, at {location}."
    return blame(CauseId.COLLECTIVE_MISMATCH, rank, summary, evidence)
