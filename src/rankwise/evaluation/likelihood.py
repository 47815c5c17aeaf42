"""Computing the log-probabilities that a model gives to some tokens.

The output layer is applied only at the positions that are scored, and to one chunk of them at a time. All the logits
of 16,384 tokens with a vocabulary of 128k would take 8 GB.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rankwise.core import device as devices
from rankwise.model.custom.inference import OwnModel
from rankwise.model.load import LoadedModel

CHUNK_LOGITS = 2**26
BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}  # by type of device
PROBE_TOKENS = 4

Ids = NDArray[np.int64]
TensorFunction = Callable[[Tensor], Tensor]


class LogProbs(NamedTuple):
    values: NDArray[np.float64]
    is_most_likely: NDArray[np.bool_]  # whether greedy decoding would pick the token


class Likelihood:
    """Scores tokens with one model."""

    def __init__(self, loaded: LoadedModel, batch: int | None = None) -> None:
        self.loaded = loaded
        self._batch = batch
        self._body, self._head = _split_model(loaded)

    def batch_size(self, length: int) -> int:
        """Return how many sequences of this length go through the model at once."""
        if self._batch:
            return self._batch
        return max(1, BATCH_TOKENS[self.loaded.device.type] // length)

    def log_probs(self, inputs: Ids, rows: Ids, positions: Ids, targets: Ids) -> LogProbs:
        """Return log P(targets[i] given inputs[rows[i], : positions[i] + 1]) for each i.

        `inputs` has the shape [batch, length], and must be padded on the right.
        """
        loaded = self.loaded
        chunk_size = max(1, CHUNK_LOGITS // loaded.vocab)
        input_ids = devices.upload(inputs, loaded.device)
        target_ids = devices.upload(targets, loaded.device)
        flat_positions = devices.upload(rows * inputs.shape[1] + positions, loaded.device)

        values = []
        is_most_likely = []
        with loaded.running():
            features = self._body(input_ids).flatten(0, 1)  # [batch * length, width]
            for chunk, chunk_targets in zip(
                flat_positions.split(chunk_size), target_ids.split(chunk_size), strict=True
            ):
                logits = self._head(features[chunk]).float()
                target_logits = logits.gather(1, chunk_targets[:, None])[:, 0]
                values.append(target_logits - logits.logsumexp(1))
                is_most_likely.append(logits.argmax(1) == chunk_targets)

        result = LogProbs(torch.cat(values).double().cpu().numpy(), torch.cat(is_most_likely).cpu().numpy())
        if not np.isfinite(result.values).all():
            raise loaded.diverged()
        return result


def _split_model(loaded: LoadedModel) -> tuple[TensorFunction, TensorFunction]:
    """Split the model into a body and an output layer, if a short probe shows that the logits stay the same.

    Some model families cap or scale their logits after the output layer. For those, the body is the full model.
    """
    model = loaded.model

    def full_model(ids: Tensor) -> Tensor:
        return model(ids, use_cache=False).logits

    def body(ids: Tensor) -> Tensor:
        return model.base_model(ids, use_cache=False)[0]

    head = None if isinstance(model, OwnModel) else model.get_output_embeddings()
    if head is not None and model.base_model is not model:
        with loaded.running():
            probe = torch.arange(min(PROBE_TOKENS, loaded.context, loaded.vocab), device=loaded.device)[None]
            features = body(probe)
            widths_match = features.shape[-1] == head.weight.shape[1]
            if widths_match and torch.equal(head(features).float(), full_model(probe).float()):
                return body, head
    return full_model, torch.nn.Identity()
