"""One view of every Hugging Face decoder: a list of blocks, their outputs, and whatever follows the last block."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.core.device import attention_for_any_length
from rankwise.errors import UserError
from rankwise.model.inherited import as_list

# Which rows of a Jacobian J to compute: their numbers, or a matrix M [row, width] to get the rows of M J.
Rows = Sequence[int] | Tensor


class _LastLayerReached(BaseException):
    """Ends a forward pass after the last block that is needed. It is no error, so nothing on the way may catch it."""


class Decoder:
    def __init__(self, model: Any) -> None:
        # With dropout, each row of a Jacobian would come from a different network.
        self.model = model.eval().requires_grad_(False)
        self.config = model.config.get_text_config()
        self.width: int = self.config.hidden_size
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.blocks = _find_blocks(model, self.config.num_hidden_layers)

    @cached_property
    def head(self) -> Tensor:
        """The output matrix W_U, as [token, width]. It may have spare rows."""
        weight = getattr(self.model.get_output_embeddings(), "weight", None)
        if weight is None or weight.shape[1] != self.width:
            raise no_head_error(self.width)
        return weight

    @property
    def stops(self) -> list[int]:
        """The token ids that end a text."""
        return as_list(self.model.generation_config.eos_token_id)

    @attention_for_any_length()
    def residuals(self, tokens: Tensor, layers: Iterable[int], *, traced: bool = False) -> dict[int, Tensor]:
        """Return the output [batch, position, width] of each of these blocks.

        If `traced`, autograd records everything after the lowest of them.
        """
        layers = sorted(layers)
        outputs: dict[int, Tensor] = {}

        def keep_output(layer: int, _block: nn.Module, _inputs: Any, output: Any) -> Any:
            outputs[layer] = self.residual_at_tokens(output, tokens.shape[1])
            if layer == layers[-1]:
                raise _LastLayerReached
            if traced and layer == layers[0]:
                outputs[layer].requires_grad_()
            return self.pass_on(output, outputs[layer])

        with ExitStack() as hooks, suppress(_LastLayerReached), torch.set_grad_enabled(traced):
            for layer in layers:
                hooks.enter_context(self.blocks[layer].register_forward_hook(partial(keep_output, layer)))
            self.run(tokens)
        return outputs

    @torch.no_grad()
    @attention_for_any_length()
    def unembed(self, residuals: Tensor) -> Tensor:
        """Return the logits for residuals [..., width].

        The residuals replace the last block's output in a forward pass over one token. So the final norm, the head
        and any scale or soft cap are the model's own, whatever its family calls them.
        """
        rows = residuals.reshape(1, -1, self.width).to(self.device, self.dtype)

        with self.blocks[-1].register_forward_hook(lambda _block, _inputs, output: with_residual(output, rows)):
            logits = self.run(self.batch([0]))
        return logits.reshape(*residuals.shape[:-1], -1).float()

    @attention_for_any_length()
    def sample(self, tokens: list[int], count: int, on_token: Callable[[], None]) -> list[int]:
        """Return the tokens and up to `count` more, which are drawn with torch's generator."""

        def report_and_continue(*_: object, **__: object) -> Tensor:
            on_token()
            return torch.zeros(1, dtype=torch.bool, device=self.device)

        prompt = self.batch(tokens)
        sampled = self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=True,
            max_new_tokens=count,
            pad_token_id=0,  # never used with one sequence, but transformers warns without it
            stopping_criteria=[report_and_continue],
        )
        return sampled[0].tolist()

    @torch.no_grad()
    @attention_for_any_length()
    def step(self, tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """Return the next token's logits [batch, vocabulary], and a cache of all tokens so far if the model has one."""
        parameters = inspect.signature(self.model.forward).parameters
        cache_name = "cache" if "cache" in parameters else "past_key_values"  # renamed during transformers 5
        arguments = {cache_name: cache}
        if "logits_to_keep" in parameters:
            arguments["logits_to_keep"] = 1
        output = self.model(tokens, use_cache=True, **arguments)
        return output.logits[:, -1], getattr(output, cache_name, None)

    def run(self, tokens: Tensor) -> Tensor:
        """Return the logits for tokens [batch, position]."""
        return self.model(tokens.to(self.device), use_cache=False).logits

    def residual_at_tokens(self, output: Any, length: int) -> Tensor:
        """Return the residual in a block's output, for a prompt of this length."""
        return residual_of(output)

    def pass_on(self, output: Any, residual: Tensor) -> Any:
        """Return what the next block gets, which must be computed from the result of `residual_at_tokens`."""
        return output

    def cotangents(self, rows: Rows) -> Tensor:
        """Return the cotangent [row, width] that gives each of these rows, in fp32."""
        if isinstance(rows, Tensor):
            return rows
        numbers = torch.tensor(list(rows), device=self.device)
        return (numbers[:, None] == torch.arange(self.width, device=self.device)).float()

    def batch(self, tokens: Sequence[int], copies: int = 1) -> Tensor:
        """Return the tokens as a tensor [copy, position] on the model's device."""
        return torch.tensor([list(tokens)], device=self.device).expand(copies, -1)


def no_head_error(width: int) -> UserError:
    """Build the error for a model in which a token has no lens vector."""
    return UserError(
        f"A token's lens vector needs the output matrix, and this model has no single one of the shape [vocabulary, "
        f"{width}]. Use `lens show` and `lens eval`, which work without it, on a lens that is fitted without --tokens."
    )


def residual_of(output: Any) -> Any:
    """Return the residual in a block's output. It stands alone, or first in a tuple."""
    return output[0] if isinstance(output, tuple | list) else output


def with_residual(output: Any, residual: Tensor) -> Any:
    """Return a block's output with another residual."""
    if isinstance(output, Tensor):
        return residual
    return (residual, *output[1:])


def _find_blocks(model: Any, count: int) -> nn.ModuleList:
    """Return the largest list of `count` modules, since each family has its own name for the blocks."""
    # Look in the decoder first, because a multimodal model's vision tower may have as many blocks.
    for part in (model.get_decoder(), model):
        lists = [module for module in part.modules() if isinstance(module, nn.ModuleList) and len(module) == count]
        if lists:
            return max(lists, key=count_parameters)
    raise UserError(
        f"This {model.config.model_type} model has no list of {count} blocks, so there are no layers to read. "
        "Give a decoder-only transformer."
    )


def count_parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
