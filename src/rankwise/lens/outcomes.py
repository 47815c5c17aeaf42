"""What the lens's public functions return. Nothing here imports torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Fitted:
    path: Path  # of the lens
    prompts: int
    left_out: list[str]  # why, for each prompt that gave no Jacobian
    errors: dict[int, float] = field(repr=False)  # split-half, by layer; empty while a half has no prompts

    def summary(self) -> str:
        lines = [f"{self.path}: a lens of {self.prompts:,} prompt{'s' * (self.prompts != 1)}"]
        if self.left_out:
            lines.append(f"Left out {len(self.left_out):,} more; for one, {self.left_out[0]}.")
        if not self.errors:
            needs = "two prompts or more" if self.prompts < 2 else "a checkpoint with both halves, or several files"
            return "\n".join([*lines, f"The split-half error needs {needs}."])
        lines.append("Split-half error by layer (relative; four times the prompts halve it):")
        cells = [f"{layer:>4}: {error:.3f}" for layer, error in self.errors.items()]
        return "\n".join(lines + [" ".join(cells[first : first + 6]) for first in range(0, len(cells), 6)])


@dataclass(frozen=True, kw_only=True)
class Queued:
    scripts: list[str]  # of the shards' array, and of the merge
    job_ids: list[str]  # likewise; empty for a dry run, and for a fit that had already finished


@dataclass(frozen=True, kw_only=True)
class Reading:
    tokens: list[str]  # of the prompt, at the positions that were read
    layers: list[int]
    logits: "Tensor" = field(repr=False)  # [layer, position, vocabulary]
    model_logits: "Tensor" = field(repr=False)  # [position, vocabulary]
    top: dict[int, list[str]] = field(repr=False)  # by layer, the likeliest token at each position


@dataclass(frozen=True, kw_only=True)
class Grid:
    """The likeliest token at each position."""

    tokens: list[str]  # of the prompt
    fitted: list[bool]
    layers: dict[int, list[str]]
    output: list[str]  # the model's own


@dataclass(frozen=True, kw_only=True)
class Scores:
    items: int
    intermediates: int
    unscored: list[str]  # intermediates that no single token spells
    jacobian: dict[int, float]  # pass@k, by k
    logit: dict[int, float]
