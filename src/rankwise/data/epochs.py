"""Converting between a run's steps and its epochs."""

from fractions import Fraction
from math import ceil

from rankwise.config import Config
from rankwise.data.batches import count_sequences
from rankwise.data.chat_data import ChatData
from rankwise.data.mixture import Mixture
from rankwise.data.stream import TokenStream, divide_up
from rankwise.errors import UserError
from rankwise.store.fork import BEGINNING, DataPosition, Fork

MAX_STEPS = 2**53 - 1


def steps_per_epoch(config: Config, data: TokenStream | ChatData) -> Fraction:
    """Return how many steps take as many rows as the data has."""
    batch = config.train.batch
    if isinstance(data, TokenStream):
        return Fraction(count_sequences(len(data), config.data.seq_len), batch)
    if data.weights:
        return Fraction(data.count_rows(), batch)
    return Fraction(data.count_epoch_steps(batch))


def count_epochs(config: Config, data: TokenStream | ChatData, start: DataPosition = BEGINNING) -> float:
    """Return how many times a run goes through its data. For a branch, that includes its parent's passes."""
    steps = config.steps - start.step
    if isinstance(data, TokenStream):
        return (steps * config.train.batch + sum(start.drawn)) * config.data.seq_len / len(data)
    return float(steps / steps_per_epoch(config, data) + _count_earlier_epochs(config, data, start))


def count_epochs_of_sources(config: Config, data: TokenStream | ChatData, start: DataPosition) -> list[float]:
    """Return how many times a run goes through the data of each of data.weights, or else through all its data."""
    weights = config.data.weights
    if isinstance(data, Mixture):
        sizes = [length / config.data.seq_len for length in data.lengths]
    elif isinstance(data, ChatData) and weights:
        sizes = [len(rows) for rows in data.rows]
    else:
        return [count_epochs(config, data, start)]
    assert weights is not None
    sequences = (config.steps - start.step) * config.train.batch
    epochs = []
    for source, size in enumerate(sizes):
        epochs.append((start.drawn_from(source) + sequences * weights[source] / sum(weights)) / size)
    return epochs


def with_length_in_steps(config: Config, data: TokenStream | ChatData, fork: Fork | None = None) -> Config:
    """Return the same settings with train.steps in place of train.epochs or train.tokens, rounded up.

    The length of a branch includes what its parent has done, which may have been with another batch or other data.
    """
    epochs = config.train.epochs
    if fork and config.train.tokens:
        steps = fork.step + divide_up(max(0, config.train.tokens - fork.tokens), config.tokens_per_step)
        return config.with_train(steps=steps, tokens=None)
    if epochs is None:
        return config.with_train(steps=config.steps, tokens=None)
    start = fork.position if fork else BEGINNING
    # As a decimal, 0.1 * 30 is exactly 3.
    epochs_left = Fraction(str(epochs)) - _count_earlier_epochs(config, data, start)
    steps = start.step + ceil(epochs_left * steps_per_epoch(config, data))
    if steps > MAX_STEPS:
        raise UserError(f"train.epochs={epochs:g} gives more steps than a run can count. Lower it.")
    return config.with_train(steps=max(1, steps), epochs=None)


def _count_earlier_epochs(config: Config, data: TokenStream | ChatData, start: DataPosition) -> Fraction:
    if isinstance(data, TokenStream):
        return Fraction(sum(start.drawn), count_sequences(len(data), config.data.seq_len))
    return Fraction(sum(start.drawn), data.count_rows())
