"""From `key=a,b,c` to named trials. A trial is known by its values, so adding values keeps the old trials."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rankwise.config import Config
from rankwise.errors import UserError
from rankwise.recipe import KEYS, load_config, parse_overrides
from rankwise.store.sweep import SEED, SweepManifest, Values

MAX_TRIALS = 1000
MAX_VALUE_LENGTH = 32  # characters of one value in a folder's name
MAX_NAME_LENGTH = 150
MAX_PATH_LENGTH = 250  # the file system would refuse to look for a longer name
COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")

SweepGrid = Mapping[str, Sequence[Any]]


def parse_grid(words: Iterable[str]) -> tuple[Values, dict[str, list[Any]]]:
    """Split `key=value` words into the fixed settings and the swept ones."""
    fixed: Values = {}
    grid: dict[str, list[Any]] = {}
    for word in words:
        ((key, value),) = parse_overrides([word]).items()
        if key in fixed or key in grid:
            raise UserError(f"{key} is given twice. Write its values once, with commas between them.")
        parts = _split_values(key, word.partition("=")[2])
        if len(parts) == 1:
            fixed[key] = value
        elif not all(parts):
            raise UserError(f"{word} has an empty value. Write {key}=a,b,c, without spaces.")
        else:
            grid[key] = [parse_overrides([f"{key}={part}"])[key] for part in parts]
    return fixed, grid


def _split_values(key: str, text: str) -> list[str]:
    """Split a value at its commas. A comma is plain text in eval.tasks, in an existing path and in a glob's []."""
    is_path = len(text) < MAX_PATH_LENGTH and Path(text).exists()
    if key == "eval.tasks" or is_path:
        return [text]
    if text.startswith("[") and key not in ("data.path", "data.val"):  # a list, written as in TOML
        parts = text.strip("[]").split(",")
    else:
        parts = COMMA_OUTSIDE_BRACKETS.split(text)
    return [part.strip() for part in parts]


def expand(recipe: str | Path, fixed: Mapping[str, Any], grid: SweepGrid) -> list[tuple[Values, Config]]:
    """Return the swept values and the settings of each distinct combination.

    The order is seed by seed, and from the middle of the grid outwards, so that pruning can start early.
    """
    _check_grid(grid)
    combinations = itertools.product(*(range(len(values)) for values in grid.values()))
    positions = [dict(zip(grid, indices, strict=True)) for indices in combinations]
    trials: dict[str, tuple[Values, Config]] = {}
    for position in sorted(positions, key=lambda position: _turn(grid, position)):
        chosen = {key: grid[key][index] for key, index in position.items()}
        config = load_config(recipe, {**fixed, **chosen})
        settings = config.flat()
        swept = {key: settings[key] for key in grid}
        trials.setdefault(repr(settings), (swept, config))
    return list(trials.values())


def _check_grid(grid: SweepGrid) -> None:
    if not grid or any(not values or isinstance(values, str) for values in grid.values()):
        raise UserError("There is nothing to sweep. Give some setting several values, as in optim.lr=1e-3,2e-3.")
    if "eval.tasks" in grid:
        raise UserError("eval.tasks does not change what a trial learns. Give it as a fixed setting, not in the grid.")
    sizes = [len(values) for values in grid.values()]
    if math.prod(sizes) > MAX_TRIALS:
        raise UserError(
            f"The grid has {' x '.join(map(str, sizes))} = {math.prod(sizes):,} trials, "
            f"and a sweep takes {MAX_TRIALS:,}. Give fewer values."
        )


def _turn(grid: SweepGrid, position: dict[str, int]) -> tuple[int, float]:
    """Return a trial's sort key: the index of its seed, then its distance from the middle of the grid."""
    distance = sum(abs(index - (len(grid[key]) - 1) / 2) for key, index in position.items() if key != SEED)
    return position.get(SEED, 0), distance


def add_trials(sweep: SweepManifest, trials: list[tuple[Values, Config]]) -> list[str]:
    """Add the trials that are new to `sweep`, and return the folder name of each trial."""
    first_values, first_config = trials[0]
    keys = list(dict.fromkeys([*sweep.swept_keys(), *first_values]))
    for name, values in sweep.trials.items():  # an old trial has the base's value of a key that is swept only now
        sweep.trials[name] = {key: values.get(key, sweep.base.get(key)) for key in keys}
    known = {repr(values): name for name, values in sweep.trials.items()}
    names = []
    for _, config in trials:
        settings = config.flat()
        values = {key: settings[key] for key in keys}
        if repr(values) not in known:
            name = _new_name(sweep, values)
            known[repr(values)] = name
            sweep.trials[name] = values
        names.append(known[repr(values)])
    sweep.base = {key: value for key, value in first_config.flat().items() if key not in keys}
    return names


def _new_name(sweep: SweepManifest, values: Values) -> str:
    """Make a folder name such as lr-0.001_seed-1, which no trial has yet."""
    stem = "_".join(f"{_short_key(key)}-{_format_value(value)}" for key, value in values.items())[:MAX_NAME_LENGTH]
    name = stem
    number = 1
    while name in sweep.trials:
        number += 1
        name = f"{stem}_{number}"
    return name


def _short_key(key: str) -> str:
    section, _, name = key.partition(".")
    if name in ("name", "path"):
        return section
    keys_of_that_name = [each for each in KEYS if each.endswith(f".{name}")]
    return key if len(keys_of_that_name) > 1 else name


def _format_value(value: Any) -> str:
    if isinstance(value, str):
        text = Path(value).name
    elif isinstance(value, float):
        text = f"{value:g}"
    else:
        text = str(value).lower()
    return re.sub(r"[^\w.+-]+", "-", text, flags=re.ASCII).strip("-")[-MAX_VALUE_LENGTH:]
