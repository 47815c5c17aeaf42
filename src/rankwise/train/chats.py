"""Checking and describing the chats of a run, before it starts."""

from rankwise.config import Config
from rankwise.core.console import format_count, log, plural
from rankwise.data.chat_data import ChatData
from rankwise.errors import UserError
from rankwise.model.measured import MeasuredModel

FEW_VALIDATION_CHATS = 20
FEW_STEPS = 30


def check_loss_on_chats(model: MeasuredModel) -> None:
    """Refuse a user's loss that fails on targets that are not trained, and warn of one that counts them."""
    if model.why_not_on_chats:
        raise UserError(model.why_not_on_chats)
    if model.warning_on_chats:
        log.warning(model.warning_on_chats)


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
    if not config.model.init_from:
        log.info("This run trains from scratch. To fine-tune a trained model, set model.init_from.")
    if not data.is_packed:
        log.info(
            f"{arch} cannot keep the chats of a row apart, so each row has one chat. "
            "A step then takes train.batch chats, and a lower data.seq_len wastes less time on padding."
        )
    if data.weights:
        return
    if data.count_rows() < config.train.batch:
        log.info(
            f"That is less than train.batch={config.train.batch}, so each step takes all the data. "
            "To take more steps in an epoch, lower train.batch or data.seq_len."
        )
    elif config.steps < FEW_STEPS and config.train.batch > 1 and config.steps * config.train.batch >= rows:
        log.info(
            f"The run goes through this data in only {plural(config.steps, 'step')}, and a model learns little from so "
            "few. Lower train.batch to take more steps in the same time."
        )


def announce_few_validation_chats(data: ChatData) -> None:
    """Point out a validation loss that says little. The default split is meant for far more data."""
    chats = sum(len(source.chats) for source in data.sources)
    if chats < FEW_VALIDATION_CHATS:
        log.info(
            f"The validation data has only {plural(chats, 'chat')}, so its loss says little about other chats. "
            "For more, tokenize with a higher --val-fraction, or set data.val."
        )
