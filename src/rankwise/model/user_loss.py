"""Training any model with the loss function in train.loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.core.console import log
from rankwise.data.batches import PADDING
from rankwise.model.trainable import StoredWeight, TrainableModel

IGNORED = -100  # the target that torch's cross_entropy leaves out by default


class ModelWithUserLoss(TrainableModel):
    """Calls the user's function inside its own forward pass, so that FSDP has gathered the weights by then.

    In training, the second result is [the loss, *figures], each summed over the tokens. In evaluation the results are
    those of the model itself, so that the validation losses of all runs can be compared.
    """

    def __init__(
        self, model: TrainableModel, function: Callable[..., Any], figures: Sequence[str], blocks: Sequence[nn.Module]
    ) -> None:
        super().__init__()
        self.model = model
        self._function = function
        self._blocks = tuple(blocks)
        self._names = ["loss", *figures]
        self._unknown_names: set[str] = set()

    def forward(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if not self.training:
            return self.model(inputs, targets)
        tokens = (targets != PADDING).sum()
        result = self.call_function(inputs, targets)
        self._warn_of_new_names(result)
        means = [_as_scalar(result.get(name, torch.nan), inputs.device) for name in self._names]
        return means[0] * tokens, torch.stack(means).detach() * tokens

    def call_function(self, inputs: Tensor, targets: Tensor) -> Mapping[str, Any]:
        """Return what the user's function gives, as a dict."""
        is_padding = targets == PADDING
        # A rank without data must still join the collectives. It gets made-up targets, so that their mean exists.
        targets = torch.where(is_padding.all(), 0, targets.masked_fill(is_padding, IGNORED))
        result = self._function(self.model.for_user_loss(), inputs.contiguous(), targets.contiguous())
        return result if isinstance(result, Mapping) else {"loss": result}

    def blocks(self) -> Sequence[nn.Module]:
        return self._blocks

    def stored_weights(self) -> list[StoredWeight]:
        return [weight._replace(parameter=f"model.{weight.parameter}") for weight in self.model.stored_weights()]

    def stored_buffers(self) -> dict[str, Tensor]:
        return self.model.stored_buffers()

    def works_in_bf16(self) -> bool:
        return self.model.works_in_bf16()

    def compile_parts(self) -> None:
        self.model.compile_parts()

    def _warn_of_new_names(self, result: Mapping[str, Any]) -> None:
        for name in result.keys() - self._names - self._unknown_names:
            self._unknown_names.add(name)
            log.warning(f"The loss returned {name!r}, which is not logged. Return the same keys at every step.")


def _as_scalar(value: Any, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device, torch.float32).reshape(())
    return torch.full((), float(value), device=device)
