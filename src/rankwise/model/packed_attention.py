"""Causal attention in which each chat sees only itself. No mask over a whole row is ever made.

It is an operator of its own, which torch.compile calls without looking inside. So the number and the lengths of the
chats can change at every step, and the block around it is still compiled once.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rankwise.model.packed_kernels import HEAD_ALIGNMENT, AttentionInputs, choose_kernel
from rankwise.model.packing import ChatBounds


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, bounds: ChatBounds, *, scale: float | None = None, window: int | None = None
) -> Tensor:
    """Attend over tensors of [batch, head, position, head_dim]. Keys and values may have fewer heads than queries.

    With a `window`, a token sees only that many tokens, counting itself.
    """
    rows, _, length, head_dim = q.shape
    value_dim = v.shape[3]
    dtype = v.dtype
    if torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
    padded_dim = max(head_dim, value_dim)
    padded_dim += -padded_dim % HEAD_ALIGNMENT
    q, k, v = (_join_rows(part.to(dtype), padded_dim) for part in (q, k, v))
    output, _ = _forward(q, k, v, bounds.on_device, bounds.on_host, scale or head_dim**-0.5, window or length)
    if padded_dim != value_dim:
        output = output[..., :value_dim]
    return output.unflatten(0, (rows, length)).transpose(1, 2)


def _join_rows(x: Tensor, head_dim: int) -> Tensor:
    """Return x as [token, head, head_dim]. The zeros that fill up a head change no score."""
    x = x.transpose(1, 2).flatten(0, 1)
    if x.shape[2] != head_dim:
        x = F.pad(x, (0, head_dim - x.shape[2]))
    return x


@torch.library.custom_op("rankwise::packed_attention", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, host_bounds: Tensor, scale: float, window: int
) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp of each query's scores as [head, token]."""
    inputs = AttentionInputs.build(q, k, v, bounds, host_bounds, scale, window)
    output, log_sums = choose_kernel(q).forward(inputs)
    return output.contiguous(), log_sums.contiguous()


@torch.library.custom_op("rankwise::packed_attention_backward", mutates_args=())
def _backward(
    output_grad: Tensor,
    output: Tensor,
    log_sums: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor,
    host_bounds: Tensor,
    scale: float,
    window: int,
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = AttentionInputs.build(q, k, v, bounds, host_bounds, scale, window)
    q_grad, k_grad, v_grad = choose_kernel(q).backward(inputs, output_grad.contiguous(), output, log_sums)
    return q_grad.contiguous(), k_grad.contiguous(), v_grad.contiguous()


def _describe_forward(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Tell the compiler the shapes of the results."""
    tokens, heads, _head_dim = q.shape
    return q.new_empty(q.shape), q.new_empty((heads, tokens), dtype=torch.float32)


def _describe_backward(*arguments: Any) -> tuple[Tensor, ...]:
    q, k, v = arguments[3:6]
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.window = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.set_materialize_grads(False)  # the log-sum-exp never gets a gradient


def _differentiate(ctx: Any, output_grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    grads = _backward(output_grad, *ctx.saved_tensors, ctx.scale, ctx.window)
    return *grads, None, None, None, None


_forward.register_fake(_describe_forward)
_backward.register_fake(_describe_backward)
_forward.register_autograd(_differentiate, setup_context=_save)
