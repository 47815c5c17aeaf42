"""Scoring a lens by pass@k: how often some layer ranks a prompt's hidden intermediate step among its top k tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from rankwise.core.console import Progress, log
from rankwise.data.chat import Turns, Unusable, turns_of
from rankwise.data.records import Record, kind_of, read_records
from rankwise.errors import UserError
from rankwise.lens.outcomes import Scores
from rankwise.lens.readout import Lens

FILE_FORMAT = 'An evaluation file is {"items": [{"prompt": "...", "intermediates": ["..."], "target": "..."}]}.'


class ReadPosition(StrEnum):
    """The values of --position."""

    AUTO = "auto"
    LAST = "last"
    LAST_NEWLINE = "last-newline"


@dataclass(frozen=True)
class EvalItem:
    location: str  # for messages
    prompt: str | Turns
    intermediates: list[list[str]]  # each is a list of synonyms
    target: str


def evaluate(lens: Lens, path: Path, layers: list[int], ks: Sequence[int], position: str) -> Scores:
    """Score the Jacobian lens and the logit lens on the items in a file."""
    if not ks or min(ks) < 1:
        raise UserError(f"--k {' '.join(map(str, ks))} should be one or more numbers, each 1 or more.")
    read_at = _pick_position(position, path)
    items = _read_items(path)

    jacobian_ranks = []  # for each item, the best rank of each intermediate
    logit_ranks = []
    unscored: list[str] = []
    outside_fit = 0
    with Progress(len(items)) as progress:
        for done, item in enumerate(items):
            progress.update(done, f"{done} of {len(items)} items")
            candidates, without_token = _tokenize_intermediates(lens, item)
            unscored += without_token
            if not candidates:
                continue
            tokens = tokens_up_to_readout(lens, item, read_at)
            if len(tokens) - 1 not in lens.fitted_positions:
                outside_fit += 1
            residuals = lens.residuals(tokens, layers)
            jacobian_logits, plain_logits = lens.logits(
                torch.stack([residuals.jacobian[:, -1], residuals.plain[:, -1]])
            )
            jacobian_ranks.append([_best_rank(jacobian_logits, synonyms) for synonyms in candidates])
            logit_ranks.append([_best_rank(plain_logits, synonyms) for synonyms in candidates])

    if not jacobian_ranks:
        raise UserError(
            f"No intermediate in {path}, such as {unscored[0]!r}, is a single token of {lens.name}. Use other words."
        )
    if outside_fit:
        log.warning(f"{outside_fit} of the {len(jacobian_ranks)} items are read at a position that was not fitted.")
    return Scores(
        items=len(jacobian_ranks),
        intermediates=sum(map(len, jacobian_ranks)),
        unscored=unscored,
        jacobian={k: _pass_at(k, jacobian_ranks) for k in ks},
        logit={k: _pass_at(k, logit_ranks) for k in ks},
    )


def tokens_up_to_readout(lens: Lens, item: EvalItem, read_at: ReadPosition) -> list[int]:
    """Return the item's tokens, ending with the one at which the lens is read."""
    tokens = lens.encode(item.prompt)
    if read_at is ReadPosition.LAST_NEWLINE:
        newlines = [position for position, token in enumerate(tokens) if "\n" in lens.token_text(token)]
        if not newlines:
            raise UserError(f"{item.location} has no newline to read at. Give --position last.")
        return tokens[: newlines[-1] + 1]

    if read_at is ReadPosition.AUTO and item.target and isinstance(item.prompt, str) and item.prompt.endswith(" "):
        # The space may belong to the target's first token. The token before the target is then an earlier one.
        with_target = lens.encode(item.prompt + item.target)
        shared = _common_prefix(tokens, with_target)
        if shared:
            return shared
    return tokens


def tokens_for_words(lens: Lens, synonyms: list[str]) -> list[int]:
    """Return the tokens that are one of these words, with or without a leading space and a capital."""
    forms = set()
    for synonym in synonyms:
        word = synonym.strip()
        if word:
            forms |= {word, word.lower(), word.capitalize()}
    tokens = set()
    for form in forms:
        for text in (form, f" {form}"):
            tokens.update(lens.tokenizer.encode(text, add_special_tokens=False))
    return [token for token in tokens if token < lens.vocab and lens.token_text(token).strip() in forms]


def _pick_position(position: str, path: Path) -> ReadPosition:
    try:
        read_at = ReadPosition(position)
    except ValueError:
        raise UserError(f"--position {position} is unknown. Choose from: {', '.join(ReadPosition)}.") from None
    if read_at is ReadPosition.AUTO and "poetry" in path.name.lower():
        log.warning(
            f'Each prompt is read at its last newline, because the name {path.name} contains "poetry". '
            "Choosing the position by the file's name is deprecated. Give --position last-newline instead."
        )
        return ReadPosition.LAST_NEWLINE
    return read_at


def _read_items(path: Path) -> list[EvalItem]:
    if kind_of(path) == "text":
        raise UserError(f"{path} is not JSON. {FILE_FORMAT}")
    items = [_parse_item(record, f"{path}, item {number}") for number, record in read_records(path)]
    if not items:
        raise UserError(f"{path} has no items. {FILE_FORMAT}")
    return items


def _parse_item(record: Record, location: str) -> EvalItem:
    intermediates = [_as_list(entry) for entry in _as_list(record.get("intermediates"))]
    if not intermediates or not all(map(_is_list_of_words, intermediates)):
        raise UserError(f"{location} has no list of words as `intermediates`. {FILE_FORMAT}")

    prompt = record.get("prompt")
    if not isinstance(prompt, str):
        try:
            prompt = turns_of(prompt)
        except Unusable:
            raise UserError(f"{location} has neither text nor messages as `prompt`. {FILE_FORMAT}") from None

    target = record.get("target")
    if target is None:
        target = ""
    return EvalItem(location, prompt, [list(map(str, synonyms)) for synonyms in intermediates], str(target))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_list_of_words(values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, str | int) for value in values)


def _tokenize_intermediates(lens: Lens, item: EvalItem) -> tuple[list[list[int]], list[str]]:
    """Return the tokens that count for each intermediate, and separately the intermediates that have none."""
    candidates = []
    without_token = []
    for synonyms in item.intermediates:
        tokens = tokens_for_words(lens, synonyms)
        if tokens:
            candidates.append(tokens)
        else:
            without_token.append(synonyms[0])
    return candidates, without_token


def _common_prefix(one: list[int], other: list[int]) -> list[int]:
    """Return the tokens of `one` before the first difference, or all of them if there is none."""
    for position, (token, other_token) in enumerate(zip(one, other, strict=False)):
        if token != other_token:
            return one[:position]
    return one


def _best_rank(logits: Tensor, tokens: list[int]) -> int:
    """Return the best rank that any of the tokens has in any layer of `logits` [layer, vocabulary].

    A tie counts against the token, so that equal logits pass nothing.
    """
    best_logit = logits[:, tokens].amax(-1, keepdim=True)
    ranks = (logits >= best_logit).sum(-1)
    return int(ranks.min())


def _pass_at(k: int, ranks_by_item: list[list[int]]) -> float:
    """Return the mean, over the items, of the fraction of their intermediates that are in the top k."""
    fractions = []
    for ranks in ranks_by_item:
        passed = [rank for rank in ranks if rank <= k]
        fractions.append(len(passed) / len(ranks))
    return fmean(fractions)
