"""Converting between a run's steps and its epochs."""

from fractions import Fraction
from math import ceil

from rankwise.config import Config
from rankwise.data.batches import count_sequences
from rankwise.data.chat_data import ChatData
from rankwise.data.stream import TokenStream
from rankwise.errors import UserError

MAX_STEPS = 2**53 - 1


def steps_per_epoch(config: Config, data: TokenStream | ChatData) -> Fraction:
    """Return how many steps take as many rows as the data has."""
    batch = config.train.batch
    if isinstance(data, TokenStream):
        return Fraction(count_sequences(len(data), config.data.seq_len), batch)
    if data.weights:
        return Fraction(data.count_rows(), batch)
    return Fraction(data.count_epoch_steps(batch))


def count_epochs(config: Config, data: TokenStream | ChatData) -> float:
    """Return how many times a run goes through its data."""
    if isinstance(data, TokenStream):
        return config.steps * config.tokens_per_step / len(data)
    return float(config.steps / steps_per_epoch(config, data))


def with_length_in_steps(config: Config, data: TokenStream | ChatData) -> Config:
    """Return the same settings with train.steps in place of train.epochs or train.tokens, rounded up."""
    epochs = config.train.epochs
    if epochs is None:
        return config.with_train(steps=config.steps, tokens=None)
    steps = ceil(Fraction(str(epochs)) * steps_per_epoch(config, data))  # as a decimal, 0.1 * 30 is exactly 3
    if steps > MAX_STEPS:
        raise UserError(f"train.epochs={epochs:g} gives more steps than a run can count. Lower it.")
    return config.with_train(steps=max(1, steps), epochs=None)
