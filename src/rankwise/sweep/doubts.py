"""The warnings below a ranking: why its winner may not be the best setting."""

import shlex

from pydantic import ValidationError

from rankwise.config import Config
from rankwise.core.console import plural
from rankwise.jobs.states import ACTIVE
from rankwise.recipe import LENGTH_KEYS
from rankwise.sweep.entrants import Entrant, SeedGroup
from rankwise.sweep.facts import is_incidental
from rankwise.sweep.results import Candidate
from rankwise.sweep.values import SIZE, is_plain_number

# More of these costs more and nearly always lowers the loss, so there is no best value to search for.
BUDGET_KEYS = {*LENGTH_KEYS, SIZE, "model.layers", "model.width", "model.hidden", "data.seq_len", "eval.tokens"}
MAX_NAMES = 3


def warn_of_edges(candidates: list[Candidate], swept_keys: list[str]) -> list[str]:
    """Warn of each swept number of the best candidate that is the lowest or the highest that was tried."""
    warnings = []
    for key, value in candidates[0].values.items():
        is_tuned = key in swept_keys and key not in BUDGET_KEYS and not is_incidental(key)
        tried = {each.values[key] for each in candidates if is_plain_number(each.values[key])}
        if not is_tuned or len(tried) < 2 or not is_plain_number(value) or value == 0:
            continue
        if value == min(tried) and _can_go_on(key, value, direction=-1):
            warnings.append(f"The best {key}, {value:g}, is at the edge of the grid. Add a value below it.")
        if value == max(tried) and _can_go_on(key, value, direction=1):
            warnings.append(f"The best {key}, {value:g}, is at the edge of the grid. Add a value above it.")
    return warnings


def warn_of_noise(groups: list[SeedGroup], candidates: list[Candidate]) -> list[str]:
    """Warn of what makes the order of these finished candidates uncertain. The first is the best."""
    best, *others = candidates
    warnings = []
    close = [each for each in others if each.interval and each.interval[0] <= 0]
    if close:
        names = _list_names([each.name for each in close])
        warnings.append(f"The lead over {names} may be chance, since the interval reaches 0. Add seeds to find out.")
    if others and others[0].interval is None:
        warnings.append(
            f"The first two have {plural(others[0].pairs, 'seed')} in common, so a small lead may be chance. "
            "Run both with train.seed=1,2,3 to get an interval."
        )
    trials = [each.trial for each in groups[0].entrants]
    seeds = {each.seed for each in groups[0].entrants}
    if best.finished < len(seeds) and not any(trial.state in ACTIVE for trial in trials):
        warnings.append(f"Only {best.finished} of the best candidate's {len(seeds)} seeds finished.")
    return warnings


def warn_of_runs(groups: list[SeedGroup]) -> list[str]:
    """Warn of runs that do not count as the user may expect."""
    entrants = [each for group in groups for each in group.entrants]
    warnings = []
    set_apart = [each for each in entrants if each.is_set_apart]
    if set_apart:
        warnings.append(_describe_set_apart(set_apart))
    for group in groups:
        finished = [each for each in group.entrants if each.trial.final_loss is not None]
        repeats = [each.trial.name for each in finished if sum(other.seed == each.seed for other in finished) > 1]
        if repeats:
            warnings.append(f"Runs with the same settings and the same seed count as one: {_list_names(repeats)}.")
    if any(each.trial.final_loss is not None and each.trial.val_loss is None for each in entrants):
        warnings.append("Without validation data, this ranks the last step's training loss, which is noisy.")
    return warnings


def _describe_set_apart(entrants: list[Entrant]) -> str:
    names = _list_names([each.trial.name for each in entrants])
    trial = entrants[0].trial
    command = shlex.join(["rankwise", "sweep", f"train.steps={trial.steps}", "--out", str(trial.path.parent)])
    return (
        f"Trials that were made longer than the rest of their sweep are not ranked: {names}. "
        f"To make all trials as long, run `{command}`."
    )


def _can_go_on(key: str, value: float, *, direction: int) -> bool:
    """Tell whether the setting allows a value beyond this one."""
    section, _, name = key.partition(".")
    if "." in name:  # an argument of the user's code
        return True
    step = 1 if isinstance(value, int) else 1e-9 * value
    try:
        Config.model_validate({section: {name: value + direction * step}})
    except ValidationError:
        return False
    return True


def _list_names(names: list[str]) -> str:
    shown = ", ".join(names[:MAX_NAMES])
    if len(names) > MAX_NAMES:
        return f"{shown} and {len(names) - MAX_NAMES} more"
    return shown
