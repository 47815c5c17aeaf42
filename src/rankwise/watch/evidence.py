"""Writing the verdicts about ranks: naming them, and describing what each one is doing."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from rankwise.core.console import format_duration
from rankwise.core.units import format_ranges
from rankwise.doctor.causes import verdict
from rankwise.verdict import CauseId, Verdict
from rankwise.watch import stacks
from rankwise.watch.ranks import RankState, seconds_without_progress

MAX_GROUPS_SHOWN = 6
MAX_HOSTS_SHOWN = 3


def blame(
    cause: CauseId, rank: RankState, summary: str, evidence: list[str], suspects: Iterable[CauseId] = ()
) -> Verdict:
    """Build a verdict that names this rank and its host."""
    return verdict(cause, rank=rank.rank, host=rank.host, summary=summary, evidence=evidence, suspects=suspects)


def describe_ranks(ranks: list[RankState], waiting: Sequence[RankState] = ()) -> list[str]:
    """Return a line for each group of ranks that are doing the same thing, the smallest group first."""
    groups = group_ranks(ranks, lambda rank: _describe_activity(rank, waiting))
    groups.sort(key=len)
    lines = []
    for group in groups[:MAX_GROUPS_SHOWN]:
        lines.append(f"{name_ranks(group)} on {_name_hosts(group)}: {_describe_activity(group[0], waiting)}")
    seconds = seconds_without_progress(ranks)
    if seconds >= 1:
        lines.append(f"no collective has begun or ended for {format_duration(seconds)}")
    return lines


def group_ranks(ranks: list[RankState], key: Callable[[RankState], Hashable]) -> list[list[RankState]]:
    """Split the ranks into groups with the same key."""
    groups = defaultdict(list)
    for rank in ranks:
        groups[key(rank)].append(rank)
    return list(groups.values())


def name_ranks(ranks: Iterable[RankState]) -> str:
    """Return a phrase such as "rank 1" or "ranks 0-2, 5"."""
    numbers = {rank.rank for rank in ranks}
    noun = "ranks" if len(numbers) > 1 else "rank"
    return f"{noun} {format_ranges(numbers, ', ')}"


def _name_hosts(ranks: list[RankState]) -> str:
    hosts = sorted({rank.host for rank in ranks})
    if len(hosts) > MAX_HOSTS_SHOWN:
        return f"{len(hosts)} hosts"
    return ", ".join(hosts)


def _describe_activity(rank: RankState, waiting: Sequence[RankState]) -> str:
    if rank.gone and rank.status == 0:
        return f"exited normally after {rank.enqueued} collectives"
    location = stacks.describe(rank.stack)
    if rank.gone and rank.error:
        return f"failed at {location}"
    if rank.gone:
        return f"{rank.crash or 'ended'} at {location}"
    if rank not in waiting:
        return f"{rank.frozen or 'busy'} after {rank.enqueued} collectives, at {location}"
    call = rank.pending
    if call:
        return f"waiting in {call['operation']}({call['shapes']}), collective {call['number']}, at {location}"
    return f"waiting at {location}"
