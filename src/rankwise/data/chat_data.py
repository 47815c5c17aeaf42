"""Data that has chats, perhaps with plain text beside them, and the rows that each training step takes from it.

Without weights, an epoch is all rows in a shuffled order, and it is shared out evenly among a whole number of steps. So
a run of whole epochs reads every chat equally often, and a longer run begins with the same batches. With weights, every
batch is full, and each path goes through its own epochs. Stored runs resume in this order, so it is part of the run
format.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import NamedTuple

from rankwise.data.batches import count_sequences
from rankwise.data.chat_folder import Chats
from rankwise.data.chat_rows import ChatRows, ChatSelection
from rankwise.data.mixture import assign_corpus, to_integers
from rankwise.data.order import sequence_at
from rankwise.data.stream import TokenStream, divide_up
from rankwise.store.fork import BEGINNING, DataPosition


class ChatRow(NamedTuple):
    chats: Chats
    numbers: list[int]


class TextRow(NamedTuple):
    stream: TokenStream
    start: int


Row = ChatRow | TextRow


class ChatSource(NamedTuple):
    """The data of one weight, or all data if there are no weights. One of its two parts may be empty."""

    chats: Chats
    text: TokenStream


class SourceRows:
    """The rows of one source: first those of its chats, and then the sequences of its text."""

    def __init__(self, source: ChatSource, seq_len: int, *, is_packed: bool) -> None:
        self.chat_rows = ChatRows(ChatSelection(source.chats, seq_len), is_packed=is_packed)
        self._source = source
        self._seq_len = seq_len

    def __len__(self) -> int:
        return len(self.chat_rows) + count_sequences(len(self._source.text), self._seq_len)

    def row_at(self, position: int, seed: int) -> Row:
        """Return the row that a run reads at `position`. Positions count from 0 through all epochs."""
        row = sequence_at(position, len(self), seed)
        if row >= len(self.chat_rows):
            return TextRow(self._source.text, (row - len(self.chat_rows)) * self._seq_len)
        epoch = position // len(self)
        return ChatRow(self._source.chats, self.chat_rows.chats_in(row, epoch, seed))


@dataclass(frozen=True)
class ChatData:
    """Takes the place of a `TokenStream`. The chats are packed when the rows are first needed."""

    sources: Sequence[ChatSource]
    weights: Sequence[float] | None
    seq_len: int
    is_packed: bool = True  # false for a model that needs a row for each chat

    def __len__(self) -> int:
        """Count all tokens."""
        return sum(source.chats.tokens + len(source.text) for source in self.sources)

    @cached_property
    def rows(self) -> list[SourceRows]:
        return [SourceRows(source, self.seq_len, is_packed=self.is_packed) for source in self.sources]

    def count_rows(self) -> int:
        """Count the rows of one epoch."""
        return sum(len(rows) for rows in self.rows)

    def count_epoch_steps(self, batch: int) -> int:
        """Count the steps of one epoch, if there are no weights."""
        return divide_up(self.count_rows(), batch)

    def positions_of(self, step: int, batch: int) -> range:
        """Return the positions of the rows in a step's batch. Steps count from 1."""
        if self.weights:
            return range((step - 1) * batch, step * batch)
        rows = self.count_rows()
        steps = self.count_epoch_steps(batch)
        return range((step - 1) * rows // steps, step * rows // steps)

    def row_at(self, position: int, seed: int, start: DataPosition = BEGINNING) -> Row:
        """Return the row that a run reads at `position`, which counts from `start`."""
        source = 0
        if self.weights:
            source, position = assign_corpus(position, to_integers(self.weights))
        return self.rows[source].row_at(start.drawn_from(source) + position, seed)


@dataclass(frozen=True)
class Sample:
    """The chats and the windows of plain text on which a loss is measured."""

    chats: ChatSelection
    text: TokenStream
    text_starts: list[int]

    def count_targets(self) -> int:
        seq_len = self.chats.seq_len
        text_targets = sum(min(seq_len, len(self.text) - 1 - start) for start in self.text_starts)
        return self.chats.count_trained_tokens() + text_targets


def take_sample(source: ChatSource, seq_len: int, max_targets: int | None) -> Sample:
    """Choose about `max_targets` trained tokens, evenly spread. The chats and the text each keep their share."""
    text_targets = max(0, len(source.text) - 1)
    targets = ChatSelection(source.chats, seq_len).count_trained_tokens() + text_targets
    fraction = 1.0
    if max_targets and max_targets < targets:
        fraction = max_targets / targets
    windows = divide_up(text_targets, seq_len)
    sampled = ceil(fraction * windows)
    starts = [index * windows // sampled * seq_len for index in range(sampled)]
    return Sample(ChatSelection(source.chats, seq_len, fraction), source.text, starts)
