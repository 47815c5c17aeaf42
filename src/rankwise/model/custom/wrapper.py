"""Gives a user's own model or a transformers model the interface that the trainer needs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rankwise.data.batches import PADDING
from rankwise.model.custom.structure import find_roles
from rankwise.model.loss import HeadLoss
from rankwise.model.trainable import StoredWeight, TrainableModel


def logits_of(output: Any) -> Tensor:
    """Return the logits in a model's output. They stand alone, first in a tuple, or in the attribute `logits`."""
    if hasattr(output, "logits"):
        return output.logits
    if isinstance(output, tuple | list):
        return output[0]
    return output


def summed_loss(logits: Tensor, targets: Tensor, z_loss: float) -> tuple[Tensor, Tensor]:
    """Return the objective and the cross-entropy of [tokens, vocab], each summed over the targets that count."""
    logits = logits.float()
    cross_entropy = F.cross_entropy(logits, targets, ignore_index=PADDING, reduction="sum")
    if not z_loss:
        return cross_entropy, cross_entropy.detach()
    squares = logits.logsumexp(dim=1).square() * (targets != PADDING)
    return cross_entropy + z_loss * squares.sum(), cross_entropy.detach()


class CustomModel(TrainableModel):
    """A user's own model. Its weights are stored under the names that they have in its `state_dict`."""

    def __init__(self, model: nn.Module, block_paths: Sequence[str], z_loss: float) -> None:
        super().__init__()
        self.model: Any = model
        self._block_paths = block_paths
        self._z_loss = z_loss
        self._summed_loss: Callable[..., tuple[Tensor, Tensor]] = summed_loss
        self._roles = find_roles(model)
        buffers = dict(model.named_buffers())
        self._stored_buffers = [name for name in model.state_dict() if name in buffers]

    def forward(self, inputs: Tensor, targets: Tensor | None = None) -> Any:
        logits = logits_of(self.model(inputs))
        if targets is None:
            return logits
        return self._loss_of(logits, targets)

    def blocks(self) -> Sequence[nn.Module]:
        return [self.model.get_submodule(path) for path in self._block_paths]

    def stored_weights(self) -> list[StoredWeight]:
        stored = []
        for name, parameter in self.model.named_parameters():
            rows = len(parameter) if parameter.ndim else 1
            stored.append(StoredWeight(name, f"model.{name}", range(rows), self._roles[name]))
        return stored

    def stored_buffers(self) -> dict[str, Tensor]:
        return {name: self.model.get_buffer(name) for name in self._stored_buffers}

    def works_in_bf16(self) -> bool:
        return False  # it may have been written for autocast, under which the weights are fp32

    def compile_parts(self) -> None:
        for module in self.blocks() or [self.model]:
            module.compile(dynamic=False)
        self._summed_loss = torch.compile(summed_loss, fullgraph=True, dynamic=False)

    def for_user_loss(self) -> nn.Module:
        return self.model

    def recompute_blocks(self) -> None:
        """Turn on activation checkpointing. The second pass through a block draws the same random numbers."""
        for block in self.blocks():
            block.forward = partial(_recompute, block.forward)

    def _loss_of(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self._summed_loss(logits.flatten(0, 1), targets.flatten(), self._z_loss)


class TransformersModel(CustomModel):
    """One of transformers' causal language models. If its head is plain, all the logits never exist at once."""

    def __init__(self, model: nn.Module, block_paths: Sequence[str], z_loss: float, *, has_plain_head: bool) -> None:
        super().__init__(model, block_paths, z_loss)
        self._head_loss = HeadLoss(z_loss) if has_plain_head else None

    def forward(self, inputs: Tensor, targets: Tensor | None = None) -> Any:
        if targets is not None and self._head_loss:
            features = self.model.base_model(input_ids=inputs, use_cache=False).last_hidden_state
            head = self.model.get_output_embeddings()
            return self._head_loss(features.flatten(0, 1), head.weight, targets.flatten())

        output = self.model(input_ids=inputs, use_cache=False)
        if targets is None:
            return _with_logits_attribute(output.logits)
        objective, cross_entropy = self._loss_of(output.logits, targets)
        balancing_loss = getattr(output, "aux_loss", None)  # of a mixture of experts, with output_router_logits=true
        if balancing_loss is not None:
            tokens = (targets != PADDING).sum()
            objective = objective + self.model.config.router_aux_loss_coef * balancing_loss * tokens
        return objective, cross_entropy

    def works_in_bf16(self) -> bool:
        return True

    def compile_parts(self) -> None:
        super().compile_parts()
        if self._head_loss:
            self._head_loss.compile_softmax()

    def for_user_loss(self) -> nn.Module:
        return self


def _recompute(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _with_logits_attribute(logits: Tensor) -> Tensor:
    """Let a user's loss write `model(inputs)` as for the built-in decoder, or `model(inputs).logits` as usual."""
    result: Any = logits.view_as(logits)  # a tensor that refers to itself would not be freed
    result.logits = logits
    return result
