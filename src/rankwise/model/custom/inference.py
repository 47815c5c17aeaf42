"""Runs a user's own model for inference, with the same call as one of transformers' models."""

import sys
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rankwise.core.console import log
from rankwise.errors import UserError, first_line
from rankwise.model.custom.wrapper import logits_of

PROBE_TOKENS = 3
PROBE_TOLERANCE = 1e-2  # relative to the size of the logits. It allows for any rounding


class Output(NamedTuple):
    logits: Tensor


class OwnModel(nn.Module):
    """A user's own model, which has no KV cache. Its logits may have more columns than `vocab`."""

    def __init__(self, module: nn.Module, identity: dict[str, Any], stops: list[int]) -> None:
        """Wrap `module`. `identity` has the hashes of its code, and its `arguments`."""
        super().__init__()
        self.module = module.eval().requires_grad_(False)
        self.identity = identity
        self.vocab: int = identity["arguments"]["vocab"]
        self.stops = stops
        self.seq_len: int = identity["arguments"]["seq_len"]
        self._min_length = 0 if self._takes_short_inputs() else self.seq_len

    def forward(self, ids: Tensor, **_: Any) -> Output:
        length = ids.shape[1]
        padding = max(0, self._min_length - length)  # a causal model's logits do not depend on later tokens
        return Output(self._run(F.pad(ids, (0, padding)))[:, :length])

    def sample_ids(self) -> Tensor:
        """Return the same two sequences of random ids every time, as long as those of training."""
        return torch.randint(self.vocab, (2, self.seq_len), generator=torch.Generator().manual_seed(0))

    def _run(self, ids: Tensor) -> Tensor:
        try:
            with redirect_stdout(sys.stderr):  # the standard output is for the command's result
                return logits_of(self.module(ids))
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # the user's code may raise anything
            log.debug("The model's traceback:", exc_info=True)
            raise UserError(
                f"{type(self.module).__name__} failed on ids of the shape {list(ids.shape)} on {ids.device} "
                f"({type(error).__name__}: {first_line(error):.200}). Add --verbose to see the line."
            ) from error

    @torch.no_grad()
    def _takes_short_inputs(self) -> bool:
        """Check whether the start of a sequence gets the same logits alone. Training gave the model only one length."""
        ids = self.sample_ids()[:1]
        expected = self._run(ids)[:, :PROBE_TOKENS]
        try:
            results = [self._run(ids[:, :length]) for length in (1, PROBE_TOKENS)]
        except UserError:
            return False
        return all(_is_start_of(logits, expected) for logits in results)


def _is_start_of(logits: Tensor, expected: Tensor) -> bool:
    start = expected[:, : logits.shape[1]]
    return logits.shape == start.shape and bool((logits - start).norm() <= PROBE_TOLERANCE * start.norm())
