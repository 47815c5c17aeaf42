"""A model's dimensions, with every default filled in, and the counts that follow from them."""

import math
from dataclasses import dataclass
from functools import cached_property

from rankwise.config import ModelConfig
from rankwise.core.architectures import ARCHITECTURES, Architecture, NormPlacement, QkNorm
from rankwise.errors import UserError

# The loss reads and writes the head's gradient once for each chunk, so memory bandwidth limits small chunks.
MAX_CHUNK_TOKENS = 4096
# Up to this length, a CPU in bf16 computes attention with plain matmuls, and keeps all the scores.
MAX_PLAIN_ATTENTION_LENGTH = 256
# The loss pads the vocabulary to a multiple of this. Tensor cores are several times slower on a size such as 50257.
VOCAB_ALIGNMENT = 64
UNKNOWN_VOCAB = "The token files do not say how large their vocabulary is. Set data.tokenizer or model.vocab."

TensorSizes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Shape:
    """The fields are those of `ModelConfig`, which explains them."""

    arch: str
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

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.arch]

    @property
    def query_width(self) -> int:
        """The size of one token's queries, over all heads."""
        return self.heads * self.head_dim

    @property
    def key_width(self) -> int:
        """The size of one token's keys, over all heads. Its values have the same size."""
        return self.kv_heads * self.head_dim

    @cached_property
    def parameters(self) -> int:
        return sum(math.prod(size) for size in self.tensors().values())

    @cached_property
    def block_parameters(self) -> int:
        """The parameters of all blocks together, which leaves out the embedding, the final norm and the head."""
        return self.layers * sum(math.prod(size) for size in self.block_tensors().values())

    @property
    def head_parameters(self) -> int:
        """The parameters of the output layer. The embedding has as many."""
        return self.vocab * self.width

    def tensors(self) -> TensorSizes:
        """Return the size of every weight. The names are those in transformers, without the prefix "model."."""
        block = self.block_tensors()
        tensors: TensorSizes = {}
        for layer in range(self.layers):
            for module, size in block.items():
                tensors[f"layers.{layer}.{module}.weight"] = size
        tensors["embed_tokens.weight"] = (self.vocab, self.width)
        tensors["norm.weight"] = (self.width,)
        if not self.tie_embeddings:
            tensors["lm_head.weight"] = (self.vocab, self.width)
        return tensors

    def block_tensors(self) -> TensorSizes:
        """Return the size of each weight of one block, by the name of its module."""
        block: TensorSizes = {
            "self_attn.q_proj": (self.query_width, self.width),
            "self_attn.k_proj": (self.key_width, self.width),
            "self_attn.v_proj": (self.key_width, self.width),
            "self_attn.o_proj": (self.width, self.query_width),
            "mlp.gate_proj": (self.hidden, self.width),
            "mlp.up_proj": (self.hidden, self.width),
            "mlp.down_proj": (self.width, self.hidden),
            "post_attention_layernorm": (self.width,),
        }
        if self.architecture.norm is NormPlacement.POST:
            block["post_feedforward_layernorm"] = (self.width,)
        else:
            block["input_layernorm"] = (self.width,)

        if self.architecture.qk_norm is QkNorm.ALL_HEADS:
            block["self_attn.q_norm"] = (self.query_width,)
            block["self_attn.k_norm"] = (self.key_width,)
        elif self.architecture.qk_norm is QkNorm.PER_HEAD:
            block["self_attn.q_norm"] = (self.head_dim,)
            block["self_attn.k_norm"] = (self.head_dim,)
        return block

    def flops_per_token(self, seq_len: int) -> int:
        """Count the FLOPs of the forward and backward pass, in the way that is usual for MFU.

        That way counts attention as if it were not causal, and does not count recomputation.
        """
        attention = 12 * self.layers * self.query_width * seq_len
        return 6 * (self.block_parameters + self.head_parameters) + attention


def chunk_tokens(tokens: int) -> int:
    """Return how many of a micro-batch's tokens the loss takes at a time."""
    chunks = max(2, math.ceil(tokens / MAX_CHUNK_TOKENS))
    return math.ceil(tokens / chunks)


def resolve_shape(model: ModelConfig, seq_len: int, data_vocab: int | None = None) -> Shape:
    """Fill in the sizes that the settings leave open, and refuse a shape that cannot be built."""
    vocab = model.vocab or data_vocab
    if vocab is None:
        raise UserError(UNKNOWN_VOCAB)
    if model.head_dim is None and model.width % model.heads:
        raise UserError(f"model.width={model.width} does not divide by model.heads={model.heads}. Change one of them.")
    fields = model.model_dump(exclude={"size", "init_from", "code", "hf_config", "args"})
    fields["vocab"] = vocab
    fields["kv_heads"] = model.kv_heads or model.heads
    fields["head_dim"] = model.head_dim or model.width // model.heads
    fields["hidden"] = model.hidden or default_hidden(model.width, multiple=128)
    fields["context"] = max(model.context or 0, seq_len)
    shape = Shape(**fields)
    _check_shape(shape)
    return shape


def default_hidden(width: int, multiple: int) -> int:
    """Return the size at which SwiGLU has the parameters of a classic MLP of 4 x width, rounded up to a multiple."""
    return math.ceil(width * 8 / 3 / multiple) * multiple


def _check_shape(shape: Shape) -> None:
    if shape.heads % shape.kv_heads:
        raise UserError(
            f"model.heads={shape.heads} does not divide by model.kv_heads={shape.kv_heads}. Change one of them."
        )
    if shape.head_dim % 2:
        raise UserError(
            f"Each head would have {shape.head_dim} dimensions (model.head_dim, or else model.width={shape.width} / "
            f"model.heads={shape.heads}), but rotary positions need an even number. Change one of them."
        )
    if shape.architecture.heads_must_divide_width and shape.width % shape.heads:
        raise UserError(
            f"transformers would not load a {shape.arch} model whose model.width={shape.width} does not divide by "
            f"model.heads={shape.heads}. Change one of them."
        )
    if shape.rope_low_freq >= shape.rope_high_freq:
        raise UserError(
            f"model.rope_low_freq={shape.rope_low_freq} should be below model.rope_high_freq={shape.rope_high_freq}."
        )
