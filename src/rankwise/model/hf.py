"""Translating between our shapes and Hugging Face's config.json, and finding the weights in a model's folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rankwise.config import ModelConfig
from rankwise.core import files, hub
from rankwise.data.tokenizer import HUB_FILES
from rankwise.errors import UserError
from rankwise.model.shape import Shape, resolve_shape
from rankwise.recipe import validate
from rankwise.store.checkpoints import TensorFiles, TensorPiece

MODEL_FILES = [*HUB_FILES, "generation_config.json", "model*.safetensors", "model.safetensors.index.json"]
CLASSES = {"olmo2": "Olmo2ForCausalLM", "llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
KEYS = {
    "arch": "model_type",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "hidden": "intermediate_size",
    "vocab": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "context": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
}
ROPE_SCALING_KEYS = {
    "rope_factor": "factor",
    "rope_low_freq": "low_freq_factor",
    "rope_high_freq": "high_freq_factor",
    "rope_original_context": "original_max_position_embeddings",
}
# Where transformers' default for an absent key is not ours.
DEFAULTS: dict[str, dict[str, Any]] = {
    "olmo2": {"rope_theta": 10_000, "rms_norm_eps": 1e-5},
    "llama": {"rope_theta": 10_000},
    "qwen3": {"rope_theta": 10_000, "head_dim": 128},
}
# Options that our transformer has only one way.
FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
}


@dataclass(frozen=True)
class Pretrained:
    model: ModelConfig
    tensors: TensorFiles


def hf_name(name: str) -> str:
    return name if name.startswith("lm_head.") else f"model.{name}"


def to_hf_config(shape: Shape, eos: int | None) -> dict[str, Any]:
    """In transformers 4's spelling of the rotary settings, which version 5 also reads."""
    config = {theirs: getattr(shape, ours) for ours, theirs in KEYS.items()}
    if shape.rope_factor != 1:
        scaling = {theirs: getattr(shape, ours) for ours, theirs in ROPE_SCALING_KEYS.items()}
        config["rope_scaling"] = {"rope_type": "llama3", **scaling}
        config["max_position_embeddings"] = max(shape.context, int(shape.rope_original_context * shape.rope_factor))
    ids = {"eos_token_id": eos, "bos_token_id": None, "pad_token_id": None}
    return {"architectures": [CLASSES[shape.arch]], **config, **ids, "hidden_act": "silu", "dtype": "float32"}


def open_pretrained(name: str) -> Pretrained:
    """Check that our transformer computes the same function as the model `name`, from its config and file headers."""
    model = _from_hf_config(name, hub.fetch(name, ["config.json"]))  # before downloading weights that are of no use
    folder = hub.fetch(name, MODEL_FILES)
    stored = _stored_tensors(name, folder)
    needed = {hf_name(key): size for key, size in resolve_shape(model, 1).tensors().items()}
    for key in sorted(needed.keys() | stored.keys()):
        found = stored[key][1] if key in stored else None
        spare = key not in needed and key.endswith(("lm_head.weight", "rotary_emb.inv_freq"))
        if found != needed.get(key) and not spare:
            raise UserError(
                f"{name} does not match its config.json: {key} is {found or 'absent'}, "
                f"where {needed.get(key, 'no such weight')} is expected. Save or download the model again."
            )
    return Pretrained(
        model, TensorFiles(folder, {k: [TensorPiece(stored[k][0], 0, size[0])] for k, size in needed.items()})
    )


def _from_hf_config(name: str, folder: Path) -> ModelConfig:
    if not (folder / "config.json").exists():
        raise UserError(f"{name} has no config.json. To start from a run, `rankwise export` it first.")
    config = files.read_json(folder / "config.json")
    arch = str(config.get("model_type"))
    if arch not in CLASSES:
        raise UserError(f"{name} is a {arch} model. model.init_from takes one of: {', '.join(CLASSES)}.")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    config = DEFAULTS[arch] | config | rope
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    unsupported = [f"{key}={config[key]}" for key, value in FIXED.items() if config.get(key) not in (None, value)]
    if rope_type not in ("default", "llama3"):
        unsupported.append(f"rope_type={rope_type}")
    if unsupported:
        raise UserError(f"{name} has {unsupported[0]:.100}, which rankwise's model lacks. Start from another model.")
    keys = KEYS | ROPE_SCALING_KEYS if rope_type == "llama3" else KEYS
    try:
        return validate({f"model.{ours}": config.get(theirs) for ours, theirs in keys.items()}).model
    except UserError as error:
        raise UserError(f"The config.json of {name} gives {error}") from None


def _stored_tensors(name: str, folder: Path) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Each tensor's file and size."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        shards = ["model.safetensors"]
    elif index.exists():
        shards = sorted(set(files.read_json(index).get("weight_map", {}).values()))
    else:
        raise UserError(
            f"{name} has no model.safetensors, and pickled weights are not read. "
            "Load it in transformers and write it again with save_pretrained."
        )
    stored: dict[str, tuple[str, tuple[int, ...]]] = {}
    for shard in shards:
        try:
            with safe_open(folder / shard, "np") as file:
                stored |= {key: (shard, tuple(file.get_slice(key).get_shape())) for key in file.keys()}  # noqa: SIM118
        except (SafetensorError, FileNotFoundError) as error:
            raise UserError(f"{folder / shard} cannot be read ({error}). Copy or download it again.") from None
    return stored
