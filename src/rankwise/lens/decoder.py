"""Any Hugging Face decoder as the lens sees it: a list of blocks, their outputs, and whatever follows the last one."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.core.device import attention_for_any_length
from rankwise.errors import UserError, ignore


class _Reached(Exception):
    """Ends a forward pass at the last block that is wanted."""


class Decoder:
    def __init__(self, model: Any) -> None:
        self.model = model.eval().requires_grad_(False)  # with dropout, each row would belong to another network
        self.config = model.config.get_text_config()
        self.width: int = self.config.hidden_size
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.blocks = _find_blocks(model, self.config.num_hidden_layers)

    @attention_for_any_length()
    def residuals(self, tokens: Tensor, layers: Iterable[int], *, traced: bool = False) -> dict[int, Tensor]:
        """The outputs [batch, position, width] of those blocks. If `traced`, autograd records from the lowest on."""
        wanted = sorted(layers)
        found: dict[int, Tensor] = {}

        def keep(layer: int) -> Callable[[nn.Module, Any, Any], None]:
            def hook(_block: nn.Module, _inputs: Any, output: Any) -> None:
                found[layer] = output if isinstance(output, Tensor) else output[0]
                if layer == wanted[-1]:
                    raise _Reached
                if traced and layer == wanted[0]:
                    found[layer].requires_grad_()

            return hook

        with ExitStack() as hooks, ignore(_Reached), torch.set_grad_enabled(traced):
            for layer in wanted:
                hooks.enter_context(self.blocks[layer].register_forward_hook(keep(layer)))
            self.model(tokens.to(self.device), use_cache=False)
        return found

    @torch.no_grad()
    @attention_for_any_length()
    def unembed(self, residuals: Tensor) -> Tensor:
        """Logits for [..., width].

        The residuals take the place of the last block's output in a pass over one token. So the final norm, the head
        and any scale or soft cap are the model's own, whatever its family calls them.
        """
        rows = residuals.reshape(1, -1, self.width).to(self.device, self.dtype)

        def swap(_block: nn.Module, _inputs: Any, output: Any) -> Any:
            return rows if isinstance(output, Tensor) else (rows, *output[1:])

        with self.blocks[-1].register_forward_hook(swap):
            logits = self.model(self.batch([0]), use_cache=False).logits
        return logits.reshape(*residuals.shape[:-1], -1).float()

    def batch(self, tokens: Sequence[int], copies: int = 1) -> Tensor:
        return torch.tensor([list(tokens)], device=self.device).expand(copies, -1)


def _find_blocks(model: Any, count: int) -> nn.ModuleList:
    # A multimodal model's vision tower may be as deep as its decoder.
    for part in (model.get_decoder(), model):
        lists = [each for each in part.modules() if isinstance(each, nn.ModuleList) and len(each) == count]
        if lists:
            return max(lists, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters()))
    raise UserError(
        f"This {model.config.model_type} model has no list of {count} blocks, so there are no layers to read. "
        "Give a decoder-only transformer."
    )
