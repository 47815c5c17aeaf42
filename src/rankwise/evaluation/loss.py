"""Measuring loss, perplexity and bits per byte, on the same windows that validation during training uses."""

import math
from dataclasses import dataclass

import numpy as np

from rankwise.core.console import Progress, format_count, log
from rankwise.data.batches import PADDING, Batches
from rankwise.errors import UserError
from rankwise.evaluation.likelihood import Likelihood
from rankwise.evaluation.text import EvalText
from rankwise.evaluation.token_bytes import TokenBytes, measure_token_bytes
from rankwise.model.load import LoadedModel

MAX_EXPONENT = 700  # math.exp overflows a little above this


@dataclass(frozen=True)
class MeasuredLoss:
    """These fields have the same names in `Evaluated`."""

    loss: float
    perplexity: float
    bits_per_byte: float | None
    tokens: int
    bytes: int | None


def check_tokens(loaded: LoadedModel, text: EvalText) -> None:
    """Refuse tokens that were not made with the model's tokenizer, as far as that can be known."""
    corpus = text.corpus
    if loaded.tokenizer and corpus.tokenizer and loaded.tokenizer.fingerprint != corpus.tokenizer.fingerprint:
        right_tokenizer = loaded.tokenizer.name if loaded.checkpoint else loaded.name
        raise UserError(
            f"{text.name} was made with the tokenizer {corpus.tokenizer.name}, but {loaded.name} uses another one. "
            f"Tokenize the text again, with --tokenizer {right_tokenizer}."
        )
    if corpus.max_id >= loaded.vocab:
        raise UserError(
            f"The token id {corpus.max_id} in {corpus.max_id_place} is too large for {loaded.name}, which has "
            f"{loaded.vocab} ids. Check that the model's tokenizer made these tokens, and check --dtype."
        )
    both_name_a_tokenizer = loaded.tokenizer is not None and corpus.tokenizer is not None
    if not both_name_a_tokenizer and not text.belongs_to_run:
        log.info(f"Assuming that {text.name} and {loaded.name} use the same tokenizer. One of them does not name it.")


def measure(likelihood: Likelihood, text: EvalText, seq_len: int, max_tokens: int) -> MeasuredLoss:
    """Measure the loss on `max_tokens` tokens, rounded up to full windows. 0 means all tokens."""
    vocab = likelihood.loaded.vocab
    token_bytes = _find_token_bytes(likelihood.loaded, text)
    available = len(text.stream) - 1  # the first token is not predicted
    windows = math.ceil(min(max_tokens or available, available) / seq_len)
    wanted = min(available, windows * seq_len)
    _announce(text, wanted, available, seq_len)

    batch_size = min(likelihood.batch_size(seq_len), windows)
    batches = Batches(seq_len, batch_size, batch_size, vocab, 0, 1)  # as rank 0 of 1
    nats = 0.0
    tokens = 0
    byte_count = 0
    with Progress(wanted) as progress:
        for batch in batches.validation(text.stream, wanted):
            rows, positions = np.nonzero(batch[:, 1:] != PADDING)
            # Cut off the rows and columns that are only padding, and give the remaining padding a valid id.
            inputs = batch[: rows[-1] + 1, : positions.max() + 1].clip(min=0)
            targets = batch[rows, positions + 1]
            nats -= float(likelihood.log_probs(inputs, rows, positions, targets).values.sum())
            tokens += len(targets)
            if token_bytes:
                byte_count += token_bytes.count(batch[rows, positions], targets)
            line = f"{format_count(tokens)} of {format_count(wanted)} tokens, loss {nats / tokens:.4f}"
            progress.update(tokens, line)

    loss = nats / tokens
    return MeasuredLoss(
        loss=loss,
        perplexity=math.exp(loss) if loss < MAX_EXPONENT else math.inf,
        bits_per_byte=nats / math.log(2) / byte_count if byte_count else None,
        tokens=tokens,
        bytes=byte_count if token_bytes else None,
    )


def _find_token_bytes(loaded: LoadedModel, text: EvalText) -> TokenBytes | None:
    """Return the size of each token in bytes. If that cannot be known, tell the user why and return None."""
    # The corpus's tokenizer comes first, because it knows which id ends the corpus's documents.
    tokenizer = text.corpus.tokenizer or loaded.tokenizer
    if tokenizer is None:
        log.info("Bits per byte cannot be computed without the tokenizer. Give --tokenizer to get them.")
        return None
    token_bytes = measure_token_bytes(tokenizer, loaded.vocab)
    if token_bytes is None:
        log.info("Bits per byte cannot be computed, because this tokenizer does not keep the exact text.")
    return token_bytes


def _announce(text: EvalText, wanted: int, available: int, seq_len: int) -> None:
    if wanted == available:
        amount = f"all {format_count(available)}"
    else:
        amount = f"{format_count(wanted)} (see --max-tokens) of the {format_count(available)}"
    kind = "validation tokens" if text.corpus.val else "tokens"
    log.info(f"Scoring {amount} {kind} of {text.name}, in windows of {seq_len}.")
