"""One block's forward pass in fp32, whatever dtype its weights have. It keeps what the backward pass needs."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from rankwise.lens.fast.families import BlockParts, NormPlace


@dataclass(frozen=True)
class NormTrace:
    """An RMSNorm, with the inputs that it was applied to."""

    unit: Tensor  # [position, group, size]: the input, scaled to a mean square of 1 in each group
    scale: Tensor  # [position, group, 1]: the factor that did so
    weight: Tensor

    def backward_in_place(self, cotangent: Tensor) -> None:
        """Take a cotangent [row, position, (group, size)] from the norm's output to its input."""
        groups = cotangent.unflatten(2, self.unit.shape[1:])
        unit = self.unit.to(cotangent.dtype)
        groups.mul_((self.weight * self.scale).to(cotangent.dtype))
        along_input = (groups * unit).mean(-1, keepdim=True)
        groups.addcmul_(along_input, unit, value=-1)


@dataclass(frozen=True)
class Rotary:
    """The rotary position embedding for a range of positions."""

    cos: Tensor  # [position, head_dim]
    sin: Tensor

    def __getitem__(self, positions: slice) -> Self:
        return type(self)(self.cos[positions], self.sin[positions])

    def rotate(self, x: Tensor, direction: int = 1) -> Tensor:
        """Rotate [position, ..., head_dim]. The direction -1 is the backward pass."""
        shape = (len(x), *[1] * (x.ndim - 2), -1)
        sin, _ = self.sin.view(shape).chunk(2, -1)  # its two halves are equal
        rotated = x * self.cos.view(shape)
        low, high = x.chunk(2, -1)
        rotated_low, rotated_high = rotated.chunk(2, -1)
        rotated_low.addcmul_(high, sin, value=-direction)
        rotated_high.addcmul_(low, sin, value=direction)
        return rotated


@dataclass(frozen=True)
class BlockTrace:
    """The activations of one block."""

    norms: dict[NormPlace, NormTrace]
    queries: Tensor  # [position, head, head_dim], rotated
    keys: Tensor  # [position, kv head, head_dim], rotated
    values: Tensor  # [position, kv head, head_dim]
    attended: Tensor  # [position, head, head_dim]: attention's weighted mean of the values
    gate: Tensor  # [position, hidden]
    up: Tensor  # [position, hidden]
    output: Tensor  # [position, width]

    def norm(self, place: NormPlace, start: int) -> NormTrace | None:
        """Return the norm at that place, from position `start` on, or None if the block has none there."""
        norm = self.norms.get(place)
        if norm is None:
            return None
        return NormTrace(norm.unit[start:], norm.scale[start:], norm.weight)

    def branch_scale(self, place: NormPlace, start: int) -> Tensor:
        """Return the factor [position, 1] of the norm before or after a branch, or ones if there is no such norm."""
        norm = self.norm(place, start)
        if norm is None:
            return torch.ones_like(self.output[start:, :1])
        return norm.scale[:, 0]


def run_block(block: BlockParts, x: Tensor, rotary: Rotary) -> BlockTrace:
    """Run a block on x [position, width]."""
    attention = block.attention
    mlp = block.mlp
    norms: dict[NormPlace, NormTrace] = {}

    def normalise(place: NormPlace, x: Tensor) -> Tensor:
        if place not in block.norms:
            return x
        weight, epsilon = block.norms[place]
        groups = x.view(len(x), -1, len(weight))  # Qwen3 normalises each head alone, and OLMo 2 all heads together
        scale = (groups.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        norms[place] = NormTrace(groups * scale, scale, weight)
        return (norms[place].unit * weight).view_as(x)

    def split_heads(x: Tensor) -> Tensor:
        return x.view(len(x), -1, attention.head_dim)

    normed = normalise(NormPlace.BEFORE_ATTENTION, x)
    queries = normalise(NormPlace.QUERIES, _linear(attention.q_proj, normed))
    queries = rotary.rotate(split_heads(queries))
    keys = normalise(NormPlace.KEYS, _linear(attention.k_proj, normed))
    keys = rotary.rotate(split_heads(keys))
    values = split_heads(_linear(attention.v_proj, normed))
    attended = _attend(queries, keys, values, attention.scaling, block.window)
    x = x + normalise(NormPlace.AFTER_ATTENTION, _linear(attention.o_proj, attended.flatten(1)))

    normed = normalise(NormPlace.BEFORE_MLP, x)
    gate = _linear(mlp.gate_proj, normed)
    up = _linear(mlp.up_proj, normed)
    x = x + normalise(NormPlace.AFTER_MLP, _linear(mlp.down_proj, mlp.act_fn(gate) * up))
    return BlockTrace(norms, queries, keys, values, attended, gate, up, output=x)


def is_hidden(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """Return [query, key], which is true where the query at one position does not see the key at another."""
    distances = queries[:, None] - keys
    if window is None:
        return distances < 0
    return (distances < 0) | (distances >= window)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
    """Compute causal attention on tensors [position, head, head_dim]."""
    # Repeat the keys by hand: with enable_gqa, CUDA has only the quadratic-memory kernel in fp32.
    group = queries.shape[1] // keys.shape[1]
    keys = keys.repeat_interleave(group, 1)
    values = values.repeat_interleave(group, 1)
    q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    mask = None
    if window is not None and window < len(keys):
        positions = torch.arange(len(keys), device=keys.device)
        mask = ~is_hidden(positions, positions, window)
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)[0].transpose(0, 1)


def _linear(layer: Any, x: Tensor) -> Tensor:
    """Apply a linear layer in fp32."""
    if layer.bias is None:
        return F.linear(x, layer.weight.float())
    return F.linear(x, layer.weight.float(), layer.bias.float())
