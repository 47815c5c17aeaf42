"""Building any of transformers' causal language models from a run's settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rankwise.config import ModelConfig
from rankwise.core import user_code
from rankwise.errors import UserError, first_line, suggest
from rankwise.model.hf import fetch_config, fetch_weights, stored_sizes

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
    options = _attention_options(config)
    return transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, trust_remote_code=False, **options
    )


def load_pretrained(model: ModelConfig) -> Any:
    """Build the model with the weights of model.init_from, in the dtype in which they are stored."""
    assert model.init_from is not None
    return load_folder(model.init_from, fetch_weights(model.init_from), read_config(model), dtype=None)


def load_folder(
    name: str, folder: Path, config: Any, dtype: torch.dtype | None, gpu: torch.device | None = None
) -> Any:
    """Load the model in a folder, and refuse it if a weight is missing or has another size. None keeps its dtype.

    With `gpu`, each weight goes straight there, and the host never holds the whole model.
    """
    with explain_load_errors(name), quiet():
        loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            use_safetensors=True,
            trust_remote_code=False,
            dtype=dtype or "auto",
            device_map=gpu,
            use_kernels=False,  # or, for a GPU, transformers would download kernels from the hub
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **_attention_options(config),
        )
    # transformers has filled these weights with random numbers.
    if report["missing_keys"]:
        raise UserError(f"{name} lacks the weight {min(report['missing_keys'])}. Save or download the model again.")
    if report["mismatched_keys"]:
        raise _other_size_error(name, *min(report["mismatched_keys"]))
    return loaded


def check_pretrained(model: ModelConfig, empty: Any) -> None:
    """Refuse a model.init_from whose weights do not fit `empty`. For most models this reads only the files' headers."""
    assert model.init_from is not None
    stored = stored_sizes(model.init_from)
    parameters = {name: weight.detach() for name, weight in empty.named_parameters()}
    for name, weight in with_stored_names(empty, parameters).items():
        size = stored.get(name, stored.get(name.removeprefix(f"{empty.base_model_prefix}.")))
        if size is None:
            load_pretrained(model)  # only transformers knows all other names under which it may be stored
            return
        if size != weight.shape:
            raise _other_size_error(model.init_from, name, size, weight.shape)


def with_stored_names(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a model's tensors as its files hold them. A file has each expert separately, for example."""
    return revert_weight_conversion(model, tensors)


@contextmanager
def explain_load_errors(name: str) -> Iterator[None]:
    """Turn any error from reading a model's files into a UserError."""
    try:
        yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the errors of transformers, safetensors and tokenizers have no common base
        raise UserError(f"{name} did not load as a causal language model: {first_line(error)}") from None


@contextmanager
def quiet() -> Iterator[None]:
    """Hide transformers' progress bars, and its warnings about things that the caller checks itself."""
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _other_size_error(name: str, weight: str, stored: Any, needed: Any) -> UserError:
    return UserError(
        f"{name} does not match its config: {weight} is {tuple(stored)} instead of {tuple(needed)}. "
        "Save or download the model again, or leave out any model.args that change a size."
    )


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
