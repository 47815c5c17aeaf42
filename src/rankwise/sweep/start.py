"""Checking every trial of a sweep, and then starting those that still have work to do."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rankwise.config import Config
from rankwise.core import lock
from rankwise.core.console import log, plural
from rankwise.core.hardware import Hardware
from rankwise.errors import UserError
from rankwise.jobs.scripts import SubmitOptions
from rankwise.jobs.states import ACTIVE, Reason
from rankwise.jobs.status import statuses_of
from rankwise.jobs.submit import SubmitResult
from rankwise.plan.layout import LAYOUT_KEYS
from rankwise.recipe import DEFAULT_RECIPE, DERIVED_KEYS, MODEL_SOURCES
from rankwise.store.run import RunFolder
from rankwise.store.sweep import SweepFolder, SweepManifest, Values
from rankwise.sweep import branches, extend
from rankwise.sweep.choices import applies, is_within
from rankwise.sweep.code import SweepCode
from rankwise.sweep.grid import Combination, add_trials, expand
from rankwise.sweep.local import find_slots, run_trials
from rankwise.sweep.queue import submit_trials
from rankwise.train import preflight
from rankwise.train.fork_point import ForkPoint, ForkRequest
from rankwise.train.job import TrainRequest
from rankwise.train.resuming import CHANGEABLE_SECTIONS
from rankwise.train.trial.launch import Trials
from rankwise.train.validation import Corpora, ValidatedRun
from rankwise.verdict import CauseId
from rankwise.watch.options import WatchOptions


@dataclass(frozen=True)
class SweepSpec:
    out: Path
    recipe: str | Path | None
    fixed: Mapping[str, Any]
    grid: Mapping[str, Sequence[Any]]
    ranks: int
    max_parallel: int | None
    prune: bool
    options: WatchOptions
    trust_code: bool = False
    fork: ForkRequest | None = None
    parent: ForkPoint | None = None  # `start` opens it, if the trials are branches


def start(spec: SweepSpec, queueing: SubmitOptions | None) -> list[SubmitResult]:
    """Run the trials locally and return when they have ended, or with `queueing` return when they are queued."""
    for flag, number in (("--ranks", spec.ranks), ("--max-parallel", spec.max_parallel)):
        if number is not None and number < 1:
            raise UserError(f"{flag} {number} should be 1 or more.")
    if RunFolder(spec.out).is_job():
        raise UserError(f"{spec.out} is a run. Give the sweep a folder of its own.")
    earlier = SweepManifest.read(spec.out) or SweepManifest()
    recipe, fixed, grid, recalled_keys = extend.complete(earlier, spec.recipe, spec.fixed, spec.grid)
    parent = branches.open_parent(spec.out, earlier, spec.fork, thorough=queueing is None)
    if parent and not spec.recipe and earlier.recipe in (None, branches.PARENT_RECIPE):
        recipe = parent.run.config_file
    spec = replace(spec, recipe=recipe, fixed=fixed, grid=grid, parent=parent)
    trials = extend.keep_tried(expand(recipe, fixed, grid), earlier, recalled_keys)
    if queueing and queueing.dry_run:
        return _queue(spec, trials, queueing)
    with lock.claim(spec.out):  # the trials' drivers wait for this lock too
        SweepFolder(spec.out).stop_file.unlink(missing_ok=True)
        if queueing:
            return _queue(spec, trials, queueing)
        _run_locally(spec, trials)
        return []


def _queue(spec: SweepSpec, trials: list[Combination], queueing: SubmitOptions) -> list[SubmitResult]:
    sweep, due = _plan(spec, trials, queueing.site.hardware(spec.ranks), verb="queue")
    if not due:
        return []
    folder = SweepFolder(spec.out)
    return submit_trials(folder, due, spec.ranks, spec.max_parallel, queueing, lambda: _write(spec, sweep, due))


def _run_locally(spec: SweepSpec, trials: list[Combination]) -> None:
    on_cpu = all(trial.settings["train.device"] == "cpu" for trial in trials)
    hardware, slots = find_slots(spec.ranks, spec.max_parallel, on_cpu=on_cpu)
    sweep, due = _plan(spec, trials, hardware, verb="run")
    _write(spec, sweep, due)
    run_trials(SweepFolder(spec.out), [trial.run for trial in due], spec.ranks, slots, spec.options)


def _plan(
    spec: SweepSpec, trials: list[Combination], hardware: Hardware, *, verb: str
) -> tuple[SweepManifest, list[ValidatedRun]]:
    """Check all trials. Return the sweep's new manifest, and the trials that are to start. Nothing is written."""
    earlier = SweepManifest.read(spec.out) or SweepManifest(prune=spec.prune)
    _add_new_keys(earlier)
    if earlier.prune and not spec.prune:
        log.info("Without --prune, no trial of this sweep is pruned from now on, and the pruned ones resume.")
    sweep = SweepManifest(earlier.base, _with_derived_values(earlier, spec), spec.prune)
    recipe = spec.recipe or DEFAULT_RECIPE
    code = SweepCode(SweepFolder(spec.out), earlier, recipe, spec.trust_code)
    code.match(trials)
    names = add_trials(sweep, trials)
    extend.remember(sweep, earlier, recipe, spec.fixed)
    if spec.parent:
        branches.remember_parent(sweep, spec.parent, recipe)
    shared = TrainRequest(
        spec.out, recipe, {}, spec.ranks, trust_code=spec.trust_code, known_sources=code.known, fork_point=spec.parent
    )
    requests = [
        replace(shared, out=spec.out / name, overrides=trial.overrides)
        for name, trial in zip(names, trials, strict=True)
    ]
    due = _find_due(spec, requests, hardware)
    if due:
        _check_prunable(spec, due)
        due[0].announce(f"{plural(spec.ranks, 'rank')} (trial {due[0].run.path.name})")
        preflight.check_room(due)
    _check_same_base(earlier, sweep, due, spec.fixed)
    _announce_partial_settings(names, trials)
    log.info(f"{len(names)} trials, {len(due) or 'none'} of them to {verb}.")
    return sweep, due


