"""Keeping a sweep's code the same in all its trials, also in those that are added later."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from rankwise.core.sources import Source
from rankwise.core.user_code import parse_spec
from rankwise.jobs.states import ACTIVE
from rankwise.jobs.status import statuses_of
from rankwise.own_code import gather
from rankwise.own_code.changes import is_same_code, refuse_changed_code
from rankwise.own_code.kept import FOLDERS, HF_CONFIG, point_at_copy
from rankwise.store.run import RunFolder
from rankwise.store.sweep import SweepFolder, SweepManifest
from rankwise.sweep.grid import Combination

TrialsByValue = dict[str, list[RunFolder]]


@dataclass(frozen=True)
class SweepCode:
    """Reads each file once for all trials, and compares it with what the sweep's earlier trials keep."""

    folder: SweepFolder
    earlier: SweepManifest
    recipe: str | Path
    trust_code: bool
    known: gather.KnownSources = field(default_factory=dict)

    def match(self, combinations: list[Combination]) -> None:
        """Refuse changed code. If the same code has another path now, put the earlier one in the settings."""
        for key in FOLDERS:
            values = {each.settings[key]: key in each.overrides for each in combinations if each.settings[key]}
            trials = self._find_trials_with_copy(key)
            if not trials:
                continue
            earlier_values = {}
            for value, is_given in values.items():
                source = self._read(key, value, trials.get(value, []), is_given=is_given)
                if source and value in trials:
                    _refuse_change(key, value, source, trials[value])
                elif source:
                    earlier_values[value] = _find_earlier_value(key, value, source, trials, taken=values)
            for each in combinations:
                each.settings[key] = earlier_values.get(each.settings[key], each.settings[key])

    def _find_trials_with_copy(self, key: str) -> TrialsByValue:
        trials: TrialsByValue = {}
        for name in self.earlier.trials:
            value = self.earlier.settings_of(name).get(key)
            run = RunFolder(self.folder.path / name)
            if value and run.is_training_run() and key in run.manifest().code:
                trials.setdefault(value, []).append(run)
        return trials

    def _read(self, key: str, value: str, trials: list[RunFolder], *, is_given: bool) -> Source | None:
        """Read the code that new trials would get. If the user's files are gone, that is an earlier trial's copy."""
        lender = gather.find_run_of_recipe(self.recipe)
        if lender and not is_given:
            return gather.borrow_from_recipe(lender, key, value, trust_code=self.trust_code)
        if trials and gather.is_gone(key, value, self.known):
            started = max(trials, key=RunFolder.has_progress)
            self.known[gather.name_source(key, value)] = gather.borrow(started, key, trust_code=self.trust_code)
        return gather.read_once(key, value, self.known)


def _refuse_change(key: str, value: str, source: Source, trials: list[RunFolder]) -> None:
    """Refuse other code than that of a trial which has taken a step, or which is about to."""
    changed = [run for run in trials if not is_same_code(run.manifest().code[key], source)]
    active = {status.path for status in statuses_of([run for run in changed if run.is_job()]) if status.state in ACTIVE}
    for run in changed:
        if run.has_progress() or run.path in active:
            manifest = run.manifest()
            copy = point_at_copy(manifest.config, manifest.code, run.code).flat()[key]
            way_out = (
                f"To go on with the sweep's own copy, give {copy} in place of {value}. To compare the new code with "
                "it, save that under another name and sweep both. Or give another --out."
            )
            refuse_changed_code(run, key, source, way_out)


def _find_earlier_value(key: str, value: str, source: Source, trials: TrialsByValue, taken: Collection[str]) -> str:
    """Return the value under which the sweep knows this code, which is `value` itself if the code is new."""
    for earlier, runs in trials.items():
        has_same_name = key == HF_CONFIG or parse_spec(earlier).name == parse_spec(value).name
        copy = max(runs, key=RunFolder.has_progress).manifest().code[key]
        if earlier not in taken and has_same_name and is_same_code(copy, source):
            return earlier
    return value
