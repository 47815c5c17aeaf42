"""Comparing the collectives that waiting ranks have called, as their flight recorders show them.

Where they wait proves nothing. When a link fails, one rank may have finished a collective that another is stuck in.
"""

from rankwise.watch.ranks import RankState

# These take lists or split sizes. The forms that take one tensor, such as FSDP's _all_gather_base, need equal shapes.
UNEQUAL_BY_DESIGN = {"gather", "scatter", "all_gather", "reduce_scatter", "all_to_all"}


def signature(operation: str, shapes: str) -> tuple[str, str]:
    """Return what all ranks must give alike in one collective."""
    if operation in UNEQUAL_BY_DESIGN:
        return operation, ""
    return operation, shapes


def agree(waiting: list[RankState], absent: list[RankState]) -> bool:
    """Return whether the ranks are known to have called the same collectives, so that the fault is not the program's.

    That needs one collective which the whole group has called and yet waits in, and none that was called differently.
    """
    pending = [rank.pending for rank in waiting if rank.pending]
    if len(pending) < len(waiting):
        return False
    # Sends and receives differ between ranks by design, and have no common number.
    awaited = {(each["channel"], each["number"]) for each in pending if not each["point_to_point"]}
    if any(len(_signatures(waiting, channel, number)) > 1 for channel, number in awaited):
        return False
    if absent:  # a rank that is ahead in the program's last collective has ended
        most = max(rank.enqueued for rank in waiting)
        return all(rank.status == 0 and rank.enqueued >= most for rank in absent)
    directions = {each["operation"].partition(" ")[0] for each in pending if each["point_to_point"]}  # "send 0->1"
    if {"send", "recv"} <= directions:
        return True
    return any(_all_have_called(waiting, channel, number) for channel, number in awaited)


def _signatures(ranks: list[RankState], channel: str, number: int) -> set[tuple[str, str]]:
    calls = [call for rank in ranks for call in rank.calls.get(channel, ())]
    return {signature(operation, shapes) for its_number, operation, shapes in calls if its_number == number}


def _all_have_called(ranks: list[RankState], channel: str, number: int) -> bool:
    """Take the ranks that have used a group for its members, since gloo's recorder does not list them."""
    newest = [rank.calls[channel][-1][0] for rank in ranks if channel in rank.calls]
    return len(newest) > 1 and min(newest) >= number
