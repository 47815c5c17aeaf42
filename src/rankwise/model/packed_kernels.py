"""The fused kernels of torch that compute attention for packed chats, one for each kind of device.

The backward kernels are called by hand, because torch's own derivative of the efficient kernel forgets the window.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

aten = torch.ops.aten

HEAD_ALIGNMENT = 8  # the GPU's kernels need a head's size to be a multiple of this
MAX_FLASH_HEAD_DIM = 192  # torch cannot train larger heads with FlashAttention on every card
CAUSAL_MASK = 1  # the efficient kernel's name for it

Gradients = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class AttentionInputs:
    """Queries, keys and values of [token, head, head_dim], and where their chats start and end."""

    q: Tensor
    k: Tensor
    v: Tensor
    bounds: Tensor  # one more than there are chats
    host_bounds: list[int]
    scale: float
    window: int

    @classmethod
    def build(cls, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, host: Tensor, scale: float, window: int) -> Self:
        """Cut the repeated end off the bounds."""
        count = int(np.searchsorted(host.numpy(), len(q))) + 1
        return cls(q, k, v, bounds[:count], host[:count].tolist(), scale, window)

    @property
    def longest(self) -> int:
        return max(end - start for start, end in pairwise(self.host_bounds))

    def with_repeated_heads(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return q, k and v with equally many heads."""
        group = self.q.shape[1] // self.k.shape[1]
        if group == 1:
            return self.q, self.k, self.v
        return self.q, self.k.repeat_interleave(group, dim=1), self.v.repeat_interleave(group, dim=1)

    def join_gradients(self, parts: Sequence[Sequence[Tensor]]) -> Gradients:
        """Join the gradients of consecutive chats, and add up those of the repeated heads."""
        q_grad, k_grad, v_grad = (torch.cat(grads) for grads in zip(*parts, strict=True))
        key_heads = self.k.shape[1]
        if key_heads == self.q.shape[1]:
            return q_grad, k_grad, v_grad
        return q_grad, k_grad.unflatten(1, (key_heads, -1)).sum(2), v_grad.unflatten(1, (key_heads, -1)).sum(2)


class Kernel(Protocol):
    def forward(self, inputs: AttentionInputs) -> tuple[Tensor, Tensor]: ...

    def backward(self, inputs: AttentionInputs, output_grad: Tensor, output: Tensor, log_sums: Tensor) -> Gradients: ...


def choose_kernel(q: Tensor) -> Kernel:
    if not q.is_cuda:
        return CpuKernel()
    has_flash = torch.cuda.get_device_capability(q.device) >= (8, 0)
    if has_flash and q.dtype == torch.bfloat16 and q.shape[2] <= MAX_FLASH_HEAD_DIM:
        return FlashKernel()
    return EfficientKernel()


def window_mask(length: int, window: int, like: Tensor) -> Tensor | None:
    """Return what to add to one chat's scores to hide all outside a causal window, or None if the chat fits in it."""
    if length <= window:
        return None
    hidden = like.new_full((length, length), -torch.inf)
    return hidden.triu(1) + hidden.tril(-window)


