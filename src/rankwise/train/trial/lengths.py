"""Choosing how long the trial's sequences are, and refusing a model that cannot take those of the run."""

import torch

from rankwise.errors import UserError, ignore
from rankwise.train.trial import places
from rankwise.train.trial.building import Subject
from rankwise.train.trial.calling import explaining, summarise
from rankwise.train.trial.counting import MemoryCounter, is_limit_of_counting
from rankwise.train.trial.outputs import compute_logits
from rankwise.train.trial.places import Mistake
from rankwise.train.trial.stepping import ROWS
from rankwise.train.trial.without_gpu import asks_for_gpu

# These limits are parameters times tokens. The trial takes about fifteen passes.
CHEAP_WORK = 10**8
MAX_WORK = 10**12
MAX_CHEAP_LENGTH = 256
SHORT_LENGTHS = (22, 256)  # the first is unlike any layer's size, and the second suits a model that works in chunks
TINY_LENGTH = 3


def choose_length(subject: Subject, parameters: int) -> int:
    """Return the run's length for a small model, and else the shortest length that the model takes."""
    seq_len = subject.config.data.seq_len
    lengths = [seq_len]
    if parameters * seq_len > CHEAP_WORK or seq_len > MAX_CHEAP_LENGTH:
        lengths = [length for length in SHORT_LENGTHS if length < seq_len] + lengths
    affordable = lengths[:1] + [length for length in lengths[1:] if parameters * length <= MAX_WORK]
    for length in affordable[:-1]:
        with ignore(UserError):
            _run(subject, length)
            return length
    try:
        _run(subject, affordable[-1])
    except Mistake as mistake:
        error = mistake.__cause__
        if error and not asks_for_gpu(error) and _takes(subject, TINY_LENGTH):
            raise _too_long(subject, TINY_LENGTH, error) from None
        raise
    return affordable[-1]


def check_full_length(subject: Subject, counter: MemoryCounter) -> None:
    """Refuse a model whose fake pass fails at the run's length, in a way in which it does not at the trial's length."""
    if subject.length == subject.config.data.seq_len:
        return
    error = counter.fails_at(subject.config.data.seq_len)
    if error is None or is_limit_of_counting(error):
        return
    short_error = counter.fails_at(subject.length)
    if short_error is None or is_limit_of_counting(short_error):
        raise _too_long(subject, subject.length, error)


def stated_positions(subject: Subject) -> int | None:
    """Return the longest sequence that a transformers model was made for."""
    if not subject.config.model.hf_config:
        return None
    config = subject.module.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def warn_of_extrapolation(subject: Subject) -> list[str]:
    """Warn of sequences beyond the positions of a transformers model. With rotary positions it can still run."""
    limit = stated_positions(subject)
    seq_len = subject.config.data.seq_len
    if limit is None or seq_len <= limit:
        return []
    return [
        f"data.seq_len={seq_len}, but the model's config has only {limit} positions. "
        f"If you want to extend it, also set model.args.max_position_embeddings={seq_len}."
    ]


def _run(subject: Subject, length: int) -> None:
    with explaining(f"ran the model on ids of shape {[ROWS, length]}"), torch.no_grad():
        compute_logits(subject, subject.draw_ids(ROWS, length, seed=0))


def _takes(subject: Subject, length: int) -> bool:
    with ignore(UserError):
        _run(subject, length)
        return True
    return False


def _too_long(subject: Subject, working_length: int, error: BaseException) -> Mistake:
    seq_len = subject.config.data.seq_len
    limit = stated_positions(subject)
    if limit and limit < seq_len:
        problem = f"data.seq_len={seq_len}, but {subject.config.model.hf_config} has only {limit} positions."
        return Mistake(None, problem, f"Set data.seq_len={limit} or less.")
    problem = f"The model takes {working_length} tokens, but not data.seq_len={seq_len}. {summarise(error)}"
    fix = "Give it as many positions as its argument `seq_len` says, or lower data.seq_len."
    return Mistake(places.of_error(error), problem, fix)