def _announce_partial_settings(names: list[str], trials: list[Combination]) -> None:
    """Point out each override that some trials do not get, since the user may expect it to change them too."""
    for key in dict.fromkeys(key for trial in trials for key in trial.overrides):
        without = [name for name, trial in zip(names, trials, strict=True) if not applies(key, trial.settings)]
        if without:
            log.info(f"{key} has no effect on {len(without)} of the trials, such as {without[0]}.")


def _write(spec: SweepSpec, sweep: SweepManifest, due: list[ValidatedRun]) -> None:
    if spec.parent:
        branches.keep_parent(spec.out, spec.parent)
    sweep.write(spec.out)
    for trial in due:
        with lock.claim(trial.run.path):
            trial.write()
            trial.run.attempts_file.touch()
            trial.run.hold_file.unlink(missing_ok=True)
    if spec.parent:
        spec.parent.held.close()


def _add_new_keys(sweep: SweepManifest) -> None:
    """Give a sweep that an older version stored the default of each key that has been added since."""
    if sweep.trials:
        defaults = {key: value for key, value in Config().flat().items() if key not in sweep.swept_keys()}
        sweep.base = defaults | sweep.base


def _with_derived_values(sweep: SweepManifest, spec: SweepSpec) -> dict[str, Values]:
    """Return the old trials, with the values that they derived for keys that are swept now, such as model.kv_heads."""
    has_size = "model.size" in sweep.swept_keys() or sweep.base.get("model.size")
    derivable = [key for key in spec.grid if key.startswith("model.") or (has_size and key in DERIVED_KEYS)]
    keys = [key for key in derivable if sweep.base.get(key, "") is None]
    trials = {}
    for name, values in sweep.trials.items():
        run = RunFolder(spec.out / name)
        settings = {}
        if keys and run.is_training_run():
            settings = run.manifest().config.flat()
        trials[name] = values | {key: settings.get(key) for key in keys}
    return trials


def _check_same_base(
    earlier: SweepManifest, sweep: SweepManifest, due: list[ValidatedRun], fixed: Mapping[str, Any]
) -> None:
    """Refuse a changed setting that would not reach every trial: the ranking would credit it to the swept keys."""
    starting = {trial.run.path.name for trial in due}
    if earlier.trials.keys() <= starting:
        return
    old_trials = [earlier.settings_of(name) for name in earlier.trials]
    varying = sweep.swept_keys()
    if any(key in varying for key in MODEL_SOURCES):  # a recipe sets these only for its own model
        varying += [key for key in ("model.vocab", "model.context") if key not in fixed]
    for key in earlier.base | sweep.base:
        is_swept = any(is_within(key, swept) for swept in varying)
        if is_swept or not any(applies(key, settings) for settings in old_trials):
            continue
        old = earlier.base.get(key)
        new = sweep.base.get(key)
        may_change = key.startswith(CHANGEABLE_SECTIONS) or key.removeprefix("train.") in LAYOUT_KEYS
        if old != new and not may_change:
            raise UserError(
                f"The sweep's other trials have {key}={old}, not {new}. Go back to that, sweep both values, "
                "or give another --out."
            )


def _find_due(spec: SweepSpec, requests: list[TrainRequest], hardware: Hardware) -> list[ValidatedRun]:
    """Check each trial. Leave out those that are finished or active, and those that would diverge or lose again."""
    runs = [RunFolder(request.out) for request in requests]
    settled_reasons: list[str] = [CauseId.LOSS_DIVERGED]
    if spec.prune:
        settled_reasons.append(Reason.PRUNED)
    statuses = statuses_of([run for run in runs if run.is_job()])
    left_out = {status.path for status in statuses if status.state in ACTIVE or status.reason in settled_reasons}

    due = []
    corpora: Corpora = {}
    warnings: set[str] = set()
    with Trials() as trials:
        for run, request in zip(runs, requests, strict=True):
            try:
                with _quietly(warnings):
                    validated = preflight.check(run, request, hardware, corpora, trials)
            except UserError as error:
                raise UserError(f"Trial {run.path.name}: {error} No trial was started.") from None
            if validated and run.path not in left_out:
                due.append(validated)
    return due


def _check_prunable(spec: SweepSpec, due: list[ValidatedRun]) -> None:
    have_validation = all(trial.corpus.val for trial in due)
    have_the_same = len({trial.manifest.val_data for trial in due}) == 1
    if spec.prune and not (have_validation and have_the_same):
        raise UserError("--prune compares validation losses, so all trials need the same data.val. Set it.")


@contextmanager
def _quietly(shown: set[str]) -> Iterator[None]:
    """Hide notices during the block, since each trial would repeat them. Show a warning only if it is new."""

    def is_new(record: logging.LogRecord) -> bool:
        was_shown = record.getMessage() in shown
        shown.add(record.getMessage())
        return not was_shown

    level = log.level
    log.setLevel(logging.WARNING)
    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
        log.setLevel(level)
