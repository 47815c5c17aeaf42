"""Telling the settings that somebody chose from those that followed from model.size. A run stores both alike."""

import json
from functools import cache

from rankwise.config import Config
from rankwise.errors import UserError
from rankwise.plan.auto import derive
from rankwise.recipe import DERIVED_KEYS, validate
from rankwise.store.sweep import SEED, Values

# A run stores these too, but they follow from the shape.
SHAPE_RESULTS = ("model.kv_heads", "model.head_dim")


def find_chosen(config: Config) -> Values:
    """Return settings from which model.size derives this run's other ones, with few of the derivable keys."""
    return _find_chosen(json.dumps(config.flat() | {SEED: None}))


def derive_settings(chosen: Values) -> Config:
    """Derive the other settings, for a run that has as much data as it needs."""
    return derive(validate(chosen), None, None).config


@cache
def _find_chosen(stored_json: str) -> Values:
    """Start with no derivable key, and add the one that explains most, until nothing is left to explain."""
    stored = json.loads(stored_json)
    chosen = {key: value for key, value in stored.items() if key not in (*DERIVED_KEYS, *SHAPE_RESULTS)}
    if stored["model.kv_heads"] != stored["model.heads"]:
        chosen["model.kv_heads"] = stored["model.kv_heads"]
    if stored["model.head_dim"] != stored["model.width"] // stored["model.heads"]:
        chosen["model.head_dim"] = stored["model.head_dim"]

    unexplained = _list_unexplained(chosen, stored)
    while unexplained:
        options = [chosen | {key: stored[key]} for key in unexplained]
        if "train.steps" in unexplained and not chosen["train.tokens"]:  # then the batch follows the length too
            tokens = stored["train.steps"] * stored["train.batch"] * stored["data.seq_len"]
            options.insert(0, chosen | {"train.tokens": tokens})
        chosen = min(options, key=lambda option: len(_list_unexplained(option, stored)))
        unexplained = _list_unexplained(chosen, stored)
    return chosen


def _list_unexplained(chosen: Values, stored: Values) -> list[str]:
    """List the keys that are left open, and whose derived value is not the stored one."""
    open_keys = [key for key in DERIVED_KEYS if key not in chosen]
    try:
        config = derive_settings(chosen)
    except UserError:
        return open_keys
    derived = config.flat() | {"train.steps": config.steps}
    return [key for key in open_keys if derived[key] != stored[key]]
