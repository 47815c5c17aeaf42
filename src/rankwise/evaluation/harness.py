"""The adapter through which lm-eval runs our models.

lm-eval has its own adapter for transformers. That one needs accelerate, and holds the logits of a full batch. It also
refuses a continuation or an answer that is longer than the context, which is common for a small model on bytes.
Where both adapters apply, they give the same numbers.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs

from rankwise.core.console import Progress
from rankwise.errors import UserError
from rankwise.evaluation.likelihood import Ids, Likelihood, LogProbs
from rankwise.model.generate import Sampler, continue_all, takes_padding, text_after

SEED = 1234
DECODE_CONTEXT_TOKENS = 4  # the prompt's last tokens, which decide how the first new tokens are decoded

T = TypeVar("T")
Window = tuple[int, ...]  # the ids that the model sees at once
TokenRequest = tuple[Any, list[int], list[int]]  # from lm-eval: the texts, the context's ids, the continuation's ids


class _Targets(NamedTuple):
    """Some tokens of one request. They are predicted at the last positions of a window."""

    request: int
    ids: list[int]


@dataclass(frozen=True)
class _GenerationSettings:
    max_tokens: int
    stop_strings: list[str]
    sampler: Sampler


class Harness(TemplateLM):  # type: ignore[misc]
    """A model as lm-eval expects it. lm-eval chooses the names of the methods that it calls."""

    def __init__(self, likelihood: Likelihood, label: str) -> None:
        super().__init__()
        self._likelihood = likelihood
        self._loaded = likelihood.loaded
        self._label = label
        self._backend = self._loaded.needed_tokenizer().backend
        self._backend.encode_special_tokens = False  # the text of a special token gives its id, as in a prompt
        self._stderr = sys.stderr  # Suite.score redirects sys.stderr later, to hide lm-eval's own progress bars

    @property
    def eot_token_id(self) -> int:
        """The id that comes before a text without context."""
        if self._loaded.start is not None:
            return self._loaded.start
        newline_ids = self.tok_encode("\n")  # a vocabulary of characters has no EOS
        return newline_ids[0] if newline_ids else 0

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """Tokenize a text, and refuse ids that the model does not have."""
        ids = self._backend.encode(string, add_special_tokens=add_special_tokens is not False).ids
        self._loaded.needed_tokenizer().losses.check([string], ids)
        if max(ids, default=0) >= self._loaded.vocab:
            raise UserError(
                f"{self._label} has the token id {max(ids)}, but the model has only {self._loaded.vocab} ids. "
                "Check the tokenizer."
            )
        return ids

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """Return the log-probability of each request's full text."""
        texts = [self.tok_encode(request.args[0], add_special_tokens=False) for request in requests]
        results = self._loglikelihood_tokens([(None, [], ids) for ids in texts])
        return [log_prob for log_prob, _ in results]

    def _loglikelihood_tokens(self, requests: Sequence[TokenRequest], **_: Any) -> list[tuple[float, bool]]:
        """Return the log-probability of each continuation, and whether greedy decoding would produce it."""
        windows = self._split_into_windows(requests)
        totals = np.zeros(len(requests))
        misses = np.zeros(len(requests))
        waiting = sorted(windows, key=len)
        with self._progress(len(windows)) as progress:
            while waiting:
                batch = _take_longest(waiting, self._likelihood.batch_size(len(waiting[-1])))
                owners, log_probs = self._score_windows(batch, windows)
                np.add.at(totals, owners, log_probs.values)
                np.add.at(misses, owners, ~log_probs.is_most_likely)
                done = len(windows) - len(waiting)
                progress.update(done, f"{self._label}: {done:,} of {len(windows):,} sequences")
        return [(float(total), not missed) for total, missed in zip(totals, misses, strict=True)]

    def _split_into_windows(self, requests: Sequence[TokenRequest]) -> dict[Window, list[_Targets]]:
        """Return the windows to run, and the tokens to score in each.

        A long continuation needs several windows. Choices of one token after the same context share one window.
        """
        size = self._loaded.context
        windows = defaultdict(list)
        for index, (_, context, continuation) in enumerate(requests):
            context = context or [self.eot_token_id]
            ids = [*context, *continuation]
            for first in range(len(context), len(ids), size):
                end = min(first + size, len(ids))
                inputs_end = end - 1  # the last target is not an input
                window = tuple(ids[max(0, inputs_end - size) : inputs_end])
                windows[window].append(_Targets(index, ids[first:end]))
        return windows

    def _score_windows(self, batch: list[Window], windows: dict[Window, list[_Targets]]) -> tuple[Ids, LogProbs]:
        """Score a batch, whose first window is the longest. Return each target's request, and the scores."""
        inputs = np.zeros((len(batch), len(batch[0])), np.int64)
        scored = []
        for row, window in enumerate(batch):
            inputs[row, : len(window)] = window
            for targets in windows[window]:
                first_position = len(window) - len(targets.ids)
                for position, target in enumerate(targets.ids, first_position):
                    scored.append((targets.request, row, position, target))
        owners, rows, positions, target_ids = np.array(scored).T.copy()
        return owners, self._likelihood.log_probs(inputs, rows, positions, target_ids)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        """Return the model's answer to each request's prompt."""
        generator = torch.Generator().manual_seed(SEED)
        prompts = [self.tok_encode(request.args[0]) or [self.eot_token_id] for request in requests]
        groups = defaultdict(list)  # the requests that have the same settings, the shortest prompt first
        for index in sorted(range(len(requests)), key=lambda index: len(prompts[index])):
            groups[repr(requests[index].args[1])].append(index)

        answers: dict[int, str] = {}
        with self._progress(len(requests)) as progress:
            for waiting in groups.values():
                settings = _read_generation_settings(requests[waiting[0]].args[1], generator)
                while waiting:
                    max_length = len(prompts[waiting[-1]]) + settings.max_tokens
                    batch = _take_longest(waiting, self._generation_batch_size(max_length))
                    texts = self._generate([prompts[index] for index in batch], settings)
                    answers.update(zip(batch, texts, strict=True))
                    progress.update(len(answers), f"{self._label}: {len(answers):,} of {len(requests):,} answers")
        return [answers[index] for index in range(len(requests))]

    def _generation_batch_size(self, max_length: int) -> int:
        # A text that may outgrow the context runs alone. Otherwise its answer would depend on the rest of the batch.
        if max_length > self._loaded.context or not takes_padding(self._loaded):
            return 1
        return self._likelihood.batch_size(max_length)

    def _generate(self, prompts: list[list[int]], settings: _GenerationSettings) -> list[str]:
        has_ended = partial(self._has_ended, settings.stop_strings)
        continuations = continue_all(self._loaded, prompts, settings.max_tokens, settings.sampler, has_ended)
        answers = []
        for prompt, new_ids in zip(prompts, continuations, strict=True):
            text = text_after(self._loaded, prompt, new_ids)
            stops = [text.index(stop) for stop in settings.stop_strings if stop in text]
            answers.append(text[: min(stops, default=len(text))])
        return answers

    def _has_ended(self, stop_strings: list[str], prompt: list[int], new_ids: list[int]) -> bool:
        text = text_after(self._loaded, prompt[-DECODE_CONTEXT_TOKENS:], new_ids)
        return any(stop in text for stop in stop_strings)

    @contextmanager
    def _progress(self, total: int) -> Iterator[Progress]:
        with redirect_stderr(self._stderr), Progress(total) as progress:
            yield progress


def _read_generation_settings(generation_kwargs: dict[str, Any], generator: torch.Generator) -> _GenerationSettings:
    """Read a task's `generation_kwargs`."""
    options = normalize_gen_kwargs(generation_kwargs)
    temperature = 0.0
    if options["do_sample"]:
        temperature = options.get("temperature", 1.0)
    top_k = max(0, options.get("top_k", 0))
    return _GenerationSettings(
        max_tokens=options["max_gen_toks"],
        stop_strings=[stop for stop in options["until"] if stop],
        sampler=Sampler(temperature, top_k, generator, options.get("top_p", 1.0)),
    )


def _take_longest(waiting: list[T], count: int) -> list[T]:
    """Remove and return the last items of a list sorted by length. If memory runs out, it then does so early."""
    return [waiting.pop() for _ in range(min(count, len(waiting)))]
