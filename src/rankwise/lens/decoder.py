"""One view of every Hugging Face decoder: a list of blocks, their outputs, and whatever follows the last block."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.core.device import attention_for_any_length
from rankwise.errors import UserError


class _LastLayerReached(Exception):
    """Ends a forward pass after the last block that is needed."""


class Decoder:
    def __init__(self, model: Any) -> None:
        # With dropout, each row of a Jacobian would come from a different network.
        self.model = model.eval().requires_grad_(False)
        self.config = model.config.get_text_config()
        self.width: int = self.config.hidden_size
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.blocks = _find_blocks(model, self.config.num_hidden_layers)

    @attention_for_any_length()
    def residuals(self, tokens: Tensor, layers: Iterable[int], *, traced: bool = False) -> dict[int, Tensor]:
        """Return the output [batch, position, width] of each of these blocks.

        If `traced`, autograd records everything after the lowest of them.
        """
        layers = sorted(layers)
        outputs: dict[int, Tensor] = {}

        def keep_output(layer: int, _block: nn.Module, _inputs: Any, output: Any) -> None:
            outputs[layer] = output if isinstance(output, Tensor) else output[0]
            if layer == layers[-1]:
                raise _LastLayerReached
            if traced and layer == layers[0]:
                outputs[layer].requires_grad_()

        with ExitStack() as hooks, suppress(_LastLayerReached), torch.set_grad_enabled(traced):
            for layer in layers:
                hooks.enter_context(self.blocks[layer].register_forward_hook(partial(keep_output, layer)))
            self.model(tokens.to(self.device), use_cache=False)
        return outputs

    @torch.no_grad()
    @attention_for_any_length()
    def unembed(self, residuals: Tensor) -> Tensor:
        """Return the logits for residuals [..., width].

        The residuals replace the last block's output in a forward pass over one token. So the final norm, the head
        and any scale or soft cap are the model's own, whatever its family calls them.
        """
        rows = residuals.reshape(1, -1, self.width).to(self.device, self.dtype)

        def replace_output(_block: nn.Module, _inputs: Any, output: Any) -> Any:
            if isinstance(output, Tensor):
                return rows
            return (rows, *output[1:])

        with self.blocks[-1].register_forward_hook(replace_output):
            logits = self.model(self.batch([0]), use_cache=False).logits
        return logits.reshape(*residuals.shape[:-1], -1).float()

    def batch(self, tokens: Sequence[int], copies: int = 1) -> Tensor:
        """Return the tokens as a tensor [copy, position] on the model's device."""
        return torch.tensor([list(tokens)], device=self.device).expand(copies, -1)


def _find_blocks(model: Any, count: int) -> nn.ModuleList:
    """Return the largest list of `count` modules, since each family has its own name for the blocks."""
    # Look in the decoder first, because a multimodal model's vision tower may have as many blocks.
    for part in (model.get_decoder(), model):
        lists = [module for module in part.modules() if isinstance(module, nn.ModuleList) and len(module) == count]
        if lists:
            return max(lists, key=_count_parameters)
    raise UserError(
        f"This {model.config.model_type} model has no list of {count} blocks, so there are no layers to read. "
        "Give a decoder-only transformer."
    )


def _count_parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
