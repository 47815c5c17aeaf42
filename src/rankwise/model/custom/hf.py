"""Building any of transformers' causal language models from a run's settings."""

from typing import Any

import torch
import transformers

from rankwise.config import ModelConfig
from rankwise.core import user_code
from rankwise.errors import UserError, suggest
from rankwise.model.hf import fetch_config, fetch_weights

SPECIAL_TOKEN_KEYS = ("pad_token_id", "bos_token_id", "eos_token_id")


def read_config(model: ModelConfig) -> Any:
    """Return the config of model.hf_config, changed by model.args and model.vocab."""
    assert model.hf_config is not None
    stored = fetch_config(model.hf_config)
    config_class = _find_config_class(model.hf_config, stored)
    changes = user_code.restore_none(model.args)
    _refuse_unknown_arguments(config_class.from_dict(stored), changes)
    if "num_hidden_layers" in changes:
        stored.pop("layer_types", None)  # it has one entry for each layer, and transformers derives it again
    # The changes go to the constructor, because it derives further values from them.
    config = config_class.from_dict(_merge(stored, changes))
    _set_vocab(config.get_text_config(), model.vocab)
    return config


def build_fresh(model: ModelConfig) -> Any:
    """Build the model with the random weights that transformers gives it."""
    config = read_config(model)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **_attention_options(config))


def load_pretrained(model: ModelConfig) -> Any:
    """Build the model with the weights of model.init_from, in the dtype in which they are stored."""
    assert model.init_from is not None
    transformers.logging.disable_progress_bar()
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        fetch_weights(model.init_from),
        config=read_config(model),
        use_safetensors=True,
        trust_remote_code=False,
        dtype="auto",
        output_loading_info=True,
    )
    missing = report["missing_keys"]
    if missing:  # transformers has filled them with random numbers
        raise UserError(f"{model.init_from} lacks the weight {min(missing)}. Save or download the model again.")
    return loaded


def _find_config_class(name: str, stored: dict[str, Any]) -> Any:
    """Return the class of a config.json. Refuse any but a causal language model that is part of transformers."""
    model_type = stored.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"{name} is a {model_type} model, which transformers {transformers.__version__} does not know. "
            "Upgrade transformers. If the model comes with its own code, build it in a file and give model.code."
        )
    config_class = transformers.CONFIG_MAPPING[model_type]
    if stored.get("is_encoder_decoder") or config_class not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(f"{name} is a {model_type} model, not a decoder. Give a causal language model.")
    return config_class


def _refuse_unknown_arguments(config: Any, changes: dict[str, Any]) -> None:
    """Refuse a misspelt argument, which transformers would store and never read."""
    for name in changes:
        if not hasattr(config, name):
            known = [key for key in config.to_dict() if not key.startswith("_")]
            raise UserError(
                f"model.args.{name} is not a setting of a {config.model_type} model. {suggest(name, known)}"
            )


def _merge(stored: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(stored)
    for name, value in changes.items():
        if isinstance(value, dict) and isinstance(stored.get(name), dict):
            value = _merge(stored[name], value)
        merged[name] = value
    return merged


def _set_vocab(config: Any, vocab: int | None) -> None:
    if vocab is None or vocab == config.vocab_size:
        return
    config.vocab_size = vocab
    for key in SPECIAL_TOKEN_KEYS:  # these ids belonged to another tokenizer
        setattr(config, key, None)


def _attention_options(config: Any) -> dict[str, str]:
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        return {"attn_implementation": "eager"}  # the default attention leaves Gemma 2's soft cap out
    return {}
