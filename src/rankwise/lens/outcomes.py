"""The results of the lens's public functions. This module does not import torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from rankwise.core.console import plural
from rankwise.lens.notebook import Displayable

if TYPE_CHECKING:
    from torch import Tensor

ERRORS_PER_LINE = 6


@dataclass(frozen=True, kw_only=True)
class Fitted:
    """A lens that a fit or a merge has written."""

    path: Path  # of the lens file
    prompts: int
    left_out: list[str]  # the reason for each prompt that gave no Jacobian
    errors: dict[int, float] = field(repr=False)  # the split-half error by layer. Empty if a half has no prompts

    def summary(self) -> str:
        """Return the text that `rankwise lens fit` prints."""
        lines = [f"{self.path}: a lens of {plural(self.prompts, 'prompt')}"]
        if self.left_out:
            lines.append(f"Left out {len(self.left_out):,} more. For example, {self.left_out[0]}.")
        if self.errors:
            lines.append("Split-half error by layer (relative; four times the prompts halve it):")
            cells = [f"{layer:>4}: {error:.3f}" for layer, error in self.errors.items()]
            for first in range(0, len(cells), ERRORS_PER_LINE):
                lines.append(" ".join(cells[first : first + ERRORS_PER_LINE]))
        elif self.prompts < 2:
            lines.append("The split-half error needs two prompts or more.")
        else:
            lines.append("The split-half error needs a checkpoint with both halves, or several files.")
        return "\n".join(lines)


@dataclass(frozen=True, kw_only=True)
class Queued:
    """A fit that was sent to Slurm. In both lists, the array of shards comes first and the merge second."""

    scripts: list[str]
    job_ids: list[str]  # empty for a dry run, and for a fit that had already finished


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What each layer predicts at some positions of a prompt."""

    tokens: list[str]  # of the prompt, at the positions that were read
    layers: list[int]
    logits: "Tensor" = field(repr=False)  # [layer, position, vocabulary]
    model_logits: "Tensor" = field(repr=False)  # [position, vocabulary]
    top: dict[int, list[str]] = field(repr=False)  # by layer, the likeliest token at each position


@dataclass(frozen=True, kw_only=True)
class Grid(Displayable):
    """The likeliest token at each position of a prompt."""

    tokens: list[str]  # of the prompt
    fitted: list[bool]  # whether the fit could score each position
    layers: dict[int, list[str]]
    output: list[str]  # the model's own prediction


@dataclass(frozen=True, kw_only=True)
class Scores:
    """The scores of the Jacobian lens and of the logit lens on an evaluation file."""

    items: int
    intermediates: int
    unscored: list[str]  # the intermediates that are not a single token
    jacobian: dict[int, float]  # pass@k, by k
    logit: dict[int, float]


@dataclass(frozen=True, kw_only=True)
class NextToken:
    """A candidate for the token after the prompt."""

    token: str
    id: int
    logprob: float


@dataclass(frozen=True, kw_only=True)
class Continuation:
    """What the model writes after the prompt."""

    text: str  # with the likeliest token at each step
    top: list[NextToken]
    named: list[NextToken]  # the tokens that the intervention names, however unlikely they are
    logits: "Tensor" = field(repr=False, compare=False)  # [vocabulary], of the next token


@dataclass(frozen=True, kw_only=True)
class Intervention(Displayable):
    """The model's output without a change, with it, and with a random change of the same size."""

    description: str
    layers: list[int]  # that were changed
    before: Continuation
    after: Continuation
    control: Continuation


@dataclass(frozen=True, kw_only=True)
class Part:
    """One token's part in a decomposition."""

    token: str
    id: int
    weight: float  # the factor of the token's lens vector
    size: float  # the norm of that product, as a fraction of the residual's norm


@dataclass(frozen=True, kw_only=True)
class Decomposition(Intervention):
    """The residual at the end of a prompt as a sum of lens vectors, by layer. `after` is the output without them."""

    parts: dict[int, list[Part]]
    explained: dict[int, float]  # the fraction of the residual's squared norm
    control_explained: dict[int, float]  # the same for a random vector
