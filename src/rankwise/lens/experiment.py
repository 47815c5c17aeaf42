"""Running a model with changes to its layers, and with a random control.

Each forward pass has three copies of the same tokens. The first stays clean, and the second gets the changes, which
may depend on the first. The third is the one that is read. It gets nothing, or the same changes, or changes of the same
norm along a random direction. So all three results are rounded alike, and with a strength of 0 they are equal.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.errors import UserError
from rankwise.lens.changes import BlockOutput, Change, random_direction
from rankwise.lens.decoder import residual_of, with_residual
from rankwise.lens.outcomes import Continuation, NextToken
from rankwise.lens.readout import Lens, Residuals

COPIES = 3
CLEAN, LIVE, READ = range(COPIES)
TOP_TOKENS = 10


class Arm(StrEnum):
    """The three runs of an experiment."""

    BEFORE = "before"
    AFTER = "after"
    CONTROL = "control"


@dataclass(frozen=True)
class ExperimentPlan:
    """A prompt, and the change to make at each of some layers."""

    prompt: list[int]
    changes: Mapping[int, Change]
    named_tokens: list[int]  # that the user has asked about
    seed: int  # of the control's direction


class Experiment:
    def __init__(self, lens: Lens, plan: ExperimentPlan) -> None:
        self.lens = lens
        self.tokens = plan.prompt
        self._plan = plan
        self._decoder = lens.decoder
        self._random = random_direction(self._decoder.width, plan.seed).to(self._decoder.device)

    def continuation(self, arm: Arm, max_tokens: int) -> Continuation:
        """Continue the prompt with the likeliest token each time."""
        logits, cache = self._next_logits(arm, self.tokens, cache=None)
        first_logits = logits
        new_tokens: list[int] = []
        count = min(max_tokens, self.lens.context + 1 - len(self.tokens))
        for step in range(count):
            if step:
                logits, cache = self._next_logits(arm, self.tokens + new_tokens, cache)
            token = int(logits.argmax())
            if token in self.lens.stops:
                break
            new_tokens.append(token)

        top_tokens = first_logits.topk(min(TOP_TOKENS, self.lens.vocab)).indices.tolist()
        return Continuation(
            text=self._decode(new_tokens),
            top=self._describe(top_tokens, first_logits),
            named=self._describe(self._plan.named_tokens, first_logits),
            logits=first_logits,
        )

    def residuals(self, arm: Arm, layers: list[int]) -> Residuals:
        """Return the prompt's residual stream in one of the runs."""
        with self._changing(arm, len(self.tokens)):
            return self.lens.residuals(self.tokens, layers, copies=COPIES)

    def _next_logits(self, arm: Arm, tokens: list[int], cache: Any) -> tuple[Tensor, Any]:
        """Return the logits of the token after `tokens`, on the CPU. `cache` holds all but the last of them."""
        prompt_length = len(self.tokens)
        if cache is not None:
            tokens = tokens[-1:]
            prompt_length = 0
        with self._changing(arm, prompt_length):
            logits, cache = self._decoder.step(self._decoder.batch(tokens, COPIES), cache)
        logits = logits[READ, : self.lens.vocab].float().cpu()
        if logits.isnan().any() or logits.isposinf().any():
            raise self._not_finite_error(arm)
        return logits, cache

    @contextmanager
    def _changing(self, arm: Arm, prompt_length: int) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer, change in self._plan.changes.items():
                hook = partial(self._change_output, arm, change, prompt_length)
                hooks.enter_context(self._decoder.blocks[layer].register_forward_hook(hook))
            yield

    def _change_output(
        self, arm: Arm, change: Change, prompt_length: int, _block: nn.Module, _inputs: Any, output: Any
    ) -> Any:
        residual = residual_of(output)
        copies = residual.to(torch.float32, copy=True)
        added = change(BlockOutput(copies[CLEAN], copies[LIVE], prompt_length))
        copies[LIVE] += added
        if arm is Arm.AFTER:
            copies[READ] += added
        elif arm is Arm.CONTROL:
            copies[READ] += added.norm(dim=-1, keepdim=True) * self._random
        return with_residual(output, copies.to(residual.dtype))

    def _decode(self, new_tokens: list[int]) -> str:
        """Return the text that the tokens add to the prompt. Alone, SentencePiece would drop their first space."""
        decode = partial(self.lens.tokenizer.decode, clean_up_tokenization_spaces=False)
        return decode(self.tokens + new_tokens).removeprefix(decode(self.tokens))

    def _describe(self, tokens: list[int], logits: Tensor) -> list[NextToken]:
        logprobs = logits.log_softmax(0)
        return [
            NextToken(token=self.lens.token_text(token), id=token, logprob=float(logprobs[token])) for token in tokens
        ]

    def _not_finite_error(self, arm: Arm) -> UserError:
        if arm is Arm.BEFORE:
            return self.lens.diverged()
        return UserError(f"After the change, {self.lens.name} gives numbers that are not finite. Lower --strength.")
