"""From `key=a,b,c` to named trials. A trial is known by its values, so adding values keeps the old trials."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankwise.config import flatten
from rankwise.errors import UserError
from rankwise.plan.auto import list_open_keys
from rankwise.recipe import ARGUMENT_PREFIXES, load_config, parse_overrides
from rankwise.store.sweep import CHOICE_KEYS, SEED, SweepManifest, Values
from rankwise.sweep.choices import applies, is_within
from rankwise.sweep.names import name_trial

MAX_TRIALS = 1000
MAX_PATH_LENGTH = 250  # the file system would refuse to look for a longer name
LIST_KEYS = ("lora.targets", "data.weights")  # one value is a list, so several are written as [a,b],[c,d]
COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")
QUOTED_OR_CHARACTER = re.compile(r""""[^"]*"|'[^']*'|.""", re.DOTALL)

SweepGrid = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Combination:
    """One point of the grid, which becomes a trial."""

    overrides: Values  # the fixed and the swept ones that apply to it
    settings: Values  # all of them, by dotted key
    swept_keys: list[str]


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
    """Split a value at its commas. A comma is plain text in a value that is a list, in a path and in a glob's []."""
    is_path = len(text) < MAX_PATH_LENGTH and Path(text).exists()
    is_one_list = key == "eval.tasks" or (key in LIST_KEYS and "[" not in text)
    if is_one_list or is_path:
        return [text]
    if f"{key}.".startswith(ARGUMENT_PREFIXES) or key in LIST_KEYS:  # one value may be a list
        parts = _split_outside_brackets(text)
    elif text.startswith("[") and key not in ("data.path", "data.val"):  # a list, written as in TOML
        parts = text.strip("[]").split(",")
    else:
        parts = COMMA_OUTSIDE_BRACKETS.split(text)
    return [part.strip() for part in parts]


def _split_outside_brackets(text: str) -> list[str]:
    """Split at each comma that is not inside a list, a tuple, a table or quotes."""
    parts = [""]
    depth = 0
    for piece in QUOTED_OR_CHARACTER.findall(text):
        if piece in ("[", "(", "{"):
            depth += 1
        elif piece in ("]", ")", "}"):
            depth -= 1
        if piece == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += piece
    return parts


def expand(recipe: str | Path, fixed: Mapping[str, Any], grid: SweepGrid) -> list[Combination]:
    """Return each distinct combination of the swept values.

    The order is seed by seed, and from the middle of the grid outwards, so that pruning can start early.
    """
    _check_grid(grid)
    products = itertools.product(*(range(len(values)) for values in grid.values()))
    positions = [dict(zip(grid, indices, strict=True)) for indices in products]
    all_overrides = []
    for position in sorted(positions, key=lambda position: _turn(grid, position)):
        chosen = {key: grid[key][index] for key, index in position.items()}
        all_overrides.append(flatten({**fixed, **chosen}))
    if not grid.keys().isdisjoint(CHOICE_KEYS):
        all_overrides = _leave_out_unused(recipe, all_overrides)

    combinations: dict[str, Combination] = {}
    for overrides in all_overrides:
        config = load_config(recipe, overrides)
        settings = config.flat() | dict.fromkeys(list_open_keys(config))  # each trial derives these from model.size
        combinations.setdefault(repr(settings), Combination(overrides, settings, list(grid)))
    return list(combinations.values())


def _leave_out_unused(recipe: str | Path, all_overrides: list[Values]) -> list[Values]:
    """Give each trial only the overrides that apply to it. One that applies to no trial stays, and is refused later."""
    choice_keys = [key for key in CHOICE_KEYS if key != "train.loss"]  # it may need another override to be valid
    trimmed = []
    for overrides in all_overrides:
        choices = load_config(recipe, {key: overrides[key] for key in choice_keys if key in overrides}).flat()
        trimmed.append({key: value for key, value in overrides.items() if applies(key, choices)})
    used = {key for overrides in trimmed for key in overrides}
    for overrides, kept in zip(all_overrides, trimmed, strict=True):
        kept.update({key: value for key, value in overrides.items() if key not in used})
    return trimmed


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


def add_trials(sweep: SweepManifest, combinations: list[Combination]) -> list[str]:
    """Add the trials that are new to `sweep`, and return the folder name of each combination."""
    keys = list(dict.fromkeys([*sweep.swept_keys(), *combinations[0].swept_keys]))
    for name in sweep.trials:  # an old trial has the base's value of a key that is swept only now
        sweep.trials[name] = pick_values(sweep.settings_of(name), keys)
    known = {repr(values): name for name, values in sweep.trials.items()}
    names = []
    for combination in combinations:
        settings = combination.settings
        values = pick_values(settings, keys)
        if repr(values) not in known:
            name = name_trial({key: values[key] for key in keys if applies(key, settings)}, sweep.trials)
            known[repr(values)] = name
            sweep.trials[name] = values
        names.append(known[repr(values)])
    sweep.base = _find_base(sweep.base, combinations, keys)
    return names


def pick_values(settings: Values, keys: list[str]) -> Values:
    """Return a trial's value of each key, which is None if the key has no effect on that trial."""
    values = {}
    for key in keys:
        table = {name.removeprefix(f"{key}."): value for name, value in settings.items() if name.startswith(f"{key}.")}
        values[key] = settings.get(key, table or None) if applies(key, settings) else None
    return values


def _find_base(earlier: Values, combinations: list[Combination], swept_keys: list[str]) -> Values:
    """Return the settings that are not swept. Those that apply only to earlier trials keep their values."""
    base = {}
    for key, value in earlier.items():
        if not any(applies(key, each.settings) for each in combinations):
            base[key] = value
    for each in reversed(combinations):
        base.update({key: value for key, value in each.settings.items() if applies(key, each.settings)})
    return {key: value for key, value in base.items() if not any(is_within(key, swept) for swept in swept_keys)}
