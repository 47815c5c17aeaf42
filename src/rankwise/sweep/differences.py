"""The settings in which runs differ, as far as somebody chose them and they change what a run learns."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from rankwise.store.sweep import Values
from rankwise.sweep.choices import applies
from rankwise.sweep.facts import RunFacts, is_incidental
from rankwise.sweep.values import SIZE


def find_differing_keys(runs: Sequence[RunFacts]) -> list[str]:
    """List the settings that matter and that differ, among the runs on which they have an effect."""
    return [key for key in _list_keys(runs) if not is_incidental(key) and _differs(key, runs)]


def find_telling_keys(runs: Sequence[RunFacts], differing_keys: list[str]) -> list[str]:
    """List the incidental settings that tell apart runs which differ in nothing else."""
    twins = defaultdict(list)
    for run in runs:
        twins[repr([run.identity(key) for key in differing_keys])].append(run)
    incidental_keys = filter(is_incidental, _list_keys(runs))
    return [key for key in incidental_keys if any(_differs(key, group) for group in twins.values())]


def list_values(runs: Sequence[RunFacts], keys: list[str]) -> list[Values]:
    """Return each run's values of these keys. A path whose content has changed between runs gets a number."""
    all_values: list[Values] = [{} for _ in runs]
    for key in keys:
        versions: dict[str, dict[str, int]] = defaultdict(dict)
        for run in runs:
            of_value = versions[repr(run.settings.get(key))]
            of_value.setdefault(repr(run.identity(key)), len(of_value) + 1)
        for run, values in zip(runs, all_values, strict=True):
            values[key] = run.settings.get(key)
            of_value = versions[repr(values[key])]
            if len(of_value) > 1:
                values[key] = f"{values[key]} (version {of_value[repr(run.identity(key))]})"
    return all_values


def _list_keys(runs: Iterable[RunFacts]) -> list[str]:
    return list(dict.fromkeys(key for run in runs for key in run.settings))


def _differs(key: str, runs: Sequence[RunFacts]) -> bool:
    affected = [run for run in runs if run.settings and applies(key, run.settings)]
    if all(key in run.derived_keys for run in affected):
        return False
    if key == "train.steps" and all(run.settings.get(SIZE) for run in affected):
        # The sizes of a ladder differ in their length anyway, so only a size with two lengths counts.
        lengths = {(run.settings[SIZE], run.settings[key]) for run in affected}
        return len(lengths) > len({size for size, _ in lengths})
    return any(run.identity(key) != affected[0].identity(key) for run in affected)
