"""The values of settings, as a ranking shows them."""

import json
from typing import Any

from rankwise.core.console import format_count
from rankwise.store.sweep import CHOICE_KEYS, Values

SIZE = "model.size"
FORK = "from"  # stands beside the settings, for a branch's parent and step


def format_setting(value: Any, key: str = "") -> str:
    """Write a setting's value as it is typed on the command line. The baseline of a choice is written as none."""
    if value is None:
        return "none" if key in (*CHOICE_KEYS, FORK) else ""
    if isinstance(value, str):
        return value
    if key == SIZE:
        return format_count(value)
    return json.dumps(value, ensure_ascii=False)


def format_values(values: Values) -> str:
    """Write settings as overrides, without those that have no value."""
    texts = {key: format_setting(value, key) for key, value in values.items()}
    return " ".join(f"{key}={text}" for key, text in texts.items() if text)


def is_plain_number(value: object) -> bool:
    """Tell whether a value is a number, and not a bool."""
    return type(value) in (int, float)
