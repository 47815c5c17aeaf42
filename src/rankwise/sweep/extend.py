"""Going on with a sweep without its whole command. What a command without a recipe leaves out comes from sweep.json."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rankwise.config import Config, flatten
from rankwise.recipe import DEFAULT_RECIPE, LENGTH_KEYS
from rankwise.store.sweep import CHOICE_KEYS, SweepManifest, Values
from rankwise.sweep.choices import applies, is_within
from rankwise.sweep.grid import Combination, SweepGrid, pick_values


class WholeCommand(NamedTuple):
    recipe: str | Path
    fixed: Values
    grid: SweepGrid
    recalled_keys: list[str]  # the swept keys that the user has left out


def complete(
    earlier: SweepManifest, recipe: str | Path | None, fixed: Mapping[str, Any], grid: SweepGrid
) -> WholeCommand:
    """Add what the user need not type again. One value of a key that the sweep varies is a grid too."""
    fixed = dict(fixed)
    single_values = {key: [fixed[key]] for key in earlier.swept_keys() if key in fixed}
    if recipe or not earlier.trials:
        return WholeCommand(recipe or DEFAULT_RECIPE, fixed, grid or single_values, [])

    grid = {**single_values, **grid}
    given = [*flatten(fixed), *grid]
    recalled_grid = {key: _list_values(earlier, key) for key in earlier.swept_keys() if key not in given}
    recalled_fixed = {key: value for key, value in _stored_overrides(earlier).items() if not _is_replaced(key, given)}
    choices = _list_choices(earlier.base | fixed, recalled_grid | grid)
    recalled_grid = _keep_applying(recalled_grid, choices)
    fixed = _keep_applying(recalled_fixed, choices) | fixed
    return WholeCommand(earlier.recipe or DEFAULT_RECIPE, fixed, recalled_grid | grid, list(recalled_grid))


def keep_tried(combinations: list[Combination], earlier: SweepManifest, keys: list[str]) -> list[Combination]:
    """Keep the combinations whose values of `keys` some trial has, so that a hole in the grid stays a hole."""
    kept = []
    for each in combinations:
        values = pick_values(each.settings, [key for key in keys if applies(key, each.settings)])
        if not values or any(values.items() <= trial.items() for trial in earlier.trials.values()):
            kept.append(each)
    return kept


def remember(sweep: SweepManifest, earlier: SweepManifest, recipe: str | Path, fixed: Mapping[str, Any]) -> None:
    """Put the recipe and the fixed overrides into the manifest. Its base has their values in a storable form."""
    sweep.recipe = str(recipe)
    if Path(recipe).is_file():
        sweep.recipe = str(Path(recipe).absolute())
    for key, value in (earlier.overrides | flatten(fixed)).items():
        if key in sweep.base:
            sweep.overrides[key] = None if value is None else sweep.base[key]


def _stored_overrides(sweep: SweepManifest) -> Values:
    """Return the sweep's fixed overrides. An older version stored only the settings that came of them."""
    if sweep.recipe:
        return sweep.overrides
    defaults = Config().flat()
    return {key: None if value == defaults.get(key) else value for key, value in sweep.base.items()}


def _list_values(sweep: SweepManifest, key: str) -> list[Any]:
    """List the different values of a swept key, in the trials on which it has an effect."""
    values = [trial[key] for name, trial in sweep.trials.items() if applies(key, sweep.settings_of(name))]
    return list({repr(value): value for value in values}.values())


def _is_replaced(key: str, given: list[str]) -> bool:
    if key in LENGTH_KEYS:
        return any(each in LENGTH_KEYS for each in given)
    return any(is_within(key, each) for each in given)


def _list_choices(settings: Values, grid: SweepGrid) -> list[Values]:
    """List the settings once for each combination of the swept models, optimizers and so on."""
    keys = [key for key in CHOICE_KEYS if key in grid]
    products = itertools.product(*(grid[key] for key in keys))
    return [settings | dict(zip(keys, values, strict=True)) for values in products]


def _keep_applying(values: Values, choices: list[Values]) -> Values:
    return {key: value for key, value in values.items() if any(applies(key, each) for each in choices)}
