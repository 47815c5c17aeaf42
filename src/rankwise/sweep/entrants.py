"""Finding the runs of a comparison, and grouping those that differ only in their seed."""

import math
import os
import statistics
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rankwise.jobs.states import Reason, Status
from rankwise.jobs.status import statuses_of
from rankwise.store.run import RunFolder
from rankwise.store.sweep import SEED, SweepFolder, SweepManifest, Values
from rankwise.sweep.choices import is_within
from rankwise.sweep.differences import find_differing_keys, find_telling_keys, list_values
from rankwise.sweep.facts import RunFacts, read_facts
from rankwise.sweep.results import Trial
from rankwise.sweep.values import SIZE, is_plain_number


@dataclass(frozen=True)
class Entrant:
    """One run in a comparison."""

    trial: Trial
    facts: RunFacts
    identities: Values  # by the keys of the trial's values. The seeds of one candidate have the same
    is_set_apart: bool = False

    @property
    def seed(self) -> Any:
        return self.facts.settings.get(SEED, self.trial.name)


@dataclass(frozen=True)
class SeedGroup:
    """The runs of one candidate."""

    entrants: list[Entrant]  # the best first

    @property
    def first(self) -> Entrant:
        return self.entrants[0]

    @property
    def size(self) -> int | None:
        settings = self.first.facts.settings
        return None if settings.get("model.init_from") else settings.get(SIZE)

    @cached_property
    def losses(self) -> dict[Any, float]:
        """The final loss of each seed. Two runs with one seed are no more evidence than one, so they are averaged."""
        of_seed = defaultdict(list)
        for each in self.entrants:
            if each.trial.final_loss is not None:
                of_seed[each.seed].append(each.trial.final_loss)
        return {seed: statistics.fmean(losses) for seed, losses in of_seed.items()}

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.losses.values()) if self.losses else None


def enter_trials(folder: SweepFolder, sweep: SweepManifest) -> list[Entrant]:
    """Read a sweep's trials. One may have been changed with `train`, so its own settings count, not the sweep's."""
    statuses = _read_statuses(folder)
    runs = [read_facts(status.path) for status in statuses]
    swept_keys = sweep.swept_keys()
    other_keys = [key for key in find_differing_keys(runs) if not any(is_within(key, each) for each in swept_keys)]
    entrants = []
    for status, run, other_values in zip(statuses, runs, list_values(runs, other_keys), strict=True):
        values = {}
        for key, value in sweep.trials[status.path.name].items():
            is_number = is_plain_number(value) and is_plain_number(run.settings.get(key))
            values[key] = run.settings[key] if is_number else value  # a path stays as it was typed
        trial = Trial(**vars(status), name=status.path.name, values=values | other_values)
        entrants.append(Entrant(trial, run, values | {key: run.identity(key) for key in other_keys}))
    return _set_apart(entrants)


def enter_runs(statuses: list[Status]) -> list[Entrant]:
    """Read any runs, as if they were a sweep over the settings in which they differ."""
    runs = [read_facts(status.path) for status in statuses]
    keys = find_differing_keys(runs)
    keys += find_telling_keys(runs, keys)
    paths = [Path(os.path.abspath(status.path)) for status in statuses]  # noqa: PTH100 (a link keeps its name)
    common_folder = os.path.commonpath([path.parent for path in paths])
    entrants = []
    for status, path, run, values in zip(map(_reopen, statuses), paths, runs, list_values(runs, keys), strict=True):
        trial = Trial(**vars(status), name=str(path.relative_to(common_folder)), values=values)
        entrants.append(Entrant(trial, run, {key: run.identity(key) for key in keys}))
    return _set_apart(entrants)


def _read_statuses(folder: SweepFolder) -> list[Status]:
    is_running = folder.is_running()
    statuses = []
    for status in map(_reopen, statuses_of(folder.children())):
        is_due = status.reason in (Reason.NEVER_STARTED, Reason.UNFINISHED)
        if is_running and is_due and not RunFolder(status.path).hold_file.exists():
            status = replace(status, state="queued", reason="")
        statuses.append(status)
    return statuses


def _reopen(status: Status) -> Status:
    """Count a finished run as stopped if it has been given more steps since."""
    if status.state == "finished" and (status.step or 0) < (status.steps or 0):
        return replace(status, state="stopped", reason=Reason.UNFINISHED)
    return status


def _set_apart(entrants: list[Entrant]) -> list[Entrant]:
    """Mark each trial that was made longer than a finished trial of its sweep that began with the same length."""
    peers = defaultdict(list)
    for each in entrants:
        sweep = each.trial.path.absolute().parent
        if each.facts.manifest and SweepFolder(sweep).is_job():
            peers[sweep, each.facts.manifest.first_steps].append(each.trial)
    longer: set[str] = set()
    for trials in peers.values():
        shortest = min((trial.steps or 0 for trial in trials if trial.state == "finished"), default=math.inf)
        longer.update(trial.name for trial in trials if (trial.steps or 0) > shortest)
    return [replace(each, is_set_apart=each.trial.name in longer) for each in entrants]
