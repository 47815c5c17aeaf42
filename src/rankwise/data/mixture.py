"""Training on several corpora, each with its own share of the sequences.

A run's sequences are assigned to the corpora as evenly as the weights allow, by arithmetic alone. Each corpus then goes
through its own shuffled epochs. Stored runs resume in this order, so it is part of the run format.
"""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate
from math import lcm
from typing import Any

from rankwise.data.stream import SequenceDraw, TokenFile, TokenStream
from rankwise.store.fork import DataPosition


class Mixture(TokenStream):
    """As a stream, it is the corpora one after another. Only the drawing of training sequences uses the weights."""

    def __init__(self, corpora: Sequence[Sequence[TokenFile]], weights: Sequence[float]) -> None:
        super().__init__([file for corpus in corpora for file in corpus])
        self.lengths = [sum(file.tokens for file in corpus) for corpus in corpora]
        self.weights = to_integers(weights)
        self._first_tokens = [0, *accumulate(self.lengths)]
        self._arguments = (corpora, weights)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mixture, self._arguments

    def draw_at(self, position: int, start: DataPosition) -> SequenceDraw:
        corpus, number = assign_corpus(position, self.weights)
        return SequenceDraw(self._first_tokens[corpus], self.lengths[corpus], start.drawn_from(corpus) + number)


def assign_corpus(position: int, weights: Sequence[int]) -> tuple[int, int]:
    """Return the corpus that supplies a run's sequence number `position`, and how many it has supplied before.

    The first corpus takes its share of the positions, evenly spaced. The second takes its share of the rest, and so on.
    """
    remaining_weight = sum(weights)
    for corpus, weight in enumerate(weights[:-1]):
        taken_before = position * weight // remaining_weight
        taken_after = (position + 1) * weight // remaining_weight
        if taken_after > taken_before:
            return corpus, taken_before
        position -= taken_before
        remaining_weight -= weight
    return len(weights) - 1, position


def count_supplied(positions: int, weights: Sequence[int]) -> list[int]:
    """Count how many of a run's first sequences `assign_corpus` takes from each corpus."""
    counts = []
    for corpus, weight in enumerate(weights):
        counts.append(positions * weight // sum(weights[corpus:]))
        positions -= counts[-1]
    return counts


def to_integers(weights: Sequence[float]) -> list[int]:
    """Scale the weights to integers in exactly the ratio of their decimals: 0.7 and 0.3 become 7 and 3."""
    fractions = [Fraction(str(weight)) for weight in weights]
    scale = lcm(*(fraction.denominator for fraction in fractions))
    return [int(fraction * scale) for fraction in fractions]