class FlashKernel:
    """FlashAttention 2 with variable lengths, for bf16 on an A100 or a newer GPU. One call takes all chats."""

    def forward(self, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
        arguments = self._arguments(inputs)
        output, log_sums, *_ = aten._flash_attention_forward(**arguments, return_debug_mask=False)
        return output, log_sums

    def backward(self, inputs: AttentionInputs, output_grad: Tensor, output: Tensor, log_sums: Tensor) -> Gradients:
        no_seed = output.new_empty(2, dtype=torch.uint64)  # only dropout reads it
        return aten._flash_attention_backward(
            output_grad, **self._arguments(inputs), out=output, logsumexp=log_sums, rng_state=no_seed, unused=no_seed
        )

    def _arguments(self, inputs: AttentionInputs) -> dict[str, Any]:
        longest = inputs.longest
        arguments = {
            "query": inputs.q,
            "key": inputs.k,
            "value": inputs.v,
            "cum_seq_q": inputs.bounds,
            "cum_seq_k": inputs.bounds,
            "max_q": longest,
            "max_k": longest,
            "dropout_p": 0.0,
            "is_causal": True,
            "scale": inputs.scale,
        }
        if inputs.window < longest:
            arguments |= {"window_size_left": inputs.window - 1, "window_size_right": 0}
        return arguments


class EfficientKernel:
    """The memory-efficient kernel with variable lengths, for fp32 and for a T4 or a V100.

    Its log-sum-exp has a shape that depends on the chats. So that is not kept, and the backward pass computes it again.
    """

    def forward(self, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
        outputs = [aten._efficient_attention_forward(**arguments)[0][0] for _, arguments in self._calls(inputs)]
        tokens, heads, _ = inputs.q.shape
        return torch.cat(outputs), inputs.q.new_empty((heads, tokens), dtype=torch.float32)

    def backward(self, inputs: AttentionInputs, output_grad: Tensor, output: Tensor, log_sums: Tensor) -> Gradients:
        parts = []
        for tokens, arguments in self._calls(inputs):
            output, log_sums, seed, offset, *_ = aten._efficient_attention_forward(**arguments, compute_log_sumexp=True)
            q_grad, k_grad, v_grad, _ = aten._efficient_attention_backward(
                output_grad[None, tokens],
                **arguments,
                out=output,
                logsumexp=log_sums,
                philox_seed=seed,
                philox_offset=offset,
                bias_requires_grad=False,
            )
            parts.append((q_grad[0], k_grad[0], v_grad[0]))
        return inputs.join_gradients(parts)

    def _calls(self, inputs: AttentionInputs) -> Iterator[tuple[slice, dict[str, Any]]]:
        """Yield the tokens and the arguments of each call."""
        q, k, v = inputs.with_repeated_heads()
        for first, stop, longest in group_chats(inputs.host_bounds):
            tokens = slice(inputs.host_bounds[first], inputs.host_bounds[stop])
            bounds = inputs.bounds[first : stop + 1] - tokens.start
            arguments = {
                "query": q[None, tokens],
                "key": k[None, tokens],
                "value": v[None, tokens],
                "bias": None,
                "cu_seqlens_q": bounds,
                "cu_seqlens_k": bounds,
                "max_seqlen_q": longest,
                "max_seqlen_k": longest,
                "dropout_p": 0.0,
                "custom_mask_type": CAUSAL_MASK,
                "scale": inputs.scale,
                "window_size": inputs.window if inputs.window < longest else None,
            }
            yield tokens, arguments


def group_chats(bounds: list[int]) -> Iterator[tuple[int, int, int]]:
    """Yield the first chat, the one after the last, and the longest length, of each call of the efficient kernel.

    The kernel takes memory as if every chat in a call were as long as the longest. That may be twice the micro-batch.
    """
    limit = 2 * bounds[-1]
    first = 0
    longest = 0
    for chat, (start, end) in enumerate(pairwise(bounds)):
        if (chat + 1 - first) * max(longest, end - start) > limit:
            yield first, chat, longest
            first = chat
            longest = 0
        longest = max(longest, end - start)
    yield first, len(bounds) - 1, longest


class CpuKernel:
    """The CPU's fused kernel, called for each chat."""

    def forward(self, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
        outputs = []
        log_sums = []
        for _, arguments in self._calls(inputs):
            output, log_sum = aten._scaled_dot_product_flash_attention_for_cpu(**arguments)
            outputs.append(_tokens_first(output))
            log_sums.append(log_sum[0])
        return torch.cat(outputs), torch.cat(log_sums, dim=1)

    def backward(self, inputs: AttentionInputs, output_grad: Tensor, output: Tensor, log_sums: Tensor) -> Gradients:
        parts = []
        for tokens, arguments in self._calls(inputs):
            grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                _heads_first(output_grad[tokens]),
                **arguments,
                out=_heads_first(output[tokens]),
                logsumexp=log_sums[None, :, tokens],
            )
            parts.append([_tokens_first(grad) for grad in grads])
        return inputs.join_gradients(parts)

    def _calls(self, inputs: AttentionInputs) -> Iterator[tuple[slice, dict[str, Any]]]:
        """Yield the tokens and the arguments of each call."""
        q, k, v = inputs.with_repeated_heads()
        for start, end in pairwise(inputs.host_bounds):
            tokens = slice(start, end)
            mask = window_mask(end - start, inputs.window, q)
            arguments = {
                "query": _heads_first(q[tokens]),
                "key": _heads_first(k[tokens]),
                "value": _heads_first(v[tokens]),
                "dropout_p": 0.0,
                "is_causal": mask is None,
                "attn_mask": mask,
                "scale": inputs.scale,
            }
            yield tokens, arguments


def _heads_first(x: Tensor) -> Tensor:
    """Turn [token, head, head_dim] into [1, head, token, head_dim]."""
    return x.transpose(0, 1)[None]


def _tokens_first(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)
