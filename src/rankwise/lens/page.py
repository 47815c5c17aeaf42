"""A prompt's grid of layers by positions, for a terminal and as one HTML page that needs no network."""

import json
from collections import Counter
from collections.abc import Iterator
from importlib.resources import files as packaged
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rankwise.core import files
from rankwise.errors import UserError
from rankwise.lens.outcomes import Grid
from rankwise.lens.readout import Lens

MOST_POSITIONS = 512
TOP = 5
MOST_SHARED_RANKS = 1_500_000  # about 8 MB, for following a pinned token to other positions than its own
LOGITS_AT_ONCE = 2**26


def show(lens: Lens, tokens: list[int], layers: list[int], html: Path | None) -> Grid:
    if len(tokens) > MOST_POSITIONS:
        raise UserError(f"The prompt has {len(tokens):,} tokens, and a grid takes {MOST_POSITIONS}. Shorten it.")
    if html:
        files.check_page(html, "--html")
    layers = [layer for layer in layers if layer != lens.last_layer]  # some lenses have the identity there
    if not layers:
        raise UserError(f"Layer {lens.last_layer} is the model's own output. Give --layers below it.")
    carried, plain, last = lens.residuals(tokens, layers)
    # [position, (lens, layer), width]: the Jacobian lens, then the logit lens, each ending with the model's output.
    cells = torch.cat([carried, last[None], plain, last[None]]).transpose(0, 1)
    rows = len(layers) + 1
    best = [logits.softmax(-1).topk(min(TOP, lens.vocab)) for logits in _columns(lens, cells)]
    top = torch.stack([each.indices for each in best])
    fitted = [position in lens.fitted for position in range(len(tokens))]
    heading = list(_heading(lens, tokens))
    if html:
        content = {
            "model": lens.name,
            "prompts": lens.prompts,
            "layers": [*layers, lens.last_layer],
            "tokens": heading,
            "fitted": fitted,
            "top": top.tolist(),
            "permille": [(1000 * each.values).round().int().tolist() for each in best],
            "ranks": _ranks(lens, cells, top),
            "words": {token: lens.spell(token) for token in top.unique().tolist()},
        }
        _write(html, content)
    *said, output = ([lens.spell(token) for token in row] for row in top[:, :rows, 0].T.tolist())
    return Grid(tokens=heading, fitted=fitted, layers=dict(zip(layers, said, strict=True)), output=output)


def _heading(lens: Lens, tokens: list[int]) -> Iterator[str]:
    """A character that takes several tokens stands at the last of them, and an ellipsis at the others."""
    pending: list[int] = []
    for token in tokens:
        pending.append(token)
        text = lens.tokenizer.decode(pending)
        if text.endswith("\ufffd") and len(pending) < 8:
            yield "…"
        else:
            yield text if pending[1:] else lens.spell(token)
            pending = []


def _columns(lens: Lens, cells: Tensor) -> Iterator[Tensor]:
    """Each position's logits. All of them at once could take tens of gigabytes."""
    for some in cells.split(max(1, LOGITS_AT_ONCE // (cells.shape[1] * lens.vocab))):
        yield from lens.logits(some)


def _ranks(lens: Lens, cells: Tensor, top: Tensor) -> list[dict[int, list[int]]]:
    """By position, the ranks down the layers of its own top tokens, and of those that lead most cells anywhere."""
    leaders = Counter(top[:, :, 0].flatten().tolist()).most_common(MOST_SHARED_RANKS // top[:, :, 0].numel())
    columns = []
    for own, logits in zip(top, _columns(lens, cells), strict=True):
        tokens = sorted({*own.flatten().tolist(), *(token for token, _ in leaders)})
        ranks = [len(row) + 1 - np.sort(row).searchsorted(row[tokens], "right") for row in logits.numpy()]
        columns.append(dict(zip(tokens, np.transpose(ranks).tolist(), strict=True)))
    return columns


def _write(path: Path, content: dict[str, Any]) -> None:
    # Without a "<", nothing in the data can end its script element or open a comment.
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomic(path, (packaged("rankwise.lens") / "page.html").read_text("utf-8").replace("__DATA__", data))
