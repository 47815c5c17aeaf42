"""The sum of the prompts' Jacobians: adding to it, recording what it was made from, and estimating its error."""

import math
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor

from rankwise.core.units import format_ranges
from rankwise.errors import UserError
from rankwise.lens.prompts import Prompt
from rankwise.lens.token_text import format_words

Matrices = dict[int, Tensor]  # by source layer

# Two sums may be added only if these settings agree. Each has the words that name it in a message.
SETTINGS = {
    "d_model": "a width of",
    "target_layer": "--target-layer",
    "source_layers": "--layers",
    "scored": "scored positions in",
    "skip_first": "--skip-first",
    "max_seq_len": "--max-seq-len",
    "response_window_len": "--response-window-len",
    "tokenizer": "the tokenizer",
    "chat_template": "the chat template",
}
MIN_PROMPTS_PER_HALF = 2  # with one, the split-half error is too noisy to end a fit on


class ScoredPart(StrEnum):
    """Which tokens a fit scores. Files store the value as the setting "scored"."""

    TEXT = "plain text"
    PROMPTS = "prompts"
    RESPONSES = "responses"
    SAMPLED_RESPONSES = "sampled responses"


class FitInput(BaseModel):
    """The model or a corpus of a fit."""

    name: str
    fingerprint: str


class OriginMismatch(NamedTuple):
    """A setting in which two fits differ, described for each of them."""

    first: str
    second: str


class Origin(BaseModel):
    """What a sum was made from. For a file of the reference library, only some of the settings are known."""

    model: FitInput | None = None
    corpora: list[FitInput] = []
    settings: dict[str, Any] = {}  # the keys are those of SETTINGS, and "tokens" for a fit with --tokens

    @property
    def tokens(self) -> dict[int, str]:
        """The text of each token of --tokens by its id, in the order of the rows. It is empty for a full lens."""
        return dict(self.settings.get("tokens", []))

    def find_mismatch(self, other: "Origin") -> OriginMismatch | None:
        """Return the first difference that forbids adding the two sums."""
        if self.model and other.model and self.model.fingerprint != other.model.fingerprint:
            return OriginMismatch(_describe_model(self.model), _describe_model(other.model))
        for key in SETTINGS:
            is_known = key in self.settings and key in other.settings
            if is_known and self.settings[key] != other.settings[key]:
                return OriginMismatch(self._describe_setting(key), other._describe_setting(key))
        if self.settings and other.settings and self.tokens.keys() != other.tokens.keys():
            return OriginMismatch(self._describe_tokens(), other._describe_tokens())
        return None

    def combine(self, other: "Origin") -> "Origin":
        """Return the origin of the two sums added together."""
        corpora = {corpus.fingerprint: corpus for corpus in [*other.corpora, *self.corpora]}
        return Origin(
            model=self.model or other.model, corpora=list(corpora.values()), settings=other.settings | self.settings
        )

    def _describe_tokens(self) -> str:
        if not self.tokens:
            return "all tokens"
        return f"--tokens {format_words(self.tokens.values())}"

    def _describe_setting(self, key: str) -> str:
        value = self.settings[key]
        if isinstance(value, list):
            value = format_ranges(value)
        return f"{SETTINGS[key]} {value}"


