"""Our models as lm-eval sees one.

Its own adapter for transformers needs accelerate, holds a whole batch's logits, and refuses a continuation or an answer
that is longer than the context, as is usual for a small model on bytes. Where both apply they give the same numbers.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs

from rankwise.core.console import Progress
from rankwise.errors import UserError
from rankwise.evaluation.likelihood import Likelihood
from rankwise.model.generate import Sampler, continue_all, takes_padding, text_after

T = TypeVar("T")
SEED = 1234


class _Stretch(NamedTuple):
    """Of one request's tokens: they follow the last places of a window."""

    request: int
    targets: list[int]


class Harness(TemplateLM):  # type: ignore[misc]
    def __init__(self, likelihood: Likelihood, label: str) -> None:
        super().__init__()
        self._likelihood, self._loaded, self._label = likelihood, likelihood.loaded, label
        self._backend = self._loaded.needed_tokenizer().backend
        self._backend.encode_special_tokens = False  # as in a prompt
        self._stderr = sys.stderr  # lm-eval's own bars are kept from it

    @property
    def eot_token_id(self) -> int:
        """What a text with no context follows. A vocabulary of characters has no EOS."""
        start = self._loaded.start
        return (self.tok_encode("\n") or [0])[0] if start is None else start

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids = self._backend.encode(string, add_special_tokens=add_special_tokens is not False).ids
        if max(ids, default=0) >= self._loaded.vocab:
            raise UserError(
                f"{self._label} has the token id {max(ids)}, and the model knows only {self._loaded.vocab}. "
                "Check the tokenizer."
            )
        return ids

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        # Choices of one token share their window.
        windows: dict[tuple[int, ...], list[_Stretch]] = defaultdict(list)
        for number, (_texts, context, continuation) in enumerate(requests):
            ids, size = [*(context or [self.eot_token_id]), *continuation], self._loaded.context
            for first in range(len(ids) - len(continuation), len(ids), size):
                stop = min(first + size, len(ids))
                windows[tuple(ids[max(0, stop - 1 - size) : stop - 1])].append(_Stretch(number, ids[first:stop]))

        sums, misses = np.zeros((2, len(requests)))
        waiting = sorted(windows, key=len)
        with self._progress(len(waiting)) as progress:
            while waiting:
                batch = _take(waiting, self._likelihood.batch_for(len(waiting[-1])))
                inputs = np.array([[*window, *[0] * (len(batch[0]) - len(window))] for window in batch])
                scored = [
                    (stretch.request, row, place, target)
                    for row, window in enumerate(batch)
                    for stretch in windows[window]
                    for place, target in enumerate(stretch.targets, len(window) - len(stretch.targets))
                ]
                owners, rows, places, targets = np.array(scored).T.copy()
                judged = self._likelihood.judge(inputs, rows, places, targets)
                np.add.at(sums, owners, judged.log_probs)
                np.add.at(misses, owners, ~judged.likeliest)
                done = len(windows) - len(waiting)
                progress.update(done, f"{self._label}: {done:,} of {len(windows):,} sequences")
        return [(float(total), not missed) for total, missed in zip(sums, misses, strict=True)]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        texts = [self.tok_encode(request.args[0], add_special_tokens=False) for request in requests]
        return [total for total, _ in self._loglikelihood_tokens([(None, [], ids) for ids in texts])]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        loaded, random = self._loaded, torch.Generator().manual_seed(SEED)
        prompts = [self.tok_encode(request.args[0]) or [self.eot_token_id] for request in requests]
        alike: dict[str, list[int]] = defaultdict(list)
        for number in sorted(range(len(requests)), key=lambda number: len(prompts[number])):
            alike[repr(requests[number].args[1])].append(number)

        answers: dict[int, str] = {}
        with self._progress(len(requests)) as progress:
            for waiting in alike.values():
                asked = normalize_gen_kwargs(requests[waiting[0]].args[1])
                count, ends = asked["max_gen_toks"], [end for end in asked["until"] if end]
                temperature = asked.get("temperature", 1.0) if asked["do_sample"] else 0.0
                sampler = Sampler(temperature, max(0, asked.get("top_k", 0)), random, asked.get("top_p", 1.0))
                while waiting:
                    # One that may outgrow the context goes alone, or its answer would depend on its neighbours.
                    length = len(prompts[waiting[-1]]) + count
                    together = length <= loaded.context and takes_padding(loaded)
                    batch = _take(waiting, self._likelihood.batch_for(length) if together else 1)
                    rows = [prompts[number] for number in batch]
                    new = continue_all(loaded, rows, count, sampler, partial(self._has_ended, ends))
                    for number, prompt, more in zip(batch, rows, new, strict=True):
                        text = text_after(loaded, prompt, more)
                        answers[number] = text[: min((text.index(end) for end in ends if end in text), default=None)]
                    progress.update(len(answers), f"{self._label}: {len(answers):,} of {len(requests):,} answers")
        return [answers[number] for number in range(len(requests))]

    def _has_ended(self, ends: list[str], prompt: list[int], new: list[int]) -> bool:
        text = text_after(self._loaded, prompt[-4:], new)
        return any(end in text for end in ends)

    @contextmanager
    def _progress(self, total: int) -> Iterator[Progress]:
        with redirect_stderr(self._stderr), Progress(total) as progress:
            yield progress


def _take(waiting: list[T], count: int) -> list[T]:
    """From the end, where the longest are: if memory is to run out, it does at once."""
    return [waiting.pop() for _ in range(min(count, len(waiting)))]
