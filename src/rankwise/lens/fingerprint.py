"""Hashes that tell models, tokenizers and chat templates apart, and that stay the same when one is saved again.

Lenses store these hashes, so the input of each hash is a stored format.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import Tensor

from rankwise.core.console import log

# These settings do not change what a model computes. Every other setting that a family declares is taken to matter,
# so an unfamiliar one leads to a refusal and not to a wrong lens.
HARMLESS = re.compile(
    r"_.*|output_.*|summary_.*|.*_token_ids?|.*(dropout|pdrop|layerdrop)(_prob|_rate)?|.*initializer_range|init_std"
    r"|architectures|transformers_version|dtype|use_cache|cache_implementation|return_dict|id2label|label2id"
    r"|problem_type|chunk_size_feed_forward|pretraining_tp|tie_word_embeddings|router_aux_loss_coef"
    r"|max_position_embeddings"
)
UNDECLARED = ("head_dim", "sliding_window")  # transformers may read these from any family's config
SCALED_BY_LENGTH = {"dynamic", "yarn", "longrope"}  # the rotary types that read max_position_embeddings
BUFFER_SUFFIXES = ("inv_freq", ".attn.bias", "masked_bias")  # old files store these, but they are not weights
LAYER_NUMBER = re.compile(r"\.(\d+)\.")
SAMPLE_TEXT = " It's  12345.6, ISN'T it?\r\n\n\tdef f(x):\n    caf\u00e9 cafe\u0301 \ufb01 \u4f60\u597d \U0001f600 "
SHORT_HASH = 16  # hex digits


def model_fingerprint(config: Any, weights: Iterable[tuple[str, Tensor]]) -> str:
    """Hash the settings, and the weights as bf16. An export, another precision or other names give the same hash."""
    return _hash([_function_settings(config), _digest_weights(weights)])


def own_model_fingerprint(identity: dict[str, Any], weights: Iterable[tuple[str, Tensor]]) -> str:
    """Hash the code, the arguments and the weights of a user's own model. Its export gives the same hash."""
    return _hash([identity, _digest_weights(weights)])


def _digest_weights(weights: Iterable[tuple[str, Tensor]]) -> list[tuple[str, ...]]:
    digests = set()  # a set, so that tied weights count once
    for name, weight in weights:
        if not weight.is_floating_point() or name.endswith(BUFFER_SUFFIXES):
            continue
        raw = weight.to(torch.bfloat16).flatten().view(torch.int16).numpy().data
        digests.add((*LAYER_NUMBER.findall(name), hashlib.sha256(raw).hexdigest()))
    return sorted(digests)


def tokenizer_fingerprint(tokenizer: Any) -> str:
    """Hash the vocabulary, the merges and the tokens of a sample text.

    The sample stands for the other rules, because the same rules can be written in many ways.
    """
    merges = None
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend:
        merges = json.loads(backend.to_str())["model"].get("merges")
    sample = tokenizer.encode(SAMPLE_TEXT, verbose=False)
    return _hash([tokenizer.get_vocab(), merges, sample])[:SHORT_HASH]


def template_fingerprint(tokenizer: Any) -> str:
    """Hash the chat template, and the special tokens that it names."""
    template = tokenizer.chat_template
    if not template:
        return "none"
    used_tokens = {key: token for key, token in tokenizer.special_tokens_map.items() if key in str(template)}
    return _hash([template, used_tokens])[:SHORT_HASH]


def _hash(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _function_settings(config: Any) -> dict[str, Any]:
    """Return the settings that change what the model computes.

    Settings at their family's default are left out, so that one which a newer transformers adds changes nothing.
    """
    given = config.to_dict()
    defaults = _family_defaults(type(config))
    declared = defaults or given
    keys = {key for key in (*declared, *UNDECLARED) if not HARMLESS.fullmatch(key)}
    if given.get("layer_types"):  # it holds the outcome of these two
        keys -= {"max_window_layers", "use_sliding_window"}
    if _rope_depends_on_length(given):
        keys.add("max_position_embeddings")

    settings = {}
    for key in keys:
        value = _normalise(given.get(key))
        if value != _normalise(defaults.get(key)):
            settings[key] = value
    settings["model_type"] = config.model_type
    return settings


def _rope_depends_on_length(settings: dict[str, Any]) -> bool:
    rope = settings.get("rope_parameters") or {}
    groups = [rope, *rope.values()]  # some families have a group of parameters for each type of layer
    return any(isinstance(group, dict) and group.get("rope_type") in SCALED_BY_LENGTH for group in groups)


def _family_defaults(config_class: type[Any]) -> dict[str, Any]:
    """Return a family's default settings, or {} for the few families that cannot be built from their defaults."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # some families warn about their own defaults
    try:
        return config_class().to_dict()
    except Exception as error:  # transformers' validation errors have no common base
        log.debug("%s has no usable defaults: %s", config_class.__name__, error)
        return {}
    finally:
        transformers.logging.set_verbosity(verbosity)


def _normalise(value: Any) -> Any:
    """Write a setting in one way: 10000 equals 10000.0, and a null equals a missing key."""
    if isinstance(value, dict):
        result = {str(key): _normalise(item) for key, item in value.items() if item is not None}
        if "rope_type" in value:
            result.pop("type", None)  # the old name of rope_type
        return result
    if isinstance(value, list | tuple):
        return [_normalise(item) for item in value]
    if isinstance(value, int):
        return float(value)
    return value
