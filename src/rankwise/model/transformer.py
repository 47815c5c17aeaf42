"""One decoder for three families. All have RMSNorm, rotary positions, SwiGLU and no biases; they differ in the norms.

    olmo2   normalises each branch's output, and queries and keys across all heads
    llama   normalises each branch's input
    qwen3   as llama, and queries and keys within each head

Projections of the same input are fused into one matmul. Their weights are stored apart, under transformers' names, so
they cross over without a table. Under autocast only the matmuls and attention run in bf16: the residual stream, the
norms and the rotation stay fp32.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rankwise.model.attention import causal_attention
from rankwise.model.loss import HeadLoss
from rankwise.model.shape import Shape


class StoredWeight(NamedTuple):
    """A weight as checkpoints and transformers know it: some or all of the rows of one parameter."""

    name: str
    parameter: str
    rows: range


class FusedLinear(nn.Linear):
    """Several projections of one input as one matmul. `outputs` gives the name and the size of each."""

    def __init__(self, inputs: int, **outputs: int) -> None:
        super().__init__(inputs, sum(outputs.values()), bias=False)
        self.outputs = outputs

    def split(self, result: Tensor) -> tuple[Tensor, ...]:
        return result.split(list(self.outputs.values()), dim=-1)


class Norm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor, dims: int = 1) -> Tensor:
        """Normalise over the last `dims` dimensions together."""
        shape = x.shape[-dims:]
        return F.rms_norm(x.float(), shape, self.weight.float().view(shape), self.eps)


def rotary_angles(shape: Shape, length: int, device: torch.device) -> Tensor:
    """[length, 1, head_dim / 2]"""
    exponents = torch.arange(0, shape.head_dim, 2, dtype=torch.float32, device=device) / shape.head_dim
    frequencies = 1.0 / shape.rope_theta**exponents
    if shape.rope_factor != 1:
        # Llama 3 slows the pairs that turn only a few times within the original context, and blends in between.
        turns = shape.rope_original_context / (2 * math.pi / frequencies)
        kept = ((turns - shape.rope_low_freq) / (shape.rope_high_freq - shape.rope_low_freq)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / shape.rope_factor + kept * frequencies
    return torch.arange(length, dtype=torch.float32, device=device)[:, None, None] * frequencies


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn [..., 2, head_dim / 2], each number with its partner in the other half. `sin` is negated for the first."""
    return x * cos + x.flip(-2) * sin


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.arch, self.head_dim = shape.arch, shape.head_dim
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self.qkv_proj = FusedLinear(shape.width, q_proj=queries, k_proj=keys, v_proj=keys)
        self.o_proj = nn.Linear(queries, shape.width, bias=False)
        if shape.arch != "llama":
            self.q_norm = Norm(queries if shape.arch == "olmo2" else shape.head_dim, shape.norm_eps)
            self.k_norm = Norm(keys if shape.arch == "olmo2" else shape.head_dim, shape.norm_eps)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = self.qkv_proj(x)
        if torch.compiler.is_compiling():
            # The backward pass then keeps only qkv, and makes the queries and keys again in a cheap fused kernel.
            q, k, v = checkpoint(self._heads, qkv, cos, sin, use_reentrant=False, preserve_rng_state=False)
        else:
            q, k, v = self._heads(qkv, cos, sin)
            v = v.clone()  # as a view, it would keep all of qkv beside the queries and keys
        return self.o_proj(causal_attention(q, k, v).transpose(1, 2).flatten(2))

    def _heads(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Make the queries, keys and values, each [batch, head, position, head_dim]."""
        # With the two halves of a head as a dimension, the norms and the rotation compile to loops with simple indices.
        q, k, v = (part.unflatten(-1, (-1, 2, self.head_dim // 2)) for part in self.qkv_proj.split(qkv))
        if self.arch != "llama":
            dims = 3 if self.arch == "olmo2" else 2  # all heads together, or each by itself
            q, k = self.q_norm(q, dims), self.k_norm(k, dims)
        q, k = rotate(q, cos, sin).to(v.dtype), rotate(k, cos, sin).to(v.dtype)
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
    def __init__(self, shape: Shape, recompute: bool) -> None:
        super().__init__()
        self.norm_outputs, self.recompute = shape.arch == "olmo2", recompute
        self.self_attn = Attention(shape)
        self.mlp = SwiGLU(shape)
        self.post_attention_layernorm = Norm(shape.width, shape.norm_eps)
        if self.norm_outputs:
            self.post_feedforward_layernorm = Norm(shape.width, shape.norm_eps)
        else:
            self.input_layernorm = Norm(shape.width, shape.norm_eps)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self._branches, x, cos, sin, use_reentrant=False, preserve_rng_state=False)
        return self._branches(x, cos, sin)

    def _branches(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self.norm_outputs:
            x = x + self.post_attention_layernorm(self.self_attn(x, cos, sin))
            return x + self.post_feedforward_layernorm(self.mlp(x))
        x = x + self.self_attn(self.input_layernorm(x), cos, sin)
        return x + self.mlp(self.post_attention_layernorm(x))


class Transformer(nn.Module):
    def __init__(self, shape: Shape, *, recompute: bool = False, z_loss: float = 0.0) -> None:
        super().__init__()
        self.shape = shape
        # Given a weight, Embedding skips drawing its own, which takes a second of imports on the meta device.
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(shape.vocab, shape.width), freeze=False)
        self.layers = nn.ModuleList(Block(shape, recompute) for _ in range(shape.layers))
        self.norm = Norm(shape.width, shape.norm_eps)
        self.lm_head = None if shape.tie_embeddings else nn.Linear(shape.width, shape.vocab, bias=False)
        self.loss = HeadLoss(z_loss)
        self._rotary_tables: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}

    def forward(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The objective and the cross-entropy, each summed over the targets that are not negative."""
        return self.loss(self._features(inputs).flatten(0, 1), self._head(), targets.flatten())

    def logits(self, inputs: Tensor) -> Tensor:
        return F.linear(self._features(inputs), self._head())

    def stored_weights(self) -> list[StoredWeight]:
        """List the weights, with each fused projection taken apart."""
        stored = []
        for name, parameter in self.named_parameters():
            path = name.removesuffix(".weight")
            module = self.get_submodule(path)
            if not isinstance(module, FusedLinear):
                stored.append(StoredWeight(name, name, range(len(parameter))))
                continue
            parent, start = path.rpartition(".")[0], 0
            for part, rows in module.outputs.items():
                stored.append(StoredWeight(f"{parent}.{part}.weight", name, range(start, start + rows)))
                start += rows
        return stored

    def weights(self) -> dict[str, Tensor]:
        """Return a view of each weight, by its stored name."""
        return {
            name: self.get_parameter(parameter).detach()[rows.start : rows.stop]
            for name, parameter, rows in self.stored_weights()
        }

    def _rotary_table(self, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return `rotate`'s cos and sin. They are kept for the latest length, which is the only one in training."""
        if (length, device) not in self._rotary_tables:
            angles = rotary_angles(self.shape, length, device)
            cos, sin = angles.cos()[:, :, None], torch.stack([-angles.sin(), angles.sin()], dim=2)
            self._rotary_tables = {(length, device): (cos, sin)}
        return self._rotary_tables[length, device]

    def _features(self, inputs: Tensor) -> Tensor:
        cos, sin = self._rotary_table(inputs.shape[1], inputs.device)
        x = self.embed_tokens(inputs).float()
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.norm(x)

    def _head(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight
