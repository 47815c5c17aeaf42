"""Checking and describing the chats of a run, before it starts."""

from dataclasses import replace

from rankwise.config import Config
from rankwise.core.console import format_count, log, plural
from rankwise.data.chat_data import ChatData, take_sample
from rankwise.data.corpus import Corpus
from rankwise.data.long_chats import check_lengths
from rankwise.data.mixture import to_integers
from rankwise.model.measured import ModelFacts, separates_chats


def arrange_chats(corpus: Corpus, facts: ModelFacts) -> Corpus:
    """Return the corpus with its chats in rows that the model can take. Report the chats that are too long."""
    if isinstance(corpus.train, ChatData):
        for source in corpus.train.sources:
            check_lengths(source.chats, corpus.train.seq_len, kind="training chats")
    if isinstance(corpus.val, ChatData):
        (source,) = corpus.val.sources
        check_lengths(source.chats, corpus.val.seq_len, kind="validation chats", may_refuse=False)
        if take_sample(source, corpus.val.seq_len, None).count_targets() == 0:
            corpus = replace(corpus, val=None)
    if separates_chats(facts):
        return corpus
    return corpus.with_one_chat_per_row()


def announce_chats(config: Config, data: ChatData, arch: str) -> None:
    """Tell the user how the chats are packed, and how often the run reads them."""
    chat_rows = [rows.chat_rows for rows in data.rows]
    chats = sum(each.chats for each in chat_rows)
    rows = sum(len(each) for each in chat_rows)
    trained = sum(each.selection.count_trained_tokens() for each in chat_rows)
    fullness = sum(each.tokens for each in chat_rows) / (rows * data.seq_len)
    log.info(
        f"The data has {plural(chats, 'chat')} with {format_count(trained)} trained tokens, "
        f"in {plural(rows, 'row')} of {data.seq_len:,} tokens. The rows are {fullness:.1%} full."
    )
    if not data.is_packed:
        log.info(
            f"{arch} cannot keep the chats of a row apart, so each row has one chat. "
            "A step then takes train.batch chats, and a lower data.seq_len wastes less time on padding."
        )
    if data.weights:
        epochs = _count_epochs_of_paths(data, config.steps * config.train.batch)
        log.info(f"By data.weights, the epochs of each path are {', '.join(map(format_count, epochs))}.")
    elif data.count_rows() < config.train.batch:
        log.info(
            f"That is less than train.batch={config.train.batch}, so each step takes all the data. "
            "To take more steps in an epoch, lower train.batch or data.seq_len."
        )


def _count_epochs_of_paths(data: ChatData, run_rows: int) -> list[float]:
    assert data.weights is not None
    weights = to_integers(data.weights)
    return [run_rows * weight / sum(weights) / len(rows) for weight, rows in zip(weights, data.rows, strict=True)]
