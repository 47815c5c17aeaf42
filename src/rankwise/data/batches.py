"""Reading one rank's share of each global batch.

Sequence i consists of the tokens i * seq_len to (i + 1) * seq_len inclusive: the inputs, and the targets one position
later. All ranks get arrays of the same shape, [micro-steps, micro-batch, seq_len + 1], which are filled up with PADDING
if the batch does not divide evenly. So all ranks join the same collectives, and a compiled model sees a single shape.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rankwise.data.order import sequence_at
from rankwise.data.stream import TokenStream, divide_up
from rankwise.errors import JobFailed
from rankwise.store.fork import BEGINNING, DataPosition

PADDING = -1


def count_sequences(tokens: int, seq_len: int) -> int:
    """Count the complete sequences in so many tokens. Each needs one more token as its last target."""
    return max(0, tokens - 1) // seq_len


def plan_micro_steps(batch: int, ranks: int, micro_batch: int) -> tuple[int, int]:
    """Return the number of micro-steps in a step, and their size: at most `micro_batch`, with the least padding."""
    per_rank = divide_up(batch, ranks)
    micro_steps = divide_up(per_rank, micro_batch)
    return micro_steps, divide_up(per_rank, micro_steps)


@dataclass(frozen=True)
class Batches:
    seq_len: int
    batch: int
    micro_batch: int
    vocab: int
    rank: int
    ranks: int
    start: DataPosition = BEGINNING

    def train(self, stream: TokenStream, seed: int, step: int) -> NDArray[np.int64]:
        """Read this rank's micro-batches of a training step. Steps count from 1."""
        steps = step - self.start.step
        positions = range((steps - 1) * self.batch, steps * self.batch)
        starts = []
        for position in self.own_share(positions):
            draw = stream.draw_at(position, self.start)
            sequence = sequence_at(draw.number, count_sequences(draw.tokens, self.seq_len), seed)
            starts.append(draw.first_token + sequence * self.seq_len)
        micro_steps, size = plan_micro_steps(self.batch, self.ranks, self.micro_batch)
        return self._read(stream, starts, micro_steps * size).reshape(micro_steps, size, -1)

    def validation(self, stream: TokenStream, max_tokens: int) -> Iterator[NDArray[np.int64]]:
        """Yield micro-batches that cover all of a short stream, or `max_tokens` spread evenly over a long one."""
        sequences = divide_up(len(stream) - 1, self.seq_len)  # the last one may be short
        sampled = min(sequences, divide_up(max_tokens, self.seq_len))
        _, size = plan_micro_steps(self.batch, self.ranks, self.micro_batch)
        global_size = size * self.ranks
        for first in range(0, sampled, global_size):
            indices = range(first, min(sampled, first + global_size))
            starts = [index * sequences // sampled * self.seq_len for index in self.own_share(indices)]
            yield self._read(stream, starts, size)

    def own_share(self, numbers: range) -> range:
        """Return the numbers that this rank takes."""
        return numbers[self.rank :: self.ranks]

    def read_sequence(self, stream: TokenStream, start: int) -> NDArray[np.int64]:
        """Read the inputs of one sequence, and its last target."""
        ids = stream.read(start, self.seq_len + 1)
        self._check_ids(stream, start, ids)
        return ids

    def _read(self, stream: TokenStream, starts: Sequence[int], rows: int) -> NDArray[np.int64]:
        """Read the sequence at each start, and add rows of padding until there are `rows`."""
        batch = np.full((rows, self.seq_len + 1), PADDING, np.int64)
        for row, start in enumerate(starts):
            ids = self.read_sequence(stream, start)
            batch[row, : len(ids)] = ids
        return batch

    def _check_ids(self, stream: TokenStream, start: int, ids: NDArray[np.int64]) -> None:
        """Fail on an id outside the vocabulary, which on a GPU would give an assertion that explains nothing.

        The check at start-up can miss one, because it only samples a very long corpus.
        """
        bad = np.flatnonzero((ids < 0) | (ids >= self.vocab))
        if bad.size:
            file, position = stream.locate(start + int(bad[0]))
            raise JobFailed(
                f"{file.path} has the id {ids[bad[0]]} at token {position:,}, outside the vocabulary of "
                f"{self.vocab}. Fix the file, or start a new run with a larger model.vocab."
            )
