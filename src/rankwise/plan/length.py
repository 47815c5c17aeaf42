"""Working out the steps of a planned run, whose data may not be at hand."""

from math import ceil
from typing import NamedTuple

from rankwise.config import Config
from rankwise.data.corpus import Corpus, arrange_chats
from rankwise.data.epochs import count_epochs, count_epochs_of_sources, with_length_in_steps
from rankwise.errors import UserError
from rankwise.model.measured import ModelFacts, separates_chats
from rankwise.store.fork import BEGINNING


class RunLength(NamedTuple):
    config: Config  # with train.steps
    epochs: float | None  # None if the amount of data is not known
    source_epochs: list[float]  # one for each of data.weights, or else just `epochs`


def resolve_length(config: Config, facts: ModelFacts, data: Corpus | int | None) -> RunLength:
    """Work out a run's steps and epochs. `data` may be just a number of tokens."""
    if isinstance(data, Corpus):
        train = arrange_chats(data, may_pack=separates_chats(facts)).train
        config = with_length_in_steps(config, train)
        return RunLength(config, count_epochs(config, train), count_epochs_of_sources(config, train, BEGINNING))
    epochs = config.train.epochs
    if data is None:
        if epochs:
            raise UserError(
                f"train.epochs={epochs:g} needs the size of the data. Set data.path, or give --data-size as in 10M."
            )
        return RunLength(config, None, [])
    if epochs:
        config = config.with_train(steps=ceil(epochs * data / config.tokens_per_step), epochs=None)
    passes = config.steps * config.tokens_per_step / data
    return RunLength(config, passes, [passes])
