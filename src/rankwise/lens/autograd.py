"""The general path: one prompt's Jacobians by autograd, for any decoder.

The prompt is copied once for each row in a batch. Copy b gets a one-hot cotangent for its row at every scored position,
so one backward pass gives a batch of rows of every layer's matrix, and width / batch passes give them all.
With a token's row of the output matrix as the cotangent, the result is that token's lens vector.
"""

import torch
from torch import Tensor

from rankwise.lens.decoder import Decoder, Rows
from rankwise.lens.window import Layers, OnProgress, ScoredWindow


def jacobians(
    decoder: Decoder, window: ScoredWindow, layers: Layers, rows: Rows, batch: int, on_progress: OnProgress
) -> Tensor:
    """Return these rows of the Jacobians, as [source layer, row, width] in fp32. Compute `batch` rows at a time."""
    batch = min(batch, len(rows))
    outputs = _trace(decoder, window, layers, batch)
    target = outputs[layers.target]
    sources = [outputs[layer] for layer in layers.sources]
    scored = slice(window.start, -1)
    result = torch.empty(len(sources), len(rows), decoder.width, device=decoder.device)
    for first in range(0, len(rows), batch):
        batch_rows = decoder.cotangents(rows[first : first + batch])
        copies = len(batch_rows)
        cotangent = torch.zeros_like(target)
        cotangent[:copies, scored] = batch_rows[:, None]
        gradients = torch.autograd.grad(target, sources, cotangent, retain_graph=True)
        for matrix, gradient in zip(result, gradients, strict=True):
            matrix[first : first + batch] = gradient[:copies, scored].mean(1, dtype=torch.float32)
        del gradients  # or they would take memory during the next backward pass
        on_progress((first + copies) / len(rows))
    return result


def bytes_per_row(decoder: Decoder, window: ScoredWindow, layers: Layers) -> int:
    """Estimate the memory for one more copy of the prompt, from what autograd saves for a single copy."""
    weight_addresses = {weight.untyped_storage().data_ptr() for weight in decoder.model.parameters()}
    saved: dict[int, Tensor] = {}

    def record(tensor: Tensor) -> None:
        address = tensor.untyped_storage().data_ptr()
        if address not in weight_addresses:
            saved[address] = tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda nothing: nothing):
        output = _trace(decoder, window, layers, 1)[layers.target]
    graph = sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
    blocks = layers.target - layers.sources[0]
    workspace = 2 * graph // blocks  # the backward pass needs about as much as two blocks save
    outputs_and_gradients = 2 * len(layers.sources) * output.nbytes
    return graph + workspace + outputs_and_gradients


def _trace(decoder: Decoder, window: ScoredWindow, layers: Layers, copies: int) -> dict[int, Tensor]:
    """Run the forward pass on copies of the prompt, and return the outputs of the sources and the target."""
    tokens = decoder.batch(window.tokens, copies)
    return decoder.residuals(tokens, [*layers.sources, layers.target], traced=True)
