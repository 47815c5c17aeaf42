"""Reading one rank's share of each global batch, for data that has chats."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankwise.data.batches import PADDING, Batches, plan_micro_steps
from rankwise.data.chat_data import ChatData, ChatRow, Row, TextRow, take_sample
from rankwise.data.chat_folder import Chats
from rankwise.data.chat_rows import ChatRows
from rankwise.data.stream import divide_up
from rankwise.errors import JobFailed

Ids = NDArray[np.int64]


class PackedRows(NamedTuple):
    """One micro-batch. Each array is [rows, seq_len], and the rows without any data come last."""

    inputs: Ids
    targets: Ids  # PADDING where no token is trained
    positions: Ids  # 0 where a chat starts. The padding of a row counts on from its last chat, which cannot see it

    def without_empty_rows(self) -> "PackedRows":
        """Cut off the rows that have no data, but keep at least one row."""
        rows = max(1, int((self.targets != PADDING).any(axis=1).sum()))
        return PackedRows(self.inputs[:rows], self.targets[:rows], self.positions[:rows])


@dataclass(frozen=True)
class ChatBatches:
    """Does for `ChatData` what `Batches` does for plain text."""

    batches: Batches

    def train(self, data: ChatData, seed: int, step: int) -> list[PackedRows]:
        """Read this rank's micro-batches of a training step. All ranks get equally many. Steps count from 1."""
        start = self.batches.start
        positions = data.positions_of(step - start.step, self.batches.batch)
        own_rows = [data.row_at(position, seed, start) for position in self.batches.own_share(positions)]
        return list(self._read_micro_batches(own_rows, rows_of_all_ranks=len(positions)))

    def validation(self, data: ChatData, max_tokens: int) -> Iterator[PackedRows]:
        """Yield micro-batches that cover all trained tokens, or about `max_tokens` of them."""
        (source,) = data.sources
        sample = take_sample(source, data.seq_len, max_tokens)
        chat_rows = ChatRows(sample.chats, is_packed=data.is_packed)
        rows: list[Row] = [ChatRow(source.chats, chat_rows.chats_in(row, 0, 0)) for row in range(len(chat_rows))]
        rows += [TextRow(source.text, start) for start in sample.text_starts]
        own_rows = [rows[index] for index in self.batches.own_share(range(len(rows)))]
        return self._read_micro_batches(own_rows, rows_of_all_ranks=len(rows))

    def read(self, rows: Sequence[Row], size: int) -> PackedRows:
        """Read the rows, and add rows of padding until there are `size`."""
        shape = (size, self.batches.seq_len)
        packed = PackedRows(
            inputs=np.zeros(shape, np.int64),
            targets=np.full(shape, PADDING, np.int64),
            positions=np.tile(np.arange(shape[1]), (size, 1)),
        )
        for index, row in enumerate(rows):
            start = 0
            for ids, is_trained in self._read_pieces(row):
                end = start + len(ids) - 1
                packed.inputs[index, start:end] = ids[:-1]
                packed.targets[index, start:end] = np.where(is_trained[1:], ids[1:], PADDING)
                packed.positions[index, start:] = np.arange(shape[1] - start)
                start = end
        return packed

    def _read_micro_batches(self, own_rows: Sequence[Row], rows_of_all_ranks: int) -> Iterator[PackedRows]:
        batches = self.batches
        _, size = plan_micro_steps(batches.batch, batches.ranks, batches.micro_batch)
        for number in range(divide_up(rows_of_all_ranks, batches.ranks * size)):
            yield self.read(own_rows[number * size : (number + 1) * size], size)

    def _read_pieces(self, row: Row) -> list[tuple[Ids, NDArray[np.bool_]]]:
        """Read each chat of a row, or its plain text, as ids and whether each of them is trained."""
        if isinstance(row, ChatRow):
            return [self._read_chat(row.chats, number) for number in row.numbers]
        ids = self.batches.read_sequence(row.stream, row.start)
        return [(ids, np.ones(len(ids), np.bool_))]

    def _read_chat(self, chats: Chats, number: int) -> tuple[Ids, NDArray[np.bool_]]:
        ids, is_trained = chats.read(number)
        if ids.max() >= self.batches.vocab:  # the manifests name no such id, or the run would have been refused
            folders = " or ".join(sorted({str(file.path.parent) for file in chats.files}))
            raise JobFailed(
                f"A chat in {folders} has the id {ids.max()}, outside the vocabulary of {self.batches.vocab}. "
                "A shard is damaged: `rankwise inspect` finds it. Copy the folder again, or tokenize again."
            )
        return ids, is_trained
