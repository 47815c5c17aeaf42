"""Causal attention, in the form that each device computes fastest."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rankwise.model.shape import MAX_PLAIN_ATTENTION_LENGTH


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend over tensors of [batch, head, position, head_dim]. Keys and values may have fewer heads than queries."""
    heads, length = q.shape[1:3]
    if q.is_cpu and q.dtype == torch.bfloat16 and length <= MAX_PLAIN_ATTENTION_LENGTH:
        return plain_attention(q, repeat_heads(k, heads), repeat_heads(v, heads))
    if q.is_cuda and q.dtype == torch.float32:
        # The only fused fp32 kernel cannot take grouped keys, and torch's fallback keeps the scores of every layer.
        k = repeat_heads(k, heads)
        v = repeat_heads(v, heads)
    # CUDA chooses a flash kernel only if all tensors have the same dtype and there is no mask tensor.
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=k.shape[1] != heads)


def plain_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend with two matmuls. A CPU's bf16 units run these faster than they run torch's fused kernel."""
    length, head_dim = q.shape[2:]
    future_mask = q.new_full((length, length), -torch.inf).triu(1)
    # The queries are scaled, not the scores. Otherwise torch.compile recognises attention and calls the fused kernel.
    scores = (q * head_dim**-0.5) @ k.mT
    return (scores + future_mask).softmax(-1) @ v


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Give each query head a copy of its group's keys or values."""
    if x.shape[1] == heads:
        return x
    return x.repeat_interleave(heads // x.shape[1], dim=1)
