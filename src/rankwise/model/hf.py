"""Translates between our shapes and Hugging Face's config.json, and finds the weights in a model's folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rankwise.config import ModelConfig
from rankwise.core import files, hub
from rankwise.core.architectures import ARCHITECTURES, Architecture
from rankwise.data.tokenizer import HUB_FILES
from rankwise.errors import UserError
from rankwise.model.shape import Shape, TensorSizes, resolve_shape
from rankwise.recipe import validate
from rankwise.store.checkpoints import TensorFiles, TensorPiece

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MODEL_FILES = [*HUB_FILES, "generation_config.json", "model*.safetensors", INDEX_FILE]
# Our name for each setting, and its name in config.json.
HF_KEYS = {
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
HF_ROPE_SCALING_KEYS = {
    "rope_factor": "factor",
    "rope_low_freq": "low_freq_factor",
    "rope_high_freq": "high_freq_factor",
    "rope_original_context": "original_max_position_embeddings",
}
# Options in config.json for which our transformer supports only one value, in every architecture.
SUPPORTED_VALUES = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "partial_rotary_factor": 1.0,
}
SUPPORTED_ROPE_TYPES = ("default", "llama3")
# Some folders also store these, although they follow from other values: a tied head, and the rotary frequencies.
REDUNDANT_TENSORS = ("lm_head.weight", "rotary_emb.inv_freq")


@dataclass(frozen=True)
class Pretrained:
    """A Hugging Face model that a run can start from."""

    model: ModelConfig
    tensors: TensorFiles


@dataclass(frozen=True)
class _StoredTensor:
    file: str
    size: tuple[int, ...]


def hf_name(name: str) -> str:
    """Return the name that one of our weights has in transformers."""
    if name.startswith("lm_head."):
        return name
    return f"model.{name}"


def to_hf_config(shape: Shape, eos: int | None) -> dict[str, Any]:
    """Return the content of config.json. The rotary settings have the form of transformers 4, which 5 also reads."""
    config: dict[str, Any] = {"architectures": [shape.architecture.hf_class]}
    for our_key, hf_key in HF_KEYS.items():
        config[hf_key] = getattr(shape, our_key)
    if shape.rope_factor != 1:
        config["rope_scaling"] = {"rope_type": "llama3"}
        for our_key, hf_key in HF_ROPE_SCALING_KEYS.items():
            config["rope_scaling"][hf_key] = getattr(shape, our_key)
    config.update(eos_token_id=eos, bos_token_id=None, pad_token_id=None, hidden_act="silu", dtype="float32")
    config.update(shape.architecture.hf_required)
    return config


def fetch_config(name: str) -> dict[str, Any]:
    """Return the content of the config.json of a Hugging Face folder or hub name."""
    file = hub.fetch(name, ["config.json"]) / "config.json"
    if not file.exists():
        raise UserError(f"{name} has no config.json. Give the folder of a complete Hugging Face model, or a run.")
    config = files.read_json(file)
    if config.get("quantization_config"):
        raise UserError(f"{name} is quantized, so it cannot be trained. Give the model that it was made from.")
    return config


def stated_vocab(name: str) -> int | None:
    """Return the size of the vocabulary that a model's config.json states."""
    config = fetch_config(name)
    return config.get("text_config", config).get("vocab_size")


def fetch_weights(name: str) -> Path:
    """Fetch a model's files, check that its weights can be read, and return their folder."""
    folder = hub.fetch(name, MODEL_FILES)
    _list_stored_tensors(name, folder)
    return folder


def stored_sizes(name: str) -> TensorSizes:
    """Fetch a model's files, and return the size of each tensor in them."""
    stored = _list_stored_tensors(name, hub.fetch(name, MODEL_FILES))
    return {key: tensor.size for key, tensor in stored.items()}


def open_pretrained(name: str) -> Pretrained | None:
    """Fetch the model `name` for the built-in decoder. Return None if that would not compute the same."""
    model = _translate_config(name, fetch_config(name))
    if model is None:
        return None
    folder = hub.fetch(name, MODEL_FILES)
    stored = _list_stored_tensors(name, folder)
    needed = {hf_name(key): size for key, size in resolve_shape(model, seq_len=1).tensors().items()}
    _check_tensors(name, needed, stored)
    pieces = {key: [TensorPiece(stored[key].file, 0, size[0])] for key, size in needed.items()}
    return Pretrained(model, TensorFiles(folder, pieces))


def _translate_config(name: str, config: dict[str, Any]) -> ModelConfig | None:
    """Translate a config.json into the settings of the built-in decoder. Return None if it has no such settings."""
    architecture = ARCHITECTURES.get(str(config.get("model_type")))
    if architecture is None:
        return None

    # transformers 4 and 5 have different names for the rotary settings.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    config = {**architecture.hf_defaults, **config, **rope}
    if not _has_only_supported_options(architecture, config, rope_type):
        return None

    keys = dict(HF_KEYS)
    if rope_type == "llama3":
        keys |= HF_ROPE_SCALING_KEYS
    try:
        return validate({f"model.{our_key}": config.get(hf_key) for our_key, hf_key in keys.items()}).model
    except UserError as error:
        raise UserError(f"The config.json of {name} gives {error}") from None


def _has_only_supported_options(architecture: Architecture, config: dict[str, Any], rope_type: str) -> bool:
    """Tell whether the built-in decoder computes the same as transformers does with this config."""
    for key, supported in {**SUPPORTED_VALUES, **architecture.hf_required}.items():
        if config.get(key) not in (None, supported):
            return False
    return rope_type in SUPPORTED_ROPE_TYPES


def _check_tensors(name: str, needed: TensorSizes, stored: dict[str, _StoredTensor]) -> None:
    """Refuse a model whose weights are not the ones that its config.json describes."""
    for key in sorted(needed.keys() | stored.keys()):
        if key not in stored:
            mismatch = f"{key} is missing"
        elif key not in needed and not key.endswith(REDUNDANT_TENSORS):
            mismatch = f"it has {key}, but the config describes no such weight"
        elif key in needed and stored[key].size != needed[key]:
            mismatch = f"{key} is {stored[key].size} instead of {needed[key]}"
        else:
            continue
        raise UserError(f"{name} does not match its config.json: {mismatch}. Save or download the model again.")


def _list_stored_tensors(name: str, folder: Path) -> dict[str, _StoredTensor]:
    """Return the file and the size of each tensor, from the headers of the files."""
    stored = {}
    for file in _list_weight_files(name, folder):
        try:
            with safe_open(folder / file, "np") as tensors:
                for key in tensors.keys():  # noqa: SIM118 (it is not a dict)
                    stored[key] = _StoredTensor(file, tuple(tensors.get_slice(key).get_shape()))
        except (SafetensorError, FileNotFoundError) as error:
            raise UserError(f"{folder / file} cannot be read ({error}). Copy or download it again.") from None
    return stored


def _list_weight_files(name: str, folder: Path) -> list[str]:
    if (folder / WEIGHTS_FILE).exists():
        return [WEIGHTS_FILE]
    if (folder / INDEX_FILE).exists():
        file_by_tensor = files.read_json(folder / INDEX_FILE).get("weight_map", {})
        return sorted(set(file_by_tensor.values()))
    raise UserError(
        f"{name} has no model.safetensors, and rankwise does not read pickled weights. "
        "Load it in transformers and write it again with save_pretrained."
    )
