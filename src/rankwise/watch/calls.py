"""Comparing the collectives that waiting ranks have called, as their flight recorders list them.

It proves nothing that ranks wait in different collectives. When a network link fails, one rank may have finished a
collective in which another rank is stuck.
"""

from rankwise.watch.ranks import RankState

# These take lists or split sizes, so their shapes may differ between ranks. The forms that take one tensor, such as
# FSDP's _all_gather_base, need equal shapes.
UNEQUAL_SHAPES_ALLOWED = {"gather", "scatter", "all_gather", "reduce_scatter", "all_to_all"}


def signature(operation: str, shapes: str) -> tuple[str, str]:
    """Return the part of a call that must be the same on all ranks."""
    if operation in UNEQUAL_SHAPES_ALLOWED:
        return operation, ""
    return operation, shapes


def are_consistent(waiting: list[RankState], absent: list[RankState]) -> bool:
    """Tell whether the ranks are known to have called the same collectives. Then the program is not at fault.

    That needs a collective that the whole group has called but that does not finish, and none that the ranks called
    in different ways.
    """
    pending = [rank.pending for rank in waiting if rank.pending]
    if len(pending) < len(waiting):
        return False

    # Sends and receives differ between ranks by design, and have no common number.
    awaited = {(call["channel"], call["number"]) for call in pending if not call["point_to_point"]}
    if any(_was_called_differently(waiting, channel, number) for channel, number in awaited):
        return False

    if absent:  # a rank that has finished the program's last collective may have exited
        most_enqueued = max(rank.enqueued for rank in waiting)
        return all(rank.status == 0 and rank.enqueued >= most_enqueued for rank in absent)

    # The operation of a send looks like "send 0->1".
    directions = {call["operation"].partition(" ")[0] for call in pending if call["point_to_point"]}
    if "send" in directions and "recv" in directions:
        return True
    return any(_was_called_by_whole_group(waiting, channel, number) for channel, number in awaited)


def _was_called_differently(ranks: list[RankState], channel: str, number: int) -> bool:
    signatures = set()
    for rank in ranks:
        for call_number, operation, shapes in rank.calls.get(channel, ()):
            if call_number == number:
                signatures.add(signature(operation, shapes))
    return len(signatures) > 1


def _was_called_by_whole_group(ranks: list[RankState], channel: str, number: int) -> bool:
    """Tell whether all members of the group have reached this collective.

    gloo's recorder does not list the members, so we take the ranks that have used the group.
    """
    newest_numbers = []
    for rank in ranks:
        if channel in rank.calls:
            newest_number, _, _ = rank.calls[channel][-1]
            newest_numbers.append(newest_number)
    return len(newest_numbers) > 1 and min(newest_numbers) >= number
