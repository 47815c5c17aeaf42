"""From `key=a,b,c` to named trials. A trial is known by its values, so respelling or adding some keeps the others."""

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

MOST_TRIALS = 1000
LONGEST_VALUE, LONGEST_NAME = 32, 150  # characters in a folder's name


def parse_grid(words: Iterable[str]) -> tuple[Values, dict[str, list[Any]]]:
    """The fixed settings and the swept ones. A comma is text in [...], eval.tasks and a path that exists."""
    fixed: Values = {}
    grid: dict[str, list[Any]] = {}
    for word in words:
        ((key, value),), text = parse_overrides([word]).items(), word.partition("=")[2]
        if key in fixed or key in grid:
            raise UserError(f"{key} is given twice. Write its values once, with commas between them.")
        parts = [part.strip() for part in re.split(r",(?![^\[]*\])", text)]
        if text.startswith("[") and key not in ("data.path", "data.val"):
            parts = [part.strip() for part in text.strip("[]").split(",")]
        if len(parts) == 1 or key == "eval.tasks" or (len(text) < 250 and Path(text).exists()):
            fixed[key] = value
        elif not all(parts):
            raise UserError(f"{word} has an empty value. Write {key}=a,b,c, without spaces.")
        else:
            grid[key] = [parse_overrides([f"{key}={part}"])[key] for part in parts]
    return fixed, grid


def expand(
    recipe: str | Path, fixed: Mapping[str, Any], grid: Mapping[str, Sequence[Any]]
) -> list[tuple[Values, Config]]:
    """Each combination once: seed by seed, and from the grid's middle outwards, so that pruning can start early."""
    if not grid or not all(grid.values()) or any(isinstance(values, str) for values in grid.values()):
        raise UserError("There is nothing to sweep. Give some setting several values, as in optim.lr=1e-3,2e-3.")
    if "eval.tasks" in grid:
        raise UserError("eval.tasks does not change what a trial learns. Give it as a fixed setting, not in the grid.")
    if (count := math.prod(map(len, grid.values()))) > MOST_TRIALS:
        sizes = " x ".join(str(len(values)) for values in grid.values())
        raise UserError(
            f"The grid has {sizes} = {count:,} trials, and a sweep takes {MOST_TRIALS:,}. Give fewer values."
        )
    keys = list(grid)

    def turn(indices: tuple[int, ...]) -> tuple[int, float]:
        places = dict(zip(keys, indices, strict=True))
        return places.pop(SEED, 0), sum(abs(at - (len(grid[key]) - 1) / 2) for key, at in places.items())

    trials: dict[str, tuple[Values, Config]] = {}
    for indices in sorted(itertools.product(*(range(len(values)) for values in grid.values())), key=turn):
        config = load_config(recipe, {**fixed, **{key: grid[key][at] for key, at in zip(keys, indices, strict=True)}})
        settings = config.flat()
        trials.setdefault(repr(settings), ({key: settings[key] for key in keys}, config))
    return list(trials.values())


def enrol(sweep: SweepManifest, trials: list[tuple[Values, Config]]) -> list[str]:
    """Add the new ones to `sweep`, and return the folder name of each."""
    keys = list({**next(iter(sweep.trials.values()), {}), **trials[0][0]})
    for name, values in sweep.trials.items():
        sweep.trials[name] = {key: values.get(key, sweep.base.get(key)) for key in keys}
    known, names = {repr(values): name for name, values in sweep.trials.items()}, []
    for _, config in trials:
        settings = config.flat()
        values = {key: settings[key] for key in keys}
        if repr(values) not in known:
            stem = "_".join(f"{_short_key(key)}-{_spelled(value)}" for key, value in values.items())[:LONGEST_NAME]
            candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
            name = known[repr(values)] = next(name for name in candidates if name not in sweep.trials)
            sweep.trials[name] = values
        names.append(known[repr(values)])
    sweep.base = {key: value for key, value in trials[0][1].flat().items() if key not in keys}
    return names


def _short_key(key: str) -> str:
    section, _, name = key.partition(".")
    if name in ("name", "path"):
        return section
    return key if sum(each.endswith(f".{name}") for each in KEYS) > 1 else name


def _spelled(value: Any) -> str:
    text = f"{value:g}" if isinstance(value, float) else str(value)
    text = Path(text).name if isinstance(value, str) else text.lower()
    return re.sub(r"[^\w.+-]+", "-", text, flags=re.ASCII).strip("-")[-LONGEST_VALUE:]
