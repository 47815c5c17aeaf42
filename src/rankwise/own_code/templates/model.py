"""The built-in decoder of rankwise (OLMo 2) in plain PyTorch, with the sizes of the recipe `tiny`. Edit it freely.

rankwise calls Model(vocab=..., seq_len=...), and passes each setting model.args.NAME=VALUE as a further argument.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NORM_EPS = 1e-6
ROPE_THETA = 500_000
INIT_STD = 0.02


class RMSNorm(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], self.weight.float(), NORM_EPS)


def rotate(x: Tensor) -> Tensor:
    """Apply rotary positions to x of [batch, head, position, head_dim]."""
    length, head_dim = x.shape[-2:]
    exponents = torch.arange(0, head_dim, 2, device=x.device) / head_dim
    angles = torch.arange(length, device=x.device)[:, None] / ROPE_THETA**exponents
    cos, sin = angles.cos(), angles.sin()
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj = nn.Linear(width, width, bias=False)
        self.k_proj = nn.Linear(width, width, bias=False)
        self.v_proj = nn.Linear(width, width, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)
        self.q_norm = RMSNorm(width)
        self.k_norm = RMSNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        v = self.split_heads(self.v_proj(x))
        q = rotate(self.split_heads(self.q_norm(self.q_proj(x)))).to(v.dtype)
        k = rotate(self.split_heads(self.k_norm(self.k_proj(x)))).to(v.dtype)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.o_proj(attended.transpose(1, 2).flatten(2))

    def split_heads(self, x: Tensor) -> Tensor:
        """Turn [batch, position, width] into [batch, head, position, head_dim]."""
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)


class MLP(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, hidden, bias=False)
        self.up_proj = nn.Linear(width, hidden, bias=False)
        self.down_proj = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.self_attn = Attention(width, heads)
        self.mlp = MLP(width, hidden)
        self.post_attention_layernorm = RMSNorm(width)
        self.post_feedforward_layernorm = RMSNorm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.post_attention_layernorm(self.self_attn(x)))
        return x + self.dropout(self.post_feedforward_layernorm(self.mlp(x)))


class Model(nn.Module):
    def __init__(
        self,
        vocab: int,
        seq_len: int,  # rotary positions do not need it, but a table of positions would
        layers: int = 4,
        width: int = 128,
        heads: int = 4,
        hidden: int | None = None,
        tie_embeddings: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        hidden = hidden or 128 * math.ceil(width * 8 / 3 / 128)
        self.embed_tokens = nn.Embedding(vocab, width)
        # rankwise shards, compiles and recomputes each member of a ModuleList as one block.
        self.layers = nn.ModuleList(Block(width, heads, hidden, dropout) for _ in range(layers))
        self.norm = RMSNorm(width)
        self.lm_head = nn.Linear(width, vocab, bias=False)
        if tie_embeddings:
            self.lm_head.weight = self.embed_tokens.weight
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=INIT_STD)

    def forward(self, ids: Tensor) -> Tensor:
        """Turn token ids of [batch, position] into logits of [batch, position, vocab]."""
        x = self.embed_tokens(ids).float()
        for layer in self.layers:
            x = layer(x)
        return self.lm_head(self.norm(x))
