"""One prompt's Jacobians by autograd, for any decoder.

The prompt is copied once for each row in a batch. Copy b gets a one-hot cotangent for its row at every scored position,
so one backward pass gives a batch of rows of every layer's matrix, and width / batch passes give them all.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rankwise.lens.decoder import Decoder
from rankwise.lens.window import Layers, Tick, Window


def jacobians(decoder: Decoder, window: Window, layers: Layers, rows: Sequence[int], batch: int, tick: Tick) -> Tensor:
    """[source layer, row, width], in fp32."""
    batch = min(batch, len(rows))
    outputs = _trace(decoder, window, layers, batch)
    target, sources = outputs[layers.target], [outputs[layer] for layer in layers.sources]
    result = torch.empty(len(sources), len(rows), decoder.width, device=decoder.device)
    for first in range(0, len(rows), batch):
        some = list(rows[first : first + batch])
        cotangent = torch.zeros_like(target)
        cotangent[list(range(len(some))), window.start : -1, some] = 1
        for matrix, gradient in zip(result, torch.autograd.grad(target, sources, cotangent, True), strict=True):
            matrix[first : first + batch] = gradient[: len(some), window.start : -1].mean(1, dtype=torch.float32)
        tick((first + len(some)) / len(rows))
    return result


def bytes_per_row(decoder: Decoder, window: Window, layers: Layers) -> int:
    """What one more copy of the prompt costs, from what autograd saves for a single one."""
    weights = {weight.untyped_storage().data_ptr() for weight in decoder.model.parameters()}
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        if (address := tensor.untyped_storage().data_ptr()) not in weights:
            saved[address] = tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        output = _trace(decoder, window, layers, 1)[layers.target]
    graph = sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
    # The backward pass needs about two blocks' worth besides, and each source has an output and a gradient.
    return graph + 2 * graph // (layers.target - layers.sources[0]) + 2 * len(layers.sources) * output.nbytes


def _trace(decoder: Decoder, window: Window, layers: Layers, copies: int) -> dict[int, Tensor]:
    return decoder.residuals(decoder.batch(window.tokens, copies), [*layers.sources, layers.target], traced=True)
