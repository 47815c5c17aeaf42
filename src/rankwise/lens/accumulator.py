"""The sum of some prompts' Jacobians, with what it was made from; adding to it, and how far to trust its mean."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from rankwise.errors import UserError
from rankwise.lens.prompts import Prompt

Matrices = dict[int, Tensor]
# The settings that make two sums different quantities, and how a user knows them.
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


class Named(BaseModel):
    name: str
    fingerprint: str


class Origin(BaseModel):
    """Of a file from the reference library, only some settings are known."""

    model: Named | None = None
    corpora: list[Named] = []
    settings: dict[str, Any] = {}

    def difference(self, other: "Origin") -> tuple[str, str] | None:
        """The first thing that forbids adding the two, as said of each."""
        if self.model and other.model and self.model.fingerprint != other.model.fingerprint:
            models = (self.model, other.model)
            ours, theirs = (f"the model {each.name} (weights and config {each.fingerprint[:8]})" for each in models)
            return ours, theirs
        for key, words in SETTINGS.items():
            if key in self.settings and key in other.settings and self.settings[key] != other.settings[key]:
                return f"{words} {spell(self.settings[key])}", f"{words} {spell(other.settings[key])}"
        return None


@dataclass
class JacobianSums:
    origin: Origin
    total: Matrices = field(default_factory=dict)  # empty until there is a prompt
    count: int = 0
    half: Matrices = field(default_factory=dict)  # the part of `total` from the prompts of half 1
    half_count: int = 0
    prompts: dict[str, Prompt] = field(default_factory=dict)  # by id; those of the reference's files are unknown
    rejected: dict[str, str] = field(default_factory=dict)  # ids, and why they are not in the sum
    imported: list[str] = field(default_factory=list)  # a hash of each of the reference's files that went in

    @property
    def settled(self) -> set[str]:
        """The prompts that need no more work."""
        return self.prompts.keys() | self.rejected.keys()

    @property
    def dtypes(self) -> Counter[str]:
        """How many prompts were computed in each."""
        return Counter(prompt.dtype for prompt in self.prompts.values() if prompt.dtype)

    def add_prompt(self, prompt: Prompt, jacobians: Tensor) -> None:
        matrices = dict(zip(self.origin.settings["source_layers"], jacobians, strict=True))
        if self._add(matrices, 1, matrices if prompt.half else {}, prompt.half):
            self.prompts[prompt.id] = prompt
        else:
            self.rejected[prompt.id] = f"the Jacobian of {prompt.record} is not finite"

    def absorb(self, other: "JacobianSums", name: str, earlier: str) -> None:
        """`name` is the other's in a message, and `earlier` this one's."""
        if difference := self.origin.difference(other.origin):
            raise UserError(
                f"{name} was fitted with {difference[1]}, and {earlier} with {difference[0]}. "
                "Their mean would be neither lens; merge only fits of one model with the same settings."
            )
        shared = [self.prompts[key].record for key in other.prompts if key in self.prompts]
        if shared or set(self.imported) & set(other.imported):
            what = f"{len(shared)} of the same prompts, such as {shared[0]}" if shared else "the same fit"
            raise UserError(
                f"{name} and {earlier} hold {what}, which would count twice. "
                "Leave one out, or fit with one --seed and with --offset values that do not overlap."
            )
        half, half_count = other.half, other.half_count
        if not half and not any(prompt.tokens for prompt in other.prompts.values()):  # it was never split
            half, half_count = (other.total, other.count) if 2 * self.half_count < self.count else ({}, 0)
        if not self._add(other.total, other.count, half, half_count):
            raise UserError(f"Adding {name} takes the sum beyond the range of fp32. Leave it out.")
        corpora = {corpus.fingerprint: corpus for corpus in [*other.origin.corpora, *self.origin.corpora]}
        settings = other.origin.settings | self.origin.settings
        self.origin = Origin(
            model=self.origin.model or other.origin.model, corpora=[*corpora.values()], settings=settings
        )
        self.prompts |= other.prompts
        self.rejected = {key: why for key, why in (self.rejected | other.rejected).items() if key not in self.prompts}
        self.imported += other.imported

    def errors(self) -> dict[int, float]:
        """By layer, the mean's relative distance from that of an endless corpus. Empty if a half has no prompts.

        With a and b prompts in the halves, the gap between their means has a variance (a + b)² / ab times the mean's.
        """
        one, other = self.half_count, self.count - self.half_count
        errors = {}
        for layer, total in self.total.items() if one and other else ():
            total, half = total.double(), self.half[layer].double()
            gap = (half / one - (total - half) / other).norm()
            errors[layer] = float(gap * math.sqrt(one * other) / total.norm().clamp(min=1e-300))
        return errors

    def is_enough(self, error: float | None) -> bool:
        """A half of one prompt says too little to stop on."""
        sizable = min(self.half_count, self.count - self.half_count) >= 2
        return error is not None and sizable and max(self.errors().values()) <= error

    def _add(self, total: Matrices, count: int, half: Matrices, half_count: int) -> bool:
        """All of it, or nothing if a sum would not be finite."""
        pairs = ((self.total, total), (self.half, half))
        if not all(torch.isfinite(ours.get(key, 0) + more[key]).all() for ours, more in pairs for key in more):
            return False
        for ours, more in pairs:
            for layer, matrix in more.items():
                ours[layer] = ours[layer].add_(matrix) if layer in ours else matrix.clone()
        self.count += count
        self.half_count += half_count
        return True


def spell(value: Any) -> str:
    """A run of layers as 0-28."""
    if isinstance(value, list) and len(value) > 2 and value == list(range(value[0], value[-1] + 1)):
        return f"{value[0]}-{value[-1]}"
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
