"""Which chats stand in which row. A row is what `train.batch` counts: it has room for `data.seq_len` tokens.

A row has places for chats of certain lengths. In each epoch, the chats of one length are dealt out anew among the
places of that length. So every epoch has the same number of rows, but a chat gets other neighbours. Stored runs resume
in this order, so it is part of the run format.
"""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankwise.data.chat_folder import Chats
from rankwise.data.order import sequence_at
from rankwise.data.packing import Pattern, pack


@dataclass(frozen=True)
class ChatSelection:
    """The chats that fit into a row, or an evenly spread `fraction` of them."""

    chats: Chats
    seq_len: int
    fraction: float = 1.0

    def numbers(self) -> NDArray[np.int64]:
        """Return the numbers of the selected chats."""
        fitting = np.flatnonzero(input_lengths(self.chats) <= self.seq_len)
        if self.fraction >= 1 or len(fitting) == 0:
            return fitting
        wanted = ceil(self.fraction * len(fitting))
        return fitting[np.arange(wanted) * len(fitting) // wanted]

    def count_trained_tokens(self) -> int:
        return int(self.chats.trained_counts[self.numbers()].sum())

    def sort_by_length(self) -> NDArray[np.int64]:
        """Return the numbers of the selected chats, from the shortest chat to the longest."""
        numbers = self.numbers()
        return numbers[np.argsort(self.chats.lengths[numbers], kind="stable")]


def input_lengths(chats: Chats) -> NDArray[np.uint32]:
    """Return the room that each chat takes in a row. Its last token takes none, because it is only a target."""
    return chats.lengths - 1


class _Places(NamedTuple):
    """The places for chats of one length in the rows of one pattern."""

    length: int
    in_each_row: int
    first: int  # how many places of this length the earlier patterns have


class ChatRows:
    """The rows of one epoch. With `is_packed` false, each chat has a row of its own."""

    def __init__(self, selection: ChatSelection, *, is_packed: bool) -> None:
        self.selection = selection
        lengths, counts = np.unique(input_lengths(selection.chats)[selection.numbers()], return_counts=True)
        self._counts: dict[int, int] = dict(zip(lengths.tolist(), counts.tolist(), strict=True))
        self._shorter_chats = dict(zip(self._counts, accumulate(self._counts.values(), initial=0), strict=False))
        self.chats = sum(self._counts.values())
        self.tokens = sum(length * count for length, count in self._counts.items())
        if is_packed:
            patterns = pack(self._counts, selection.seq_len)
        else:
            patterns = [Pattern(Counter([length]), count) for length, count in self._counts.items()]
        self._first_rows = list(accumulate((pattern.rows for pattern in patterns), initial=0))
        self._places = _number_places(patterns)

    def __len__(self) -> int:
        return self._first_rows[-1]

    def __getstate__(self) -> dict[str, Any]:
        """Send the packing to a rank, but not the array that has an entry for each chat."""
        return {name: value for name, value in vars(self).items() if name != "_by_length"}

    def chats_in(self, row: int, epoch: int, seed: int) -> list[int]:
        """Return the numbers of the chats in a row."""
        pattern = bisect_right(self._first_rows, row) - 1
        earlier_rows = row - self._first_rows[pattern]
        numbers = []
        for places in self._places[pattern]:
            count = self._counts[places.length]
            first = places.first + earlier_rows * places.in_each_row
            for place in range(first, first + places.in_each_row):
                index = self._shorter_chats[places.length] + sequence_at(epoch * count + place, count, seed)
                numbers.append(int(self._by_length[index]))
        return numbers

    @cached_property
    def _by_length(self) -> NDArray[np.int64]:
        return self.selection.sort_by_length()


def _number_places(patterns: list[Pattern]) -> list[list[_Places]]:
    """Number the places of each length from 0, through all patterns."""
    used: Counter[int] = Counter()
    numbered = []
    for pattern in patterns:
        numbered.append([_Places(length, copies, used[length]) for length, copies in pattern.lengths.items()])
        for length, copies in pattern.lengths.items():
            used[length] += copies * pattern.rows
    return numbered
