"""A model's dimensions with nothing left open, and the arithmetic on them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rankwise.config import Arch, ModelConfig
from rankwise.errors import UserError

# In the loss, each chunk makes a pass over the head's gradient, so small chunks are bound by memory bandwidth.
MAX_CHUNK_TOKENS = 4096
# Up to this length, a CPU in bf16 computes attention with plain matmuls, and keeps all the scores.
PLAIN_ATTENTION_LENGTH = 256


@dataclass(frozen=True)
class Shape:
    arch: Arch
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    hidden: int
    vocab: int
    tie_embeddings: bool
    context: int
    norm_eps: float
    rope_theta: float
    rope_factor: float
    rope_low_freq: float
    rope_high_freq: float
    rope_original_context: int

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """Every weight's name and size. The names are transformers', less its "model." prefix."""
        width, queries, keys = self.width, self.heads * self.head_dim, self.kv_heads * self.head_dim
        block: dict[str, tuple[int, ...]] = {
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "mlp.gate_proj": (self.hidden, width),
            "mlp.up_proj": (self.hidden, width),
            "mlp.down_proj": (width, self.hidden),
            "post_attention_layernorm": (width,),
            "post_feedforward_layernorm" if self.arch == "olmo2" else "input_layernorm": (width,),
        }
        if self.arch == "olmo2":
            block |= {"self_attn.q_norm": (queries,), "self_attn.k_norm": (keys,)}
        elif self.arch == "qwen3":
            block |= {"self_attn.q_norm": (self.head_dim,), "self_attn.k_norm": (self.head_dim,)}
        tensors = {f"layers.{n}.{name}.weight": size for n in range(self.layers) for name, size in block.items()}
        tensors |= {"embed_tokens.weight": (self.vocab, width), "norm.weight": (width,)}
        if not self.tie_embeddings:
            tensors["lm_head.weight"] = (self.vocab, width)
        return tensors

    @cached_property
    def parameters(self) -> int:
        return sum(math.prod(size) for size in self.tensors().values())

    @cached_property
    def block_parameters(self) -> int:
        return sum(math.prod(size) for name, size in self.tensors().items() if name.startswith("layers."))

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, as MFU is usually counted: attention as if it were not causal, no recomputation."""
        attention = 12 * self.layers * self.heads * self.head_dim * seq_len
        return 6 * (self.block_parameters + self.vocab * self.width) + attention


def chunk_tokens(tokens: int) -> int:
    """Return how many of a pass's tokens the loss takes at a time."""
    chunks = max(2, math.ceil(tokens / MAX_CHUNK_TOKENS))
    return math.ceil(tokens / chunks)


def resolve_shape(model: ModelConfig, seq_len: int, data_vocab: int | None = None) -> Shape:
    """Fill in the keys that were left open, and refuse a shape that cannot be built."""
    vocab = model.vocab or data_vocab
    if vocab is None:
        raise UserError("The token files do not say how large their vocabulary is. Set data.tokenizer or model.vocab.")
    if model.head_dim is None and model.width % model.heads:
        raise UserError(f"model.width={model.width} does not divide by model.heads={model.heads}. Change one of them.")
    derived: dict[str, Any] = {
        "vocab": vocab,
        "kv_heads": model.kv_heads or model.heads,
        "head_dim": model.head_dim or model.width // model.heads,
        "hidden": model.hidden or math.ceil(model.width * 8 / 3 / 128) * 128,
        "context": max(model.context or 0, seq_len),
    }
    shape = Shape(**model.model_dump(exclude={"init_from"}) | derived)
    if shape.heads % shape.kv_heads:
        raise UserError(f"model.heads={shape.heads} does not divide by model.kv_heads={shape.kv_heads}. Change one.")
    if shape.head_dim % 2:
        raise UserError(
            f"Each head would have {shape.head_dim} dimensions (model.head_dim, else model.width={shape.width} / "
            f"model.heads={shape.heads}), but rotary positions need an even number. Change one of them."
        )
    if shape.arch == "llama" and shape.width % shape.heads:
        raise UserError(
            f"transformers would not load a llama whose model.width={shape.width} does not divide by "
            f"model.heads={shape.heads}. Change one of them."
        )
    if shape.rope_low_freq >= shape.rope_high_freq:
        raise UserError(
            f"model.rope_low_freq={shape.rope_low_freq} should be below model.rope_high_freq={shape.rope_high_freq}."
        )
    return shape
