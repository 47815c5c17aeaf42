"""One decoder for every architecture in core/architectures.py.

Projections of the same input are fused into one matmul. Their weights are stored separately, under the names that
transformers uses, so import and export need no table of names.

Under autocast, only the matmuls and attention run in bf16. The residual stream, the norms and the rotation stay fp32.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rankwise.core.architectures import NormPlacement, QkNorm
from rankwise.model.attention import causal_attention
from rankwise.model.loss import HeadLoss
from rankwise.model.packed_attention import packed_attention
from rankwise.model.packing import ChatBounds, packing_of
from rankwise.model.shape import Shape
from rankwise.model.trainable import Role, StoredWeight, TrainableModel


class FusedLinear(nn.Linear):
    """Several projections of one input as one matmul. `outputs` gives the name and the size of each."""

    def __init__(self, inputs: int, **outputs: int) -> None:
        super().__init__(inputs, sum(outputs.values()), bias=False)
        self.outputs = outputs

    def split(self, result: Tensor) -> tuple[Tensor, ...]:
        """Split this layer's result into the results of the single projections."""
        return result.split(list(self.outputs.values()), dim=-1)


class RMSNorm(nn.Module):
    """RMSNorm that always computes in fp32."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor, dims: int = 1) -> Tensor:
        """Normalise over the last `dims` dimensions together."""
        shape = x.shape[-dims:]
        return F.rms_norm(x.float(), shape, self.weight.float().view(shape), self.eps)


def rotary_angles(shape: Shape, length: int, device: torch.device) -> Tensor:
    """Return the angle for each position and each pair of a head's dimensions, as [length, 1, head_dim / 2]."""
    exponents = torch.arange(0, shape.head_dim, 2, dtype=torch.float32, device=device) / shape.head_dim
    frequencies = 1.0 / shape.rope_theta**exponents
    if shape.rope_factor != 1:
        # Llama 3 slows down the pairs that turn only a few times within the original context. It leaves the fast
        # pairs as they are, and blends the two for the pairs in between.
        turns = shape.rope_original_context / (2 * math.pi / frequencies)
        unscaled_share = (turns - shape.rope_low_freq) / (shape.rope_high_freq - shape.rope_low_freq)
        unscaled_share = unscaled_share.clamp(0, 1)
        frequencies = (1 - unscaled_share) * frequencies / shape.rope_factor + unscaled_share * frequencies
    positions = torch.arange(length, dtype=torch.float32, device=device)
    return positions[:, None, None] * frequencies


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate x of [..., 2, head_dim / 2]. Each number forms a pair with the same place in the other half.

    `sin` must be negated for the first half.
    """
    return x * cos + x.flip(-2) * sin


class CausalSelfAttention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.qkv_proj = FusedLinear(
            shape.width, q_proj=shape.query_width, k_proj=shape.key_width, v_proj=shape.key_width
        )
        self.o_proj = nn.Linear(shape.query_width, shape.width, bias=False)

        # The norms get [..., head, 2, head_dim / 2]. So one head is the last 2 dimensions, and all heads the last 3.
        self.qk_norm_dims: int | None = None
        if shape.architecture.qk_norm is QkNorm.PER_HEAD:
            self.qk_norm_dims = 2
            self.q_norm = RMSNorm(shape.head_dim, shape.norm_eps)
            self.k_norm = RMSNorm(shape.head_dim, shape.norm_eps)
        elif shape.architecture.qk_norm is QkNorm.ALL_HEADS:
            self.qk_norm_dims = 3
            self.q_norm = RMSNorm(shape.query_width, shape.norm_eps)
            self.k_norm = RMSNorm(shape.key_width, shape.norm_eps)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, bounds: ChatBounds | None = None) -> Tensor:
        qkv = self.qkv_proj(x)
        if torch.compiler.is_compiling():
            # The backward pass then keeps only qkv, and recomputes the queries and keys in a cheap fused kernel.
            q, k, v = checkpoint(self._make_heads, qkv, cos, sin, use_reentrant=False, preserve_rng_state=False)
        else:
            q, k, v = self._make_heads(qkv, cos, sin)
            v = v.clone()  # a view would keep all of qkv in memory, in addition to the queries and keys
        attended = causal_attention(q, k, v) if bounds is None else packed_attention(q, k, v, bounds)
        return self.o_proj(attended.transpose(1, 2).flatten(2))

    def _make_heads(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Make the queries, keys and values, each [batch, head, position, head_dim]."""
        # With the two halves of a head as a dimension, the norms and the rotation compile to loops with simple indices.
        q, k, v = (part.unflatten(-1, (-1, 2, self.head_dim // 2)) for part in self.qkv_proj.split(qkv))
        if self.qk_norm_dims is not None:
            q = self.q_norm(q, self.qk_norm_dims)
            k = self.k_norm(k, self.qk_norm_dims)
        q = rotate(q, cos, sin).to(v.dtype)
        k = rotate(k, cos, sin).to(v.dtype)
        q, k, v = (part.flatten(-2).transpose(1, 2) for part in (q, k, v))
        return q, k, v


class SwiGLU(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_up_proj = FusedLinear(shape.width, gate_proj=shape.hidden, up_proj=shape.hidden)
        self.down_proj = nn.Linear(shape.hidden, shape.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj.split(self.gate_up_proj(x))
        return self.down_proj(F.silu(gate) * up)


class Block(nn.Module):
    """Attention and an MLP, each added to the residual stream. `recompute` turns on activation checkpointing."""

    def __init__(self, shape: Shape, recompute: bool) -> None:
        super().__init__()
        self.recompute = recompute
        self.is_post_norm = shape.architecture.norm is NormPlacement.POST
        self.self_attn = CausalSelfAttention(shape)
        self.mlp = SwiGLU(shape)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.norm_eps)
        if self.is_post_norm:
            self.post_feedforward_layernorm = RMSNorm(shape.width, shape.norm_eps)
        else:
            self.input_layernorm = RMSNorm(shape.width, shape.norm_eps)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, bounds: ChatBounds | None = None) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self._add_branches, x, cos, sin, bounds, use_reentrant=False, preserve_rng_state=False)
        return self._add_branches(x, cos, sin, bounds)

    def _add_branches(self, x: Tensor, cos: Tensor, sin: Tensor, bounds: ChatBounds | None) -> Tensor:
        if self.is_post_norm:
            x = x + self.post_attention_layernorm(self.self_attn(x, cos, sin, bounds))
            return x + self.post_feedforward_layernorm(self.mlp(x))
        x = x + self.self_attn(self.input_layernorm(x), cos, sin, bounds)
        return x + self.mlp(self.post_attention_layernorm(x))


class Transformer(TrainableModel):
    """The language model. `model/weights.py` gives its parameters their values."""

    def __init__(self, shape: Shape, *, recompute: bool = False, z_loss: float = 0.0) -> None:
        super().__init__()
        self.shape = shape
        # Given a weight, Embedding does not draw its own. On the meta device, that would cost a second of imports.
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(shape.vocab, shape.width), freeze=False)
        self.layers = nn.ModuleList(Block(shape, recompute) for _ in range(shape.layers))
        self.norm = RMSNorm(shape.width, shape.norm_eps)
        self.lm_head: nn.Linear | None = None
        if not shape.tie_embeddings:
            self.lm_head = nn.Linear(shape.width, shape.vocab, bias=False)
        self.loss = HeadLoss(z_loss)
        self._rotary_tables: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}

    def forward(self, inputs: Tensor, targets: Tensor | None = None) -> Any:
        if targets is None:
            return self.logits(inputs)
        return self.loss.of_rows(self._features(inputs), self._head_weight(), targets)

    def logits(self, inputs: Tensor) -> Tensor:
        """Return all logits at once, as [batch, position, vocab]. The built-in loss does not use this."""
        return F.linear(self._features(inputs), self._head_weight())

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.layers)

    def allows_bf16_copies(self) -> bool:
        return True

    def compile_parts(self) -> None:
        for block in self.layers:
            block.compile(fullgraph=True, dynamic=False)
        self.loss.compile_softmax()

    def stored_weights(self) -> list[StoredWeight]:
        """List the weights, with each fused projection split into its parts."""
        stored = []
        for name, parameter in self.named_parameters():
            module_path = name.removesuffix(".weight")
            module = self.get_submodule(module_path)
            role = self._role_of(module)
            if not isinstance(module, FusedLinear):
                stored.append(StoredWeight(name, name, range(len(parameter)), role))
                continue
            parent_path = module_path.rpartition(".")[0]
            start = 0
            for part, rows in module.outputs.items():
                stored.append(StoredWeight(f"{parent_path}.{part}.weight", name, range(start, start + rows), role))
                start += rows
        return stored

    def weights(self) -> dict[str, Tensor]:
        """Return a view of each weight, by its stored name."""
        views = {}
        for name, parameter, rows, _ in self.stored_weights():
            views[name] = self.get_parameter(parameter).detach()[rows.start : rows.stop]
        return views

    def _role_of(self, module: nn.Module) -> Role:
        if module is self.embed_tokens:
            return Role.EMBEDDING
        if module is self.lm_head:
            return Role.OTHER_MATRIX
        return Role.HIDDEN_MATRIX if isinstance(module, nn.Linear) else Role.VECTOR

    def _rotary_table(self, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the cos and sin for `rotate`. Only the latest length is cached, since training has only one."""
        if (length, device) not in self._rotary_tables:
            angles = rotary_angles(self.shape, length, device)
            cos = angles.cos()[:, :, None]
            sin = torch.stack([-angles.sin(), angles.sin()], dim=2)
            self._rotary_tables = {(length, device): (cos, sin)}
        return self._rotary_tables[length, device]

    def _features(self, inputs: Tensor) -> Tensor:
        """Return the input of the output layer, as [batch, position, width]."""
        cos, sin = self._rotary_table(inputs.shape[1], inputs.device)
        bounds = None
        packing = packing_of(inputs)
        if packing:
            cos = cos[packing.positions]
            sin = sin[packing.positions]
            bounds = packing.bounds
        x = self.embed_tokens(inputs).float()
        for layer in self.layers:
            x = layer(x, cos, sin, bounds)
        return self.norm(x)

    def _head_weight(self) -> Tensor:
        if self.lm_head is None:
            return self.embed_tokens.weight
        return self.lm_head.weight
