"""Sampling text from a model, with a KV cache."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rankwise.core.console import log
from rankwise.errors import UserError
from rankwise.model.load import LoadedModel

PADDING = -1  # marks the empty places before a short prompt


@dataclass(frozen=True)
class Sampler:
    """How the next token is chosen."""

    temperature: float  # 0 takes the likeliest token
    top_k: int  # 0 keeps all tokens
    random: torch.Generator
    top_p: float = 1.0

    def choose(self, logits: Tensor) -> int:
        """Return a token id, given the logits of one position."""
        if self.temperature == 0:
            return int(logits.argmax())
        candidates = len(logits)
        if self.top_k:
            candidates = min(self.top_k, candidates)
        best, tokens = logits.double().topk(candidates)
        probabilities = ((best - best[0]) / self.temperature).softmax(0)
        if self.top_p < 1:
            likelier_total = probabilities.cumsum(0)[:-1]
            probabilities[1:].masked_fill_(likelier_total >= self.top_p, 0)
        return int(tokens[torch.multinomial(probabilities, 1, generator=self.random)])


class _CachedBatch:
    """A batch of growing texts, with the model's KV cache for them."""

    _inputs: Tensor  # [text, position]: the tokens that are not in the cache yet
    _mask: Tensor  # [text, position] over the cache and the inputs: 1 for a token, and 0 for padding
    _cache: Any

    def __init__(self, loaded: LoadedModel, prompts: Sequence[list[int]]) -> None:
        self._loaded = loaded
        self._prompts = prompts
        self._vocab = min(loaded.needed_tokenizer().vocab, loaded.vocab)  # the model may have spare rows
        self.new_tokens: list[list[int]] = [[] for _ in prompts]

        parameters = inspect.signature(loaded.model.forward).parameters
        # transformers renamed this argument during version 5.
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        self._can_skip_logits = "logits_to_keep" in parameters
        self._restart(loaded.context)

    def next_logits(self) -> Tensor:
        """Run the model on the tokens that are not in the cache yet. Return [text, vocabulary], on the CPU."""
        if self._mask.shape[1] > self._loaded.context:
            # A model writes nonsense beyond the length it was trained on, so start again from the latest half.
            self._restart(math.ceil(self._loaded.context / 2))

        arguments: dict[str, Any] = {self._cache_name: self._cache}
        if self._can_skip_logits:
            arguments["logits_to_keep"] = 1
        if len(self._prompts) > 1:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)
            arguments["attention_mask"] = self._mask
            arguments["position_ids"] = positions[:, -self._inputs.shape[1] :]
        output = self._loaded.model(self._inputs, use_cache=True, **arguments)
        self._cache = getattr(output, self._cache_name, None)
        return output.logits[:, -1, : self._vocab].float().cpu()

    def advance(self, tokens: list[int]) -> None:
        """Make one token for each text the model's next input."""
        if self._cache is None:  # this model keeps no cache, so it must read the texts again
            self._restart(self._loaded.context)
            return
        self._inputs = torch.tensor(tokens, device=self._loaded.device)[:, None]
        self._mask = torch.cat([self._mask, torch.ones_like(self._inputs)], dim=1)

    def _restart(self, length: int) -> None:
        """Drop the cache, and make the last `length` tokens of each text the next input, padded on the left."""
        rows = [(prompt + new)[-length:] for prompt, new in zip(self._prompts, self.new_tokens, strict=True)]
        width = max(map(len, rows))
        padded = torch.tensor([[PADDING] * (width - len(row)) + row for row in rows], device=self._loaded.device)
        self._inputs = padded.clamp(min=0)
        self._mask = (padded != PADDING).long()
        self._cache = None


