"""Sampling text, with a KV cache."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rankwise.core.console import log
from rankwise.errors import UserError
from rankwise.model.load import LoadedModel, load_model


@dataclass(frozen=True)
class Sampler:
    temperature: float
    top_k: int
    random: torch.Generator
    top_p: float = 1.0

    def choose(self, logits: Tensor) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        best, tokens = logits.double().topk(min(self.top_k or len(logits), len(logits)))
        shares = ((best - best[0]) / self.temperature).softmax(0)
        if self.top_p < 1:
            shares[1:] *= shares.cumsum(0)[:-1] < self.top_p
        return int(tokens[torch.multinomial(shares, 1, generator=self.random)])


def generate(
    name: str,
    prompt: str,
    *,
    max_tokens: int,
    temperature: float,
    top_k: int,
    seed: int,
    step: int | None,
    tokenizer: str | None,
    device: str,
) -> str:
    """The text that follows `prompt`."""
    for flag, value in {"max-tokens": max_tokens, "temperature": temperature, "top-k": top_k, "seed": seed}.items():
        if not 0 <= value < 2**63:
            raise UserError(f"--{flag} {value} should be a finite number, 0 or more.")
    loaded = load_model(name, step=step, tokenizer=tokenizer, device=device)
    ids = _encode(loaded, prompt)
    sampler = Sampler(temperature, top_k, torch.Generator().manual_seed(seed))
    (new,) = continue_all(loaded, [ids], max_tokens, sampler)
    return text_after(loaded, ids, new)


def text_after(loaded: LoadedModel, prompt: list[int], new: list[int]) -> str:
    # Decoded together, because some tokenizers drop the space at the start of a text.
    decode = loaded.needed_tokenizer().backend.decode
    before, whole = decode(prompt), decode(prompt + new)
    return whole[len(before) :] if whole.startswith(before) else decode(new)


def takes_padding(loaded: LoadedModel) -> bool:
    """Whether prompts of different lengths may be continued together."""
    return {"attention_mask", "position_ids"} <= inspect.signature(loaded.model.forward).parameters.keys()


def continue_all(
    loaded: LoadedModel,
    prompts: Sequence[list[int]],
    count: int,
    sampler: Sampler,
    is_whole: Callable[[list[int], list[int]], bool] = lambda prompt, new: False,
) -> list[list[int]]:
    """Up to `count` new ids for each prompt. They start again together when the longest fills the context."""
    known = inspect.signature(loaded.model.forward).parameters
    cache_name = "cache" if "cache" in known else "past_key_values"  # transformers renamed it during version 5
    last_only = {"logits_to_keep": 1} if "logits_to_keep" in known else {}
    vocab = loaded.needed_tokenizer().vocab  # the model may have spare rows
    new: list[list[int]] = [[] for _ in prompts]
    going = dict.fromkeys(range(len(prompts)))

    def latest(length: int) -> tuple[Tensor, Tensor]:
        """The rows' last ids, padded on the left, and which of them are real."""
        rows = [(prompt + more)[-length:] for prompt, more in zip(prompts, new, strict=True)]
        width = max(map(len, rows))
        ids = torch.tensor([[-1] * (width - len(row)) + row for row in rows], device=loaded.device)
        return ids.clamp(min=0), (ids >= 0).long()

    with loaded.running():
        (fresh, real), cache = latest(loaded.context), None
        for _ in range(count):
            if real.shape[1] > loaded.context:
                # Past the length it was trained on a model falls apart, so start again from the latest half.
                (fresh, real), cache = latest(math.ceil(loaded.context / 2)), None
            places = (real.cumsum(1) - 1).clamp(min=0)[:, -fresh.shape[1] :]
            padding = {"attention_mask": real, "position_ids": places} if len(prompts) > 1 else {}
            output = loaded.model(fresh, use_cache=True, **{cache_name: cache}, **last_only, **padding)
            cache, logits = getattr(output, cache_name, None), output.logits[:, -1, :vocab].float().cpu()
            chosen = [0] * len(prompts)
            for row in list(going):
                if not logits[row].isfinite().all():
                    raise loaded.diverged()
                chosen[row] = token = sampler.choose(logits[row])
                if token not in loaded.stops:
                    new[row].append(token)
                if token in loaded.stops or is_whole(prompts[row], new[row]):
                    del going[row]
            if not going:
                break
            if cache is None:
                fresh, real = latest(loaded.context)
            else:
                fresh = torch.tensor(chosen, device=loaded.device)[:, None]
                real = torch.cat([real, torch.ones_like(fresh)], dim=1)
    return new


def _encode(loaded: LoadedModel, prompt: str) -> list[int]:
    backend = loaded.needed_tokenizer().backend
    backend.encode_special_tokens = False  # in a prompt, chat markers are meant as markers
    try:
        ids = backend.encode(prompt).ids or loaded.stops[:1]  # an empty prompt starts a new document
    except TypeError:
        raise UserError(f"The prompt {prompt!r:.80} is not valid UTF-8. Check the terminal's encoding.") from None
    if not ids:
        raise UserError(f"The prompt {prompt!r:.80} has no tokens in this model's vocabulary. Give another --prompt.")
    if max(ids) >= loaded.vocab:
        raise UserError(
            f"The prompt has the token id {max(ids)}, and the model knows only {loaded.vocab}. Check the tokenizer."
        )
    if len(ids) > loaded.context:
        log.info(f"The prompt has {len(ids)} tokens; the model sees only the last {loaded.context}.")
    return ids
