"""What tells one model's config, tokenizer or chat template from another's, and survives their being saved again."""

import hashlib
import json
import re
from typing import Any

import transformers

# Every other setting that a family declares is taken to matter, so an unfamiliar one errs towards a refusal.
HARMLESS = re.compile(
    r"_.*|output_.*|summary_.*|.*_token_ids?|.*(dropout|pdrop|layerdrop)(_prob|_rate)?|.*initializer_range|init_std"
    r"|architectures|transformers_version|dtype|use_cache|cache_implementation|return_dict|id2label|label2id"
    r"|problem_type|chunk_size_feed_forward|pretraining_tp|tie_word_embeddings|router_aux_loss_coef"
    r"|max_position_embeddings"
)
UNDECLARED = ("head_dim", "sliding_window")  # which transformers may read from any family's config
SCALED_BY_LENGTH = {"dynamic", "yarn", "longrope"}  # rotary types that read max_position_embeddings
PROBE = " It's  12345.6, ISN'T it?\r\n\n\tdef f(x):\n    caf\u00e9 cafe\u0301 \ufb01 \u4f60\u597d \U0001f600 "


def function_settings(config: Any) -> dict[str, Any]:
    """Those off their family's default, so that a setting which a newer transformers adds changes nothing."""
    given = config.to_dict()
    defaults = _defaults(type(config))
    keys = {key for key in (*(defaults or given), *UNDECLARED) if not HARMLESS.fullmatch(key)}
    if given.get("layer_types"):  # which has the outcome of these two
        keys -= {"max_window_layers", "use_sliding_window"}
    rope = given.get("rope_parameters") or {}
    if any(isinstance(each, dict) and each.get("rope_type") in SCALED_BY_LENGTH for each in (rope, *rope.values())):
        keys.add("max_position_embeddings")
    settings = {key: _plain(given.get(key)) for key in keys if _plain(given.get(key)) != _plain(defaults.get(key))}
    return settings | {"model_type": config.model_type}


def tokenizer_fingerprint(tokenizer: Any) -> str:
    """The rules around the vocabulary have many spellings, so they are known by what they do to a sample."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    merges = json.loads(backend.to_str())["model"].get("merges") if backend else None
    return _hash([tokenizer.get_vocab(), merges, tokenizer.encode(PROBE, verbose=False)])


def template_fingerprint(tokenizer: Any) -> str:
    """With the special tokens that the template names."""
    if not (template := tokenizer.chat_template):
        return "none"
    return _hash(
        [template, {key: token for key, token in tokenizer.special_tokens_map.items() if key in str(template)}]
    )


def _hash(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _defaults(kind: type[Any]) -> dict[str, Any]:
    """Some families warn about their own defaults, and a few cannot be made from them at all."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        return kind().to_dict()
    except Exception:  # transformers' validation errors have no common base
        return {}
    finally:
        transformers.logging.set_verbosity(verbosity)


def _plain(value: Any) -> Any:
    """10000 and 10000.0 are one setting, and so are a null and a missing key. `type` is an old name of `rope_type`."""
    if isinstance(value, dict):
        spare = "type" if "rope_type" in value else None
        return {str(key): _plain(each) for key, each in value.items() if each is not None and key != spare}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return float(value) if isinstance(value, int) else value
