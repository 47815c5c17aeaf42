"""The families of models that the fast path knows, and where their blocks keep each part."""

import inspect
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Self

from torch import Tensor


class NormPlace(Enum):
    """A place in a block where a family may have an RMSNorm."""

    BEFORE_ATTENTION = auto()
    QUERIES = auto()
    KEYS = auto()
    AFTER_ATTENTION = auto()
    BEFORE_MLP = auto()
    AFTER_MLP = auto()


class Family(NamedTuple):
    norms: dict[NormPlace, str]  # the path of each norm in a block
    weight_offset: float = 0  # what a norm adds to its stored weight
    epsilon: str = "variance_epsilon"  # a norm's attribute
    has_one_window: bool = False  # the config's sliding window applies to every block


PRE_NORMS = {NormPlace.BEFORE_ATTENTION: "input_layernorm", NormPlace.BEFORE_MLP: "post_attention_layernorm"}
POST_NORMS = {NormPlace.AFTER_ATTENTION: "post_attention_layernorm", NormPlace.AFTER_MLP: "post_feedforward_layernorm"}
QK_NORMS = {NormPlace.QUERIES: "self_attn.q_norm", NormPlace.KEYS: "self_attn.k_norm"}
GEMMA_PRE_NORMS = PRE_NORMS | {NormPlace.BEFORE_MLP: "pre_feedforward_layernorm"}

FAMILIES = {
    "llama": Family(PRE_NORMS),
    "mistral": Family(PRE_NORMS, has_one_window=True),
    "qwen2": Family(PRE_NORMS),
    "qwen3": Family(PRE_NORMS | QK_NORMS),
    "olmo2": Family(POST_NORMS | QK_NORMS),
    "olmo3": Family(POST_NORMS | QK_NORMS),
    "gemma3_text": Family(GEMMA_PRE_NORMS | POST_NORMS | QK_NORMS, weight_offset=1, epsilon="eps"),
}


def supports(config: Any) -> bool:
    """Check whether the fast path knows what this model's blocks compute."""
    text_config = config.get_text_config()
    layer_types = getattr(text_config, "layer_types", None) or []
    return (
        text_config.model_type in FAMILIES
        and set(layer_types) <= {"full_attention", "sliding_attention"}
        and not getattr(text_config, "use_bidirectional_attention", False)
        and not getattr(text_config, "attn_logit_softcapping", None)
        and getattr(config, "quantization_config", None) is None
    )


class Norm(NamedTuple):
    weight: Tensor  # in fp32
    epsilon: float


@dataclass(frozen=True)
class BlockParts:
    """The parts of one of transformers' blocks."""

    attention: Any
    mlp: Any
    norms: dict[NormPlace, Norm]
    window: int | None  # how many positions a query sees, with its own, if attention slides

    @classmethod
    def from_module(cls, module: Any, config: Any) -> Self:
        """Find the parts of a block. `config` is that of the text model."""
        family = FAMILIES[config.model_type]
        norms = {}
        for place, path in family.norms.items():
            norm = module.get_submodule(path)
            norms[place] = Norm(norm.weight.float() + family.weight_offset, getattr(norm, family.epsilon))
        window = getattr(module.self_attn, "sliding_window", None)
        if family.has_one_window:
            window = config.sliding_window
        return cls(module.self_attn, module.mlp, norms, window)


def rotary_tables(model: Any, layer: int, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return a layer's cos and sin, in the dtype of `x`. In Gemma 3 and OLMo 3 they depend on the type of the layer."""
    if "layer_type" in inspect.signature(model.rotary_emb.forward).parameters:
        return model.rotary_emb(x, positions, model.config.layer_types[layer])
    return model.rotary_emb(x, positions)
