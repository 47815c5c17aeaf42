"""Working out the steps of a planned run, whose data may not be at hand."""

from math import ceil

from rankwise.config import Config
from rankwise.data.corpus import Corpus, arrange_chats
from rankwise.data.epochs import count_epochs, with_length_in_steps
from rankwise.errors import UserError
from rankwise.model.measured import ModelFacts, separates_chats


def resolve_length(config: Config, facts: ModelFacts, data: Corpus | int | None) -> tuple[Config, float | None]:
    """Return the settings with train.steps, and the run's epochs if known. `data` may be just a number of tokens."""
    if isinstance(data, Corpus):
        train = arrange_chats(data, may_pack=separates_chats(facts)).train
        config = with_length_in_steps(config, train)
        return config, count_epochs(config, train)
    epochs = config.train.epochs
    if data is None:
        if epochs:
            raise UserError(
                f"train.epochs={epochs:g} needs the size of the data. Set data.path, or give --data-size as in 10M."
            )
        return config, None
    if epochs:
        config = config.with_train(steps=ceil(epochs * data / config.tokens_per_step), epochs=None)
    return config, config.steps * config.tokens_per_step / data
