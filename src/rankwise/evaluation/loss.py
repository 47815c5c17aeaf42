"""Loss, perplexity and bits per byte, over the windows that validation during training takes."""

import math
from dataclasses import dataclass

import numpy as np

from rankwise.core.console import Progress, format_count, log
from rankwise.data.batches import PADDING, Batches
from rankwise.errors import UserError
from rankwise.evaluation.likelihood import Likelihood
from rankwise.evaluation.text import Text
from rankwise.evaluation.token_bytes import spelling_of
from rankwise.model.load import LoadedModel


@dataclass(frozen=True)
class Loss:
    loss: float
    perplexity: float
    bits_per_byte: float | None
    tokens: int
    bytes: int | None


def check_fit(loaded: LoadedModel, text: Text) -> None:
    corpus = text.corpus
    if loaded.tokenizer and corpus.tokenizer and loaded.tokenizer.fingerprint != corpus.tokenizer.fingerprint:
        right = loaded.tokenizer.name if loaded.checkpoint else loaded.name
        raise UserError(
            f"{text.name} was made with the tokenizer {corpus.tokenizer.name}, whose ids mean something else to "
            f"{loaded.name}. Tokenize the text again, with --tokenizer {right}."
        )
    if corpus.max_id >= loaded.vocab:
        raise UserError(
            f"The token id {corpus.max_id} in {corpus.max_id_place} is beyond the {loaded.vocab} that {loaded.name} "
            "knows. Check that its tokenizer made these tokens, and --dtype."
        )
    if not text.is_own and not (loaded.tokenizer and corpus.tokenizer):
        log.info(f"Taking the ids in {text.name} to be those of {loaded.name}, as one of them names no tokenizer.")


def measure(likelihood: Likelihood, text: Text, seq_len: int, max_tokens: int) -> Loss:
    """`max_tokens` of 0 takes all."""
    loaded, stream = likelihood.loaded, text.stream
    tokenizer = text.corpus.tokenizer or loaded.tokenizer  # the folder knows which id ends its documents
    spelling = spelling_of(tokenizer, loaded.vocab) if tokenizer else None
    available = len(stream) - 1
    wanted = min(available, -(-(max_tokens or available) // seq_len) * seq_len)
    share = "all" if wanted == available else f"{format_count(wanted)} (see --max-tokens) of the"
    kind = "validation tokens" if text.corpus.val else "tokens"
    log.info(f"Scoring {share} {format_count(available)} {kind} of {text.name}, in windows of {seq_len}.")

    size = min(likelihood.batch_for(seq_len), -(-wanted // seq_len))
    nats, tokens, size_in_bytes = 0.0, 0, 0
    with Progress(wanted) as progress:
        for batch in Batches(seq_len, size, size, loaded.vocab, 0, 1).validation(stream, wanted):
            rows, places = np.nonzero(batch[:, 1:] != PADDING)
            inputs, targets = batch[: rows[-1] + 1, : places.max() + 1].clip(min=0), batch[rows, places + 1]
            nats -= float(likelihood.judge(inputs, rows, places, targets).log_probs.sum())
            tokens += len(targets)
            size_in_bytes += spelling.count(batch[rows, places], targets) if spelling else 0
            progress.update(
                tokens, f"{format_count(tokens)} of {format_count(wanted)} tokens, loss {nats / tokens:.4f}"
            )

    if spelling is None:
        why = "This tokenizer does not keep the text" if tokenizer else "Without --tokenizer the text is unknown"
        log.info(f"{why}, so there are no bits per byte.")
    loss = nats / tokens
    return Loss(
        loss=loss,
        perplexity=math.exp(loss) if loss < 700 else math.inf,
        bits_per_byte=nats / math.log(2) / size_in_bytes if size_in_bytes else None,
        tokens=tokens,
        bytes=size_in_bytes if spelling else None,
    )
