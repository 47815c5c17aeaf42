"""Measuring loss, perplexity and bits per byte, on the same windows that validation during training uses."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rankwise.core.console import Progress, format_count, log
from rankwise.data.batches import PADDING, Batches
from rankwise.data.chat_batches import ChatBatches
from rankwise.data.chat_data import ChatData, ChatRow, Row, Sample, TextRow, take_sample
from rankwise.data.chat_rows import input_lengths
from rankwise.data.long_chats import check_lengths
from rankwise.data.stream import TokenStream
from rankwise.errors import UserError
from rankwise.evaluation.likelihood import Ids, Likelihood
from rankwise.evaluation.text import EvalText
from rankwise.evaluation.token_bytes import TokenBytes, measure_token_bytes
from rankwise.model.load import LoadedModel

MAX_EXPONENT = 700  # math.exp overflows a little above this

InputsAndTargets = Iterator[tuple[Ids, Ids]]  # each is [rows, length], and a target that is not scored is PADDING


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
    """Measure the loss on `max_tokens` tokens, rounded up to full windows or whole chats. 0 means all tokens."""
    token_bytes = _find_token_bytes(likelihood.loaded, text)
    if isinstance(text.stream, ChatData):
        wanted, batches = _read_chats(likelihood, text, text.stream, seq_len, max_tokens)
    else:
        wanted, batches = _read_text(likelihood, text, text.stream, seq_len, max_tokens)

    nats = 0.0
    tokens = 0
    byte_count = 0
    with Progress(wanted) as progress:
        for all_inputs, all_targets in batches:
            rows, positions = np.nonzero(all_targets != PADDING)
            # Cut off the rows and columns that are only padding, and give the remaining padding a valid id.
            inputs = all_inputs[: rows[-1] + 1, : positions.max() + 1].clip(min=0)
            targets = all_targets[rows, positions]
            nats -= float(likelihood.log_probs(inputs, rows, positions, targets).values.sum())
            tokens += len(targets)
            if token_bytes:
                byte_count += token_bytes.count(inputs[rows, positions], targets)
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


def _read_text(
    likelihood: Likelihood, text: EvalText, stream: TokenStream, seq_len: int, max_tokens: int
) -> tuple[int, InputsAndTargets]:
    """Return the number of tokens to score, and their batches."""
    available = len(stream) - 1  # the first token is not predicted
    windows = math.ceil(min(max_tokens or available, available) / seq_len)
    wanted = min(available, windows * seq_len)
    kind = "validation tokens" if text.corpus.val else "tokens"
    log.info(f"Scoring {_describe_amount(wanted, available)} {kind} of {text.name}, in windows of {seq_len}.")

    batch_size = min(likelihood.batch_size(seq_len), windows)
    batches = Batches(seq_len, batch_size, batch_size, likelihood.loaded.vocab, 0, 1)  # as rank 0 of 1
    return wanted, ((ids[:, :-1], ids[:, 1:]) for ids in batches.validation(stream, wanted))


def _read_chats(
    likelihood: Likelihood, text: EvalText, data: ChatData, seq_len: int, max_tokens: int
) -> tuple[int, InputsAndTargets]:
    """Return the number of trained tokens to score, and their batches."""
    (source,) = data.sources
    kind = "validation chats" if text.corpus.val else "chats"
    check_lengths(source.chats, seq_len, kind=kind, key="--seq-len ")
    available = take_sample(source, seq_len, None).count_targets()
    sample = take_sample(source, seq_len, max_tokens)
    wanted = sample.count_targets()
    log.info(f"Scoring {_describe_amount(wanted, available)} trained tokens in the {kind} of {text.name}.")
    return wanted, _batch_by_length(likelihood, sample)


def _batch_by_length(likelihood: Likelihood, sample: Sample) -> InputsAndTargets:
    """Give each chat a row of its own, which any model can take. Chats of similar length share a batch."""
    chats = sample.chats.chats
    lengths = input_lengths(chats)
    rows: list[tuple[int, Row]] = []
    for number in sample.chats.sort_by_length().tolist():
        rows.append((int(lengths[number]), ChatRow(chats, [number])))
    rows += [(sample.chats.seq_len, TextRow(sample.text, start)) for start in sample.text_starts]
    while rows:
        longest, _ = rows[-1]
        size = min(likelihood.batch_size(longest), len(rows))
        reader = ChatBatches(Batches(longest, size, size, likelihood.loaded.vocab, 0, 1))  # as rank 0 of 1
        batch = reader.read([row for _, row in rows[-size:]], size)
        del rows[-size:]
        yield batch.inputs, batch.targets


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


def _describe_amount(wanted: int, available: int) -> str:
    if wanted == available:
        return f"all {format_count(available)}"
    return f"{format_count(wanted)} (see --max-tokens) of the {format_count(available)}"
