"""A prompt's grid of layers by positions, as data for the terminal and as one HTML page that needs no network."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rankwise.core import files
from rankwise.errors import UserError
from rankwise.lens.experiment import Arm, Experiment, ExperimentPlan
from rankwise.lens.outcomes import Grid
from rankwise.lens.readout import Lens, Residuals
from rankwise.lens.token_text import prompt_labels

MAX_POSITIONS = 512
MAX_COMPARED_POSITIONS = 128  # three runs make the page up to nine times as large
TOKENS_PER_CELL = 5
MAX_SHARED_RANKS = 1_500_000  # about 8 MB of the page. They let a pinned token be followed to other positions
MAX_LOGITS_AT_ONCE = 2**26


@dataclass(frozen=True)
class Cells:
    """The cells of a page. Each run has the rows of the Jacobian lens, the output, the logit lens and the output."""

    residuals: Tensor  # [position, row, width]
    top_tokens: Tensor  # [position, row, rank]
    top_probabilities: Tensor


def show(lens: Lens, tokens: list[int], layers: list[int], html: Path | None) -> Grid:
    """Return the top token of each layer at each position. With `html`, also write the page."""
    if len(tokens) > MAX_POSITIONS:
        raise UserError(f"The prompt has {len(tokens):,} tokens, but a grid shows at most {MAX_POSITIONS}. Shorten it.")
    if html:
        files.check_page(html, "--html")
    layers = _below_output(lens, layers)
    if not layers:
        raise UserError(f"Layer {lens.last_layer} is the model's own output. Give --layers below it.")

    cells = _read_cells(lens, [lens.residuals(tokens, layers)])

    def row_text(row: int) -> list[str]:
        return [lens.token_text(token) for token in cells.top_tokens[:, row, 0].tolist()]

    grid = Grid(
        tokens=prompt_labels(lens.tokenizer, tokens),
        fitted=_mark_fitted(lens, tokens),
        layers={layer: row_text(row) for row, layer in enumerate(layers)},
        output=row_text(len(layers)),
    )
    if html:
        write(html, _render(lens, tokens, layers, cells))
    grid.offer_page(lens, partial(_read_and_render, tokens=tokens, layers=layers))
    return grid


def can_compare(lens: Lens, tokens: list[int]) -> bool:
    """Check whether there can be a page of an intervention on this prompt."""
    return lens.is_full and len(tokens) <= MAX_COMPARED_POSITIONS


def check_comparison(lens: Lens, tokens: list[int]) -> None:
    """Refuse --html if there can be no page of an intervention on this prompt."""
    lens.check_full()
    if not can_compare(lens, tokens):
        raise UserError(
            f"The prompt has {len(tokens):,} tokens, but the page of an intervention shows at most "
            f"{MAX_COMPARED_POSITIONS}. Shorten it, or leave --html out."
        )


def compare(lens: Lens, plan: ExperimentPlan, description: str, texts: dict[Arm, str]) -> str:
    """Return a page with an intervention beside the clean run. `texts` has what the model wrote in each run."""
    layers = _below_output(lens, list(lens.matrices)) or [lens.last_layer]
    experiment = Experiment(lens, plan)
    cells = _read_cells(lens, [experiment.residuals(arm, layers) for arm in Arm])
    intervention = {
        "description": description,
        "layers": list(plan.changes),
        "texts": [texts[arm] for arm in Arm],
        "named": plan.named_tokens,
    }
    return _render(lens, plan.prompt, layers, cells, intervention)


def write(path: Path, page: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomic(path, page)


def _below_output(lens: Lens, layers: list[int]) -> list[int]:
    return [layer for layer in layers if layer != lens.last_layer]  # some lenses have the identity there


def _mark_fitted(lens: Lens, tokens: list[int]) -> list[bool]:
    return [position in lens.fitted_positions for position in range(len(tokens))]


def _read_and_render(lens: Lens, tokens: list[int], layers: list[int]) -> str:
    return _render(lens, tokens, layers, _read_cells(lens, [lens.residuals(tokens, layers)]))


def _render(
    lens: Lens, tokens: list[int], layers: list[int], cells: Cells, intervention: dict[str, Any] | None = None
) -> str:
    named_tokens = intervention["named"] if intervention else []
    shown_tokens = {*cells.top_tokens.unique().tolist(), *named_tokens}
    content = {
        "model": lens.name,
        "prompts": lens.prompts,
        "layers": [*layers, lens.last_layer],
        "tokens": prompt_labels(lens.tokenizer, tokens),
        "fitted": _mark_fitted(lens, tokens),
        "unfitted": lens.explain_unfitted().replace("`", ""),
        "top": cells.top_tokens.tolist(),
        "permille": (1000 * cells.top_probabilities).round().int().tolist(),
        "ranks": _find_ranks(lens, cells, named_tokens),
        "words": {token: lens.token_text(token) for token in sorted(shown_tokens)},
        "intervention": intervention,
    }
    # Without a "<", nothing in the data can end its script element or open a comment.
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    template = (resources.files("rankwise.lens") / "page.html").read_text("utf-8")
    return template.replace("__DATA__", data)


def _logits_by_position(lens: Lens, residuals: Tensor) -> Iterator[Tensor]:
    """Yield the logits [row, vocabulary] of each position. All of them at once could take tens of gigabytes."""
    logits_per_position = residuals.shape[1] * lens.vocab
    for chunk in residuals.split(max(1, MAX_LOGITS_AT_ONCE // logits_per_position)):
        yield from lens.logits(chunk)


def _read_cells(lens: Lens, runs: list[Residuals]) -> Cells:
    """Find each cell's likeliest tokens and their probabilities."""
    rows = []
    for run in runs:
        rows += [run.jacobian, run.final[None], run.plain, run.final[None]]
    residuals = torch.cat(rows).transpose(0, 1)

    count = min(TOKENS_PER_CELL, lens.vocab)
    tokens = []
    probabilities = []
    for logits in _logits_by_position(lens, residuals):
        best = logits.softmax(-1).topk(count)
        tokens.append(best.indices)
        probabilities.append(best.values)
    return Cells(residuals, torch.stack(tokens), torch.stack(probabilities))


def _find_ranks(lens: Lens, cells: Cells, named_tokens: list[int]) -> list[dict[int, list[int]]]:
    """Return, for each position, the rank in every row of the tokens that a user can pin.

    These are the position's own top tokens, `named_tokens`, and the tokens that come first in the most cells.
    """
    winners = cells.top_tokens[:, :, 0].flatten().tolist()
    frequent = Counter(winners).most_common(MAX_SHARED_RANKS // len(winners))
    shared_tokens = {token for token, _ in frequent}.union(named_tokens)

    positions = []
    for own_tokens, logits in zip(cells.top_tokens, _logits_by_position(lens, cells.residuals), strict=True):
        tokens = sorted(shared_tokens.union(own_tokens.flatten().tolist()))
        ranks_by_row = []
        for row in logits.numpy():
            not_higher = np.sort(row).searchsorted(row[tokens], "right")
            ranks_by_row.append(len(row) - not_higher + 1)
        ranks_by_token = np.transpose(ranks_by_row).tolist()
        positions.append(dict(zip(tokens, ranks_by_token, strict=True)))
    return positions
