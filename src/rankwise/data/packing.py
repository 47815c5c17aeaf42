"""Choosing which lengths of chats share a row, so that little of each row is padding.

This works on the number of chats of each length, and not on the chats. So its time and memory do not grow with the
data. Stored runs resume with these rows, so the method is part of the run format.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

FULL_ENOUGH = 0.995  # for a row that is this full, no better choice is searched for
SEARCHED_LENGTHS = 48
SEARCHED_COPIES = 16  # of each length


class Pattern(NamedTuple):
    """Rows that hold chats of the same lengths."""

    lengths: Counter[int]  # how many chats of each length one row holds
    rows: int


class _Unpacked:
    """The chats that have no row yet."""

    def __init__(self, counts: Mapping[int, int]) -> None:
        self.counts = dict(counts)
        self.lengths = sorted(counts)

    def remove(self, pattern: Pattern) -> None:
        for length, copies in pattern.lengths.items():
            self.counts[length] -= copies * pattern.rows
            if self.counts[length] == 0:
                del self.lengths[bisect_right(self.lengths, length) - 1]


def pack(counts: Mapping[int, int], capacity: int) -> list[Pattern]:
    """Share out `counts[length]` chats of each length among rows of `capacity` tokens. No chat may be longer."""
    greedy = list(_make_patterns(counts, capacity, search=False))
    tokens = sum(length * count for length, count in counts.items())
    if tokens >= FULL_ENOUGH * capacity * count_rows(greedy):
        return greedy
    searched = list(_make_patterns(counts, capacity, search=True))
    return min(greedy, searched, key=count_rows)


def count_rows(patterns: list[Pattern]) -> int:
    return sum(pattern.rows for pattern in patterns)


def _make_patterns(counts: Mapping[int, int], capacity: int, *, search: bool) -> Iterator[Pattern]:
    """Fill one row, repeat it while there are chats of its lengths, and go on with the remaining chats."""
    unpacked = _Unpacked(counts)
    while unpacked.lengths:
        row = _fill_greedily(unpacked, capacity)
        if search and _count_tokens(row) < FULL_ENOUGH * capacity:
            row = max(row, _fill_by_search(unpacked, capacity), key=_count_tokens)
        rows = min(unpacked.counts[length] // copies for length, copies in row.items())
        pattern = Pattern(row, rows)
        unpacked.remove(pattern)
        yield pattern


def _fill_greedily(unpacked: _Unpacked, capacity: int) -> Counter[int]:
    """Take the longest chat that fits, again and again. This is known as first-fit decreasing."""
    row: Counter[int] = Counter()
    space = capacity
    fitting = len(unpacked.lengths)
    while fitting:
        length = unpacked.lengths[fitting - 1]
        row[length] = min(unpacked.counts[length], space // length)
        space -= row[length] * length
        fitting = bisect_right(unpacked.lengths, space, hi=fitting - 1)
    return row


def _fill_by_search(unpacked: _Unpacked, capacity: int) -> Counter[int]:
    """Take the longest chat, and then the chats that fill the rest of the row best. This is the subset sum problem."""
    longest = unpacked.lengths[-1]
    space = capacity - longest
    candidates = _choose_candidates(unpacked, space)
    # Bit t of totals[n] says whether some of the first n candidates have exactly t tokens together.
    totals = [1]
    possible_bits = 2 ** (space + 1) - 1
    for length in candidates:
        totals.append((totals[-1] | totals[-1] << length) & possible_bits)

    row = Counter([longest])
    missing = totals[-1].bit_length() - 1
    for index in reversed(range(len(candidates))):
        is_needed = not totals[index] >> missing & 1
        if is_needed:
            row[candidates[index]] += 1
            missing -= candidates[index]
    return row


def _choose_candidates(unpacked: _Unpacked, space: int) -> list[int]:
    """List lengths of chats that could join the longest one. They are spread evenly, and the longest come first."""
    fitting = bisect_right(unpacked.lengths, space)
    stride = fitting // SEARCHED_LENGTHS + 1
    candidates = []
    for index in range(fitting - 1, -1, -stride):
        length = unpacked.lengths[index]
        available = unpacked.counts[length]
        if length == unpacked.lengths[-1]:
            available -= 1
        candidates += [length] * min(available, space // length, SEARCHED_COPIES)
    return candidates


def _count_tokens(row: Counter[int]) -> int:
    return sum(length * copies for length, copies in row.items())
