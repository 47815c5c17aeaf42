"""Settings that apply to only some trials, in a sweep that compares models, optimizers, or LoRA with full training."""

from collections.abc import Mapping
from typing import Any

from rankwise.recipe import BUILTIN_OPTIMIZER_KEYS, SHAPE_KEYS


def applies(key: str, settings: Mapping[str, Any]) -> bool:
    """Tell whether a setting has any effect on a trial with these values of CHOICE_KEYS."""
    has_other_model = bool(settings.get("model.code") or settings.get("model.hf_config"))
    if is_within(key, "model.args"):
        return has_other_model or bool(settings.get("model.init_from"))
    if key in SHAPE_KEYS:
        return not has_other_model
    if is_within(key, "optim.args"):
        return bool(settings.get("optim.code"))
    if key in BUILTIN_OPTIMIZER_KEYS:
        return not settings.get("optim.code")
    if key in ("lora.alpha", "lora.targets"):
        return bool(settings.get("lora.rank"))
    return True


def is_within(key: str, table: str) -> bool:
    """Tell whether a dotted key is `table` itself, or a key inside it."""
    return f"{key}.".startswith(f"{table}.")
