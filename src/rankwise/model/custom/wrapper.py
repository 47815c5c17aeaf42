"""Gives a user's own model or a transformers model the interface that the trainer needs."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rankwise.data.batches import PADDING
from rankwise.model.custom.structure import find_roles
from rankwise.model.loss import HeadLoss, compile_for_tokens
from rankwise.model.packing import Packing, current_packing, packing_of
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
        self._summed_loss = compile_for_tokens(summed_loss)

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

    def __init__(
        self,
        model: nn.Module,
        block_paths: Sequence[str],
        z_loss: float,
        *,
        has_plain_head: bool,
        separates_chats: bool = True,
    ) -> None:
        super().__init__(model, block_paths, z_loss)
        self._head_loss = HeadLoss(z_loss) if has_plain_head else None
        self._separates_chats = separates_chats

    def forward(self, inputs: Tensor, targets: Tensor | None = None) -> Any:
        arguments = self._make_arguments(inputs)
        if targets is None:
            return _with_logits_attribute(self.model(**arguments).logits)
        if self._head_loss:
            features = self.model.base_model(**arguments).last_hidden_state
            return self._head_loss.of_rows(features, self.model.get_output_embeddings().weight, targets)

        packing = current_packing()
        if packing:
            output, logits = self._run_with_trained_logits(arguments, packing)
            objective, cross_entropy = self._summed_loss(logits, packing.trained_targets, self._z_loss)
        else:
            output = self.model(**arguments)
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

    def _make_arguments(self, inputs: Tensor) -> dict[str, Any]:
        arguments = {"input_ids": inputs, "use_cache": False}
        packing = packing_of(inputs)
        if packing and self._separates_chats:  # otherwise a row has one chat, which cannot see the padding after it
            from rankwise.model.custom.hf_attention import prepare_for_packing  # this imports transformers

            arguments |= prepare_for_packing(self.model, packing)
        return arguments

    def _run_with_trained_logits(self, arguments: dict[str, Any], packing: Packing) -> tuple[Any, Tensor]:
        """Give only the trained tokens to the output layer. Return the output, and [trained tokens, vocab]."""
        was_selected = False

        def select(_: nn.Module, head_inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            nonlocal was_selected
            was_selected = True
            return packing.select_trained(head_inputs[0])[None], *head_inputs[1:]

        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(select) if head is not None else nullcontext():
            output = self.model(**arguments)
        if was_selected:
            return output, output.logits[0]
        return output, packing.select_trained(output.logits)  # the model has made its logits in another way


def _recompute(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _with_logits_attribute(logits: Tensor) -> Tensor:
    """Let a user's loss write `model(inputs)` as for the built-in decoder, or `model(inputs).logits` as usual."""
    result: Any = logits.view_as(logits)  # a tensor that refers to itself would not be freed
    result.logits = logits
    return result
