"""The log-probabilities of given tokens.

The output layer is applied only where a token is scored, and to a chunk of those at a time: all the logits of 16,384
tokens and a vocabulary of 128k would be 8 GB.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rankwise.core import device as devices
from rankwise.model.load import LoadedModel

CHUNK_LOGITS = 2**26
BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
Ids = NDArray[np.int64]


class LogProbs(NamedTuple):
    log_probs: NDArray[np.float64]
    likeliest: NDArray[np.bool_]


class Likelihood:
    def __init__(self, loaded: LoadedModel, batch: int | None = None) -> None:
        self.loaded, self._batch = loaded, batch
        self._body, self._head = _split(loaded)

    def batch_for(self, length: int) -> int:
        """How many sequences of that length go through the model at a time."""
        return self._batch or max(1, BATCH_TOKENS[self.loaded.device.type] // length)

    def judge(self, inputs: Ids, rows: Ids, places: Ids, targets: Ids) -> LogProbs:
        """Of each target, as the token after that row and place of inputs [batch, length]. Pad those on the right."""
        loaded, size = self.loaded, max(1, CHUNK_LOGITS // self.loaded.vocab)
        ids, wanted = devices.upload(inputs, loaded.device), devices.upload(targets, loaded.device)
        at = devices.upload(rows * inputs.shape[1] + places, loaded.device)
        log_probs, likeliest = [], []
        with loaded.running():
            features = self._body(ids).flatten(0, 1)
            for where, target in zip(at.split(size), wanted.split(size), strict=True):
                logits = self._head(features[where]).float()
                log_probs.append(logits.gather(1, target[:, None])[:, 0] - logits.logsumexp(1))
                likeliest.append(logits.argmax(1) == target)
        judged = LogProbs(torch.cat(log_probs).double().cpu().numpy(), torch.cat(likeliest).cpu().numpy())
        if not np.isfinite(judged.log_probs).all():
            raise loaded.diverged()
        return judged


def _split(loaded: LoadedModel) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
    """The model as a body and a head. Some families cap or scale their logits afterwards, and are left whole."""
    model = loaded.model

    def whole(ids: Tensor) -> Tensor:
        return model(ids, use_cache=False).logits

    def body(ids: Tensor) -> Tensor:
        return model.base_model(ids, use_cache=False)[0]

    head = model.get_output_embeddings()
    if head is not None and model.base_model is not model:
        with loaded.running():
            probe = torch.arange(min(4, loaded.context, loaded.vocab), device=loaded.device)[None]
            features = body(probe)
            if features.shape[-1] == head.weight.shape[1] and torch.equal(head(features).float(), whole(probe).float()):
                return body, head
    return whole, torch.nn.Identity()