@dataclass
class JacobianSums:
    """The state of a fit. The lens is `total / count`."""

    origin: Origin
    total: Matrices = field(default_factory=dict)  # empty until there is a prompt
    count: int = 0
    half: Matrices = field(default_factory=dict)  # the part of `total` that comes from the prompts of half 1
    half_count: int = 0
    prompts: dict[str, Prompt] = field(default_factory=dict)  # by id. The reference library's files list none
    rejected: dict[str, str] = field(default_factory=dict)  # by id, why a prompt is not in the sum
    imported: list[str] = field(default_factory=list)  # a hash of each file of the reference library in the sum

    @property
    def done_ids(self) -> set[str]:
        """The ids of the prompts that need no more work."""
        return self.prompts.keys() | self.rejected.keys()

    @property
    def dtypes(self) -> Counter[str]:
        """How many prompts were computed in each dtype."""
        return Counter(prompt.dtype for prompt in self.prompts.values() if prompt.dtype)

    def add_prompt(self, prompt: Prompt, jacobians: Tensor) -> None:
        """Add a prompt's Jacobians [source layer, row, width], or reject the prompt if they are not finite."""
        matrices = dict(zip(self.origin.settings["source_layers"], jacobians, strict=True))
        if prompt.half:
            was_added = self._try_to_add(matrices, 1, half=matrices, half_count=1)
        else:
            was_added = self._try_to_add(matrices, 1, half={}, half_count=0)
        if was_added:
            self.prompts[prompt.id] = prompt
        else:
            self.rejected[prompt.id] = f"the Jacobian of {prompt.record} is not finite"

    def add_sums(self, other: "JacobianSums", *, other_name: str, own_name: str) -> None:
        """Add another fit to this one. The names are for error messages."""
        self._check_can_add(other, other_name, own_name)
        half = other.half
        half_count = other.half_count
        if not other._knows_its_halves():  # all of it goes to the half that is smaller so far
            half_count = 0
            if 2 * self.half_count < self.count:
                half = other.total
                half_count = other.count
        if not self._try_to_add(other.total, other.count, half, half_count):
            raise UserError(f"Adding {other_name} takes the sum beyond the range of fp32. Leave it out.")

        self.origin = self.origin.combine(other.origin)
        self.prompts |= other.prompts
        rejected = self.rejected | other.rejected
        self.rejected = {prompt_id: reason for prompt_id, reason in rejected.items() if prompt_id not in self.prompts}
        self.imported += other.imported

    def errors(self) -> dict[int, float]:
        """Estimate, by layer, the mean's relative distance from the mean of an endless corpus.

        With a and b prompts in the halves, the gap between their means has (a + b)² / ab times the variance of the
        mean. The result is empty if a half has no prompts.
        """
        a = self.half_count
        b = self.count - self.half_count
        if not a or not b:
            return {}
        errors = {}
        for layer in self.total:
            total = self.total[layer].double()
            half = self.half[layer].double()
            gap = (half / a - (total - half) / b).norm()
            errors[layer] = float(gap * math.sqrt(a * b) / total.norm().clamp(min=1e-300))
        return errors

    def meets_error_goal(self, goal: float | None) -> bool:
        """Check whether every layer's error is at most `goal`, which is the value of --until-error."""
        if goal is None:
            return False
        if min(self.half_count, self.count - self.half_count) < MIN_PROMPTS_PER_HALF:
            return False
        return max(self.errors().values()) <= goal

    def _knows_its_halves(self) -> bool:
        """Check for one of our checkpoints, the only files that store the halves and the prompts' tokens."""
        return bool(self.half) or any(prompt.tokens for prompt in self.prompts.values())

    def _check_can_add(self, other: "JacobianSums", other_name: str, own_name: str) -> None:
        mismatch = self.origin.find_mismatch(other.origin)
        if mismatch:
            raise UserError(
                f"{other_name} was fitted with {mismatch.second}, and {own_name} with {mismatch.first}. "
                "Their mean would be neither lens. Merge only fits of one model with the same settings."
            )
        shared = [self.prompts[prompt_id].record for prompt_id in other.prompts if prompt_id in self.prompts]
        if shared:
            overlap = f"{len(shared)} of the same prompts, such as {shared[0]}"
        elif set(self.imported) & set(other.imported):
            overlap = "the same fit"
        else:
            return
        raise UserError(
            f"{other_name} and {own_name} hold {overlap}, which would count twice. "
            "Leave one out, or fit with one --seed and with --offset values that do not overlap."
        )

    def _try_to_add(self, total: Matrices, count: int, half: Matrices, half_count: int) -> bool:
        """Add everything and return True, or add nothing and return False if a sum would not be finite."""
        if not _sum_is_finite(self.total, total) or not _sum_is_finite(self.half, half):
            return False
        _add_in_place(self.total, total)
        _add_in_place(self.half, half)
        self.count += count
        self.half_count += half_count
        return True


def _sum_is_finite(sums: Matrices, added: Matrices) -> bool:
    return all(torch.isfinite(sums.get(layer, 0) + matrix).all() for layer, matrix in added.items())


def _add_in_place(sums: Matrices, added: Matrices) -> None:
    for layer, matrix in added.items():
        if layer in sums:
            sums[layer].add_(matrix)
        else:
            sums[layer] = matrix.clone()


def _describe_model(model: FitInput) -> str:
    return f"the model {model.name} (weights and config {model.fingerprint[:8]})"
