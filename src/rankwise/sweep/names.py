"""The folder names of trials, such as lr-0.001_seed-1."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rankwise.core.console import format_count
from rankwise.core.user_code import parse_spec
from rankwise.own_code.kept import CODE_KEYS
from rankwise.recipe import ARGUMENT_PREFIXES, KEYS
from rankwise.store.sweep import Values

MAX_VALUE_LENGTH = 32  # characters of one value in a folder's name
MAX_NAME_LENGTH = 150
BUILTIN = "builtin"


def name_trial(values: Values, taken: Collection[str]) -> str:
    """Make a name from a trial's swept values, which no other trial has."""
    parts = [f"{_short_key(key)}-{_format_value(key, value)}" for key, value in values.items()]
    stem = "_".join(parts)[:MAX_NAME_LENGTH] or BUILTIN
    name = stem
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    return name


def _short_key(key: str) -> str:
    section, _, name = key.partition(".")
    if key.startswith(ARGUMENT_PREFIXES):
        return _make_plain(name.removeprefix("args."))
    if name in ("name", "path", "code"):
        return section
    keys_of_that_name = [each for each in KEYS if each.endswith(f".{name}")]
    if len(keys_of_that_name) > 1 or section == "lora":
        return key
    return name


def _format_value(key: str, value: Any) -> str:
    if key in CODE_KEYS:
        text = _shorten_spec(value) if value else BUILTIN
    elif key == "model.size" and value:
        text = format_count(value)
    elif isinstance(value, str):
        text = Path(value).name
    elif isinstance(value, float):
        text = f"{value:g}"
    else:
        text = str(value).lower()
    sign = "-" if isinstance(value, int | float) and value < 0 else ""
    return sign + _make_plain(text)[-MAX_VALUE_LENGTH:]


def _shorten_spec(text: str) -> str:
    """Write my.py:Model as my.Model, and torch.optim:SGD as SGD."""
    spec = parse_spec(text)
    return f"{spec.file.stem}.{spec.name}" if spec.file else spec.name


def _make_plain(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", text, flags=re.ASCII).strip("-")
