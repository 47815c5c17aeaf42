"""pass@k: how often some layer ranks a prompt's hidden intermediate step among its top k tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch

from rankwise.core.console import Progress, log
from rankwise.data.chat import Turns, Unusable, turns_of
from rankwise.data.records import Record, kind_of, read_records
from rankwise.errors import UserError
from rankwise.lens.outcomes import Scores
from rankwise.lens.readout import Lens

POSITIONS = ("auto", "last", "last-newline")
SHAPE = 'An evaluation file is {"items": [{"prompt": "...", "intermediates": ["..."], "target": "..."}]}.'


@dataclass(frozen=True)
class Item:
    where: str
    prompt: str | Turns
    intermediates: list[list[str]]  # each with its synonyms
    target: str


def read_items(path: Path) -> list[Item]:
    if kind_of(path) == "text":
        raise UserError(f"{path} is not JSON. {SHAPE}")
    items = [_item(record, f"{path}, item {number}") for number, record in read_records(path)]
    if not items:
        raise UserError(f"{path} has no items. {SHAPE}")
    return items


def evaluate(lens: Lens, path: Path, layers: list[int], ks: Sequence[int], position: str) -> Scores:
    if not ks or min(ks) < 1:
        raise UserError(f"--k {' '.join(map(str, ks))} should be one or more numbers, each 1 or more.")
    if position not in POSITIONS:
        raise UserError(f"--position {position} is unknown. Choose from: {', '.join(POSITIONS)}.")
    if position == "auto" and "poetry" in path.name.lower():
        position = "last-newline"
        log.info("Reading at each prompt's last newline, as for the poetry set. To change that, give --position.")
    items = read_items(path)
    ranks, unscored, unfitted = [], [], 0  # an item's ranks are [lens, intermediate]
    with Progress(len(items)) as progress:
        for done, item in enumerate(items):
            progress.update(done, f"{done} of {len(items)} items")
            spellings = [_spellings(lens, synonyms) for synonyms in item.intermediates]
            unscored += [words[0] for words, tokens in zip(item.intermediates, spellings, strict=True) if not tokens]
            if not any(spellings):
                continue
            tokens = _up_to_readout(lens, item, position)
            unfitted += len(tokens) - 1 not in lens.fitted
            carried, plain, _ = lens.residuals(tokens, layers)
            logits = lens.logits(torch.stack([carried[:, -1], plain[:, -1]]))  # [lens, layer, vocabulary]
            ranks.append(torch.stack([_best_rank(logits, some) for some in spellings if some], 1))
    if not ranks:
        raise UserError(f"No intermediate of {path}, such as {unscored[0]!r}, is one token of {lens.name}. Use others.")
    if unfitted:
        log.warning(f"{unfitted} of the {len(ranks)} items are read at a position outside the fitted ones.")
    jacobian, logit = (
        {k: fmean(float((each[row] <= k).double().mean()) for each in ranks) for k in ks} for row in (0, 1)
    )
    scored = sum(each.shape[1] for each in ranks)
    return Scores(items=len(ranks), intermediates=scored, unscored=unscored, jacobian=jacobian, logit=logit)


def _item(record: Record, where: str) -> Item:
    prompt, listed = record.get("prompt"), record.get("intermediates")
    listed = listed if isinstance(listed, list) else [listed]
    synonyms = [each if isinstance(each, list) else [each] for each in listed]
    if not (synonyms and all(words and all(isinstance(word, str | int) for word in words) for words in synonyms)):
        raise UserError(f"{where} has no list of words as `intermediates`. {SHAPE}")
    try:
        prompt = prompt if isinstance(prompt, str) else turns_of(prompt)
    except Unusable:
        raise UserError(f"{where} has neither text nor messages as `prompt`. {SHAPE}") from None
    target = record.get("target")
    return Item(where, prompt, [list(map(str, words)) for words in synonyms], "" if target is None else str(target))


def _up_to_readout(lens: Lens, item: Item, position: str) -> list[int]:
    tokens = lens.encode(item.prompt)
    if position == "last-newline":
        newlines = [place for place, token in enumerate(tokens) if "\n" in lens.spell(token)]
        if not newlines:
            raise UserError(f"{item.where} has no newline to read at. Give --position last.")
        return tokens[: newlines[-1] + 1]
    if position == "auto" and item.target and isinstance(item.prompt, str) and item.prompt.endswith(" "):
        # The space may belong to the target's first token, and then the token before the target is an earlier one.
        joined = lens.encode(item.prompt + item.target)
        shared = next(
            (place for place, (one, other) in enumerate(zip(tokens, joined, strict=False)) if one != other), None
        )
        return tokens[:shared] or tokens
    return tokens


def _spellings(lens: Lens, synonyms: list[str]) -> list[int]:
    """The tokens that spell one of the words whole, with or without a space before it and a capital."""
    words = {form for word in map(str.strip, synonyms) for form in (word, word.lower(), word.capitalize())}
    texts = [space + word for word in words for space in ("", " ")]
    tokens = {token for text in texts for token in lens.tokenizer.encode(text, add_special_tokens=False)}
    return [token for token in tokens if token < lens.vocab and lens.spell(token).strip() in words - {""}]


def _best_rank(logits: torch.Tensor, tokens: list[int]) -> torch.Tensor:
    """For each lens, over the layers. A tie counts against the word, so that flat logits pass nothing."""
    own = logits[..., tokens].amax(-1, keepdim=True)
    return (logits >= own).sum(-1).amin(-1)
