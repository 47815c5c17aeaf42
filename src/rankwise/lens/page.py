"""A prompt's grid of layers by positions, as data for the terminal and as one HTML page that needs no network."""

import json
from collections import Counter
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rankwise.core import files
from rankwise.errors import UserError
from rankwise.lens.outcomes import Grid
from rankwise.lens.readout import Lens
from rankwise.lens.token_text import prompt_labels

MAX_POSITIONS = 512
TOKENS_PER_CELL = 5
MAX_SHARED_RANKS = 1_500_000  # about 8 MB of the page. They let a pinned token be followed to other positions
MAX_LOGITS_AT_ONCE = 2**26


def show(lens: Lens, tokens: list[int], layers: list[int], html: Path | None) -> Grid:
    """Return the top token of each layer at each position. With `html`, also write the page."""
    if len(tokens) > MAX_POSITIONS:
        raise UserError(f"The prompt has {len(tokens):,} tokens, but a grid shows at most {MAX_POSITIONS}. Shorten it.")
    if html:
        files.check_page(html, "--html")
    layers = [layer for layer in layers if layer != lens.last_layer]  # some lenses have the identity there
    if not layers:
        raise UserError(f"Layer {lens.last_layer} is the model's own output. Give --layers below it.")

    residuals = lens.residuals(tokens, layers)
    final = residuals.final[None]
    # [position, row, width]. The rows are the Jacobian lens and then the logit lens, each ending with the output.
    cells = torch.cat([residuals.jacobian, final, residuals.plain, final]).transpose(0, 1)
    top_tokens, top_probabilities = _find_top_tokens(lens, cells)

    def row_text(row: int) -> list[str]:
        return [lens.token_text(token) for token in top_tokens[:, row, 0].tolist()]

    grid = Grid(
        tokens=prompt_labels(lens.tokenizer, tokens),
        fitted=[position in lens.fitted_positions for position in range(len(tokens))],
        layers={layer: row_text(row) for row, layer in enumerate(layers)},
        output=row_text(len(layers)),
    )
    if html:
        content = {
            "model": lens.name,
            "prompts": lens.prompts,
            "layers": [*layers, lens.last_layer],
            "tokens": grid.tokens,
            "fitted": grid.fitted,
            "top": top_tokens.tolist(),
            "permille": (1000 * top_probabilities).round().int().tolist(),
            "ranks": _find_ranks(lens, cells, top_tokens),
            "words": {token: lens.token_text(token) for token in top_tokens.unique().tolist()},
        }
        _write_page(html, content)
    return grid


def _logits_by_position(lens: Lens, cells: Tensor) -> Iterator[Tensor]:
    """Yield the logits [row, vocabulary] of each position. All of them at once could take tens of gigabytes."""
    logits_per_position = cells.shape[1] * lens.vocab
    for chunk in cells.split(max(1, MAX_LOGITS_AT_ONCE // logits_per_position)):
        yield from lens.logits(chunk)


def _find_top_tokens(lens: Lens, cells: Tensor) -> tuple[Tensor, Tensor]:
    """Return each cell's likeliest tokens and their probabilities, both as [position, row, rank]."""
    count = min(TOKENS_PER_CELL, lens.vocab)
    tokens = []
    probabilities = []
    for logits in _logits_by_position(lens, cells):
        best = logits.softmax(-1).topk(count)
        tokens.append(best.indices)
        probabilities.append(best.values)
    return torch.stack(tokens), torch.stack(probabilities)


def _find_ranks(lens: Lens, cells: Tensor, top_tokens: Tensor) -> list[dict[int, list[int]]]:
    """Return, for each position, the rank in every row of the tokens that a user can pin.

    These are the position's own top tokens, and the tokens that come first in the most cells of the whole grid.
    """
    winners = top_tokens[:, :, 0].flatten().tolist()
    frequent = Counter(winners).most_common(MAX_SHARED_RANKS // len(winners))
    shared_tokens = {token for token, _ in frequent}

    positions = []
    for own_tokens, logits in zip(top_tokens, _logits_by_position(lens, cells), strict=True):
        tokens = sorted(shared_tokens.union(own_tokens.flatten().tolist()))
        ranks_by_row = []
        for row in logits.numpy():
            not_higher = np.sort(row).searchsorted(row[tokens], "right")
            ranks_by_row.append(len(row) - not_higher + 1)
        ranks_by_token = np.transpose(ranks_by_row).tolist()
        positions.append(dict(zip(tokens, ranks_by_token, strict=True)))
    return positions


def _write_page(path: Path, content: dict[str, Any]) -> None:
    # Without a "<", nothing in the data can end its script element or open a comment.
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    template = (resources.files("rankwise.lens") / "page.html").read_text("utf-8")
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomic(path, template.replace("__DATA__", data))
