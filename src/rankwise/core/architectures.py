"""The model architectures that rankwise can train, one row for each.

All of them are dense decoders with RMSNorm, rotary positions, SwiGLU and no biases. A row says where they differ. The
settings, the model, the memory estimate, the import and the export all read this table, so another variant of this kind
needs only another row. The table is in `core` because `config.py` needs it. It does not import torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any


class NormPlacement(Enum):
    """Where a block normalises, for both attention and the MLP."""

    PRE = auto()  # x + f(norm(x))
    POST = auto()  # x + norm(f(x))


class QkNorm(Enum):
    """How attention normalises its queries and keys."""

    NONE = auto()
    PER_HEAD = auto()  # each head by itself, with one weight that all heads share
    ALL_HEADS = auto()  # all heads together, as one vector


@dataclass(frozen=True, kw_only=True)
class Architecture:
    hf_class: str
    """The class in transformers that computes the same function."""
    norm: NormPlacement
    qk_norm: QkNorm
    hf_defaults: Mapping[str, Any]
    """What transformers assumes for a key that config.json leaves out, where that differs from our default."""
    hf_required: Mapping[str, Any] = field(default_factory=dict)
    """Values in config.json that turn off features which our model lacks, such as {"sliding_window": None}.

    An export writes these values, and an import refuses a model that has other values.
    """
    heads_must_divide_width: bool = False
    """Whether transformers demands this even when head_dim is given."""


# The key is the value of model.arch. It must equal the model_type in transformers' config.json.
ARCHITECTURES = {
    "olmo2": Architecture(
        hf_class="Olmo2ForCausalLM",
        norm=NormPlacement.POST,
        qk_norm=QkNorm.ALL_HEADS,
        hf_defaults={"rope_theta": 10_000, "rms_norm_eps": 1e-5},
    ),
    "llama": Architecture(
        hf_class="LlamaForCausalLM",
        norm=NormPlacement.PRE,
        qk_norm=QkNorm.NONE,
        hf_defaults={"rope_theta": 10_000},
        heads_must_divide_width=True,
    ),
    "qwen3": Architecture(
        hf_class="Qwen3ForCausalLM",
        norm=NormPlacement.PRE,
        qk_norm=QkNorm.PER_HEAD,
        hf_defaults={"rope_theta": 10_000, "head_dim": 128},
    ),
}