def make_sampler(*, max_tokens: int, temperature: float, top_k: int, seed: int) -> Sampler:
    """Check the flags of `generate`, and return the sampler that they describe."""
    numbers = {"--max-tokens": max_tokens, "--temperature": temperature, "--top-k": top_k, "--seed": seed}
    for flag, value in numbers.items():
        if not 0 <= value < 2**63:
            raise UserError(f"{flag} {value} should be a finite number, 0 or more.")
    return Sampler(temperature, top_k, torch.Generator().manual_seed(seed))


def continue_text(loaded: LoadedModel, prompt: str, max_tokens: int, sampler: Sampler) -> str:
    """Return the text that the model writes after `prompt`."""
    ids = _encode(loaded, prompt)
    (new_tokens,) = continue_all(loaded, [ids], max_tokens, sampler)
    return text_after(loaded, ids, new_tokens)


def check_prompt(loaded: LoadedModel, ids: list[int]) -> None:
    """Refuse ids that the model does not know, and say so if it cannot see all of them."""
    if max(ids) >= loaded.vocab:
        raise UserError(
            f"The prompt has the token id {max(ids)}, but the model knows only {loaded.vocab}. Check the tokenizer."
        )
    if len(ids) > loaded.context:
        log.info(f"The prompt has {len(ids)} tokens. The model sees only the last {loaded.context}.")


def text_after(loaded: LoadedModel, prompt: list[int], new: list[int]) -> str:
    """Return the text that the tokens `new` add to `prompt`."""
    decode = loaded.needed_tokenizer().backend.decode
    # Decode them together, because some tokenizers drop the space at the start of a text.
    prompt_text = decode(prompt)
    full_text = decode(prompt + new)
    if full_text.startswith(prompt_text):
        return full_text.removeprefix(prompt_text)
    return decode(new)


def takes_padding(loaded: LoadedModel) -> bool:
    """Check whether the model can continue prompts of different lengths in one batch."""
    parameters = inspect.signature(loaded.model.forward).parameters
    return "attention_mask" in parameters and "position_ids" in parameters


def continue_all(
    loaded: LoadedModel,
    prompts: Sequence[list[int]],
    count: int,
    sampler: Sampler,
    is_complete: Callable[[list[int], list[int]], bool] = lambda prompt, new: False,
) -> list[list[int]]:
    """Return up to `count` new token ids for each prompt.

    A text ends early at a stop token, or when the callback returns True for its prompt and its new tokens.
    When the longest text fills the context, all texts are cut to the latest half of the context.
    """
    unfinished = list(range(len(prompts)))
    with loaded.running():
        batch = _CachedBatch(loaded, prompts)
        for _ in range(count):
            logits = batch.next_logits()
            chosen = [0] * len(prompts)  # a finished text gets any token, and its logits are ignored
            for row in unfinished.copy():
                if not logits[row].isfinite().all():
                    raise loaded.diverged()
                chosen[row] = sampler.choose(logits[row])
                if chosen[row] in loaded.stops:
                    unfinished.remove(row)
                    continue
                batch.new_tokens[row].append(chosen[row])
                if is_complete(prompts[row], batch.new_tokens[row]):
                    unfinished.remove(row)
            if not unfinished:
                break
            batch.advance(chosen)
    return batch.new_tokens


def _encode(loaded: LoadedModel, prompt: str) -> list[int]:
    """Tokenize a prompt, and check that the model can read it."""
    tokenizer = loaded.needed_tokenizer()
    backend = tokenizer.backend
    backend.encode_special_tokens = False  # a chat marker in a prompt must become its special token
    try:
        ids = backend.encode(prompt).ids
    except TypeError:
        raise UserError(f"The prompt {prompt!r:.80} is not valid UTF-8. Check the terminal's encoding.") from None
    tokenizer.losses.check([prompt], ids)
    if not ids:
        ids = loaded.stops[:1]  # an empty prompt starts a new document
    if not ids:
        raise UserError(f"The prompt {prompt!r:.80} has no tokens in this model's vocabulary. Give another --prompt.")
    check_prompt(loaded, ids)
    return ids
